"""Pictures with text beneath them, on one sheet."""

import math
import textwrap
from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont

from capsight.reporting.pages import fitted

_MARGIN, _LINE_HEIGHT, _FONT_SIZE, _CHARACTER_WIDTH = 14, 17, 13, 6.4


def contact_sheet(
    tiles: Sequence[tuple[Image.Image, str]], columns: int = 6, side: int = 192
) -> Image.Image:
    texts = [textwrap.wrap(text, round(side / _CHARACTER_WIDTH), max_lines=5) for _, text in tiles]
    columns = min(columns, len(tiles))
    width = side + _MARGIN
    height = side + _MARGIN + 4 + _LINE_HEIGHT * max(map(len, texts))
    size = (columns * width + _MARGIN, math.ceil(len(tiles) / columns) * height + _MARGIN)
    sheet = Image.new("RGB", size, "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(_FONT_SIZE)
    for index, ((image, _), lines) in enumerate(zip(tiles, texts, strict=True)):
        left, top = _MARGIN + index % columns * width, _MARGIN + index // columns * height
        tile = fitted(image, side)
        sheet.paste(tile, (left + (side - tile.width) // 2, top + (side - tile.height) // 2))
        for number, line in enumerate(lines):
            pen.text((left, top + side + 4 + number * _LINE_HEIGHT), line, "black", font)
    return sheet
