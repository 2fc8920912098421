"""Self-contained HTML pages. Whatever is put into one stays text."""

import base64
import io
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from PIL import Image

from capsight.utils.files import write_atomically


def fitted(image: Image.Image, side: int) -> Image.Image:
    """The image, fitted to the square. Pillow's `contain` fails on a very thin strip."""
    width, height = (max(1, round(length * side / max(image.size))) for length in image.size)
    return image.resize((width, height), Image.Resampling.BICUBIC)


def thumbnail(image: Image.Image) -> str:
    """A small JPEG, in base 64."""
    encoded = io.BytesIO()
    fitted(image, 160).save(encoded, "JPEG", quality=90)
    return base64.b64encode(encoded.getvalue()).decode()


def write_page(path: Path, template: str, **values: Any) -> None:
    pages = Environment(
        loader=FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
    )
    pages.filters["thumbnail"] = lambda image: f"data:image/jpeg;base64,{thumbnail(image)}"
    page = pages.get_template(f"{template}.html").render(values)
    write_atomically(path, page.encode(errors="replace"))
