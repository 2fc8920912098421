"""Some scored images with their captions, as a picture and as a page."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from capsight.reporting.contact_sheet import contact_sheet
from capsight.reporting.pages import thumbnail, write_page
from capsight.utils.files import write_json

SAMPLES_FILE = "samples.json"
_SHOWN = 12


class Prediction(NamedTuple):
    image: str
    caption: str
    references: list[str]


def spread(count: int) -> list[int]:
    """The places of those to show. Not the first ones, since datasets are often sorted by class."""
    return sorted({count * number // _SHOWN for number in range(_SHOWN)})


def write_samples(shown: Sequence[tuple[Image.Image, Prediction]], folder: Path) -> None:
    """The page is for scripts that the picture's font lacks, and has the references too."""
    contact_sheet([(image, entry.caption) for image, entry in shown]).save(folder / "samples.png")
    write_page(folder / "samples.html", "samples", shown=shown)
    write_json(folder / SAMPLES_FILE, [e._asdict() | {"jpeg": thumbnail(i)} for i, e in shown])
