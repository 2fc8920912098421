"""The first validation images with their captions, as a picture and as a page."""

from collections.abc import Sequence
from pathlib import Path

from capsight.contact_sheet import contact_sheet
from capsight.data.shards import Shards
from capsight.evaluation.captions import Prediction
from capsight.pages import write_page

_SHOWN = 12


def write_samples(predictions: Sequence[Prediction], shards: Shards, folder: Path) -> None:
    """The page is for scripts that the picture's font lacks, and has the references too."""
    shown = [(shards.image(row), entry) for row, entry in enumerate(predictions[:_SHOWN])]
    contact_sheet([(image, entry.caption) for image, entry in shown]).save(folder / "samples.png")
    write_page(folder / "samples.html", "samples", shown=shown)
