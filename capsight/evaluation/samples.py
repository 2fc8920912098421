"""The first validation images with their captions, as a picture and as a page."""

import base64
import html
import io
from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageOps

from capsight.data.shards import Shards
from capsight.evaluation.captions import Prediction
from capsight.evaluation.contact_sheet import contact_sheet

_SHOWN = 12
_HEAD = (
    "<!doctype html><meta charset=utf-8><title>Sample captions</title>"
    "<style>body{font:15px sans-serif;background:#fff}"
    "td,th{padding:6px 14px;text-align:left}</style>"
    "<table><tr><th>Image<th>The model says<th>References\n"
)


def write_samples(predictions: Sequence[Prediction], shards: Shards, folder: Path) -> None:
    """The page is for scripts that the picture's font lacks, and has the references too."""
    shown = [(shards.image(row), entry) for row, entry in enumerate(predictions[:_SHOWN])]
    contact_sheet([(image, entry.caption) for image, entry in shown]).save(folder / "samples.png")
    rows = "".join(_row(image, entry) for image, entry in shown)
    (folder / "samples.html").write_text(f"{_HEAD}{rows}</table>\n", encoding="utf-8")


def _row(image: Image.Image, prediction: Prediction) -> str:
    thumbnail = io.BytesIO()
    ImageOps.contain(image, (160, 160)).save(thumbnail, "JPEG", quality=90)
    source = f"data:image/jpeg;base64,{base64.b64encode(thumbnail.getvalue()).decode()}"
    references = "<br>".join(map(html.escape, prediction.references))
    return (
        f'<tr><td><img src="{source}" alt="{html.escape(prediction.image)}">'
        f"<td><b>{html.escape(prediction.caption)}</b><td>{references}\n"
    )
