"""Pictures of what a detector found."""

from collections.abc import Sequence

from PIL import Image, ImageColor, ImageDraw, ImageFont

from capsight.data.masks import decoded
from capsight.evaluation.metrics.boxes import Detection
from capsight.reporting.contact_sheet import contact_sheet
from capsight.reporting.pages import fitted

_SIDE, _LEAST_SCORE, _MOST_DRAWN, _MASK_OPACITY = 448, 0.5, 20, 110


def draw_detections(
    pictures: Sequence[tuple[Image.Image, str, list[Detection]]], classes: Sequence[str]
) -> Image.Image:
    tiles = []
    for image, name, detections in pictures:
        sure = [found for found in detections if found["score"] >= _LEAST_SCORE][:_MOST_DRAWN]
        text = f"{name}: {len(sure)} of {len(detections)} detections drawn, from a score of 0.5"
        tiles.append((_drawn(image, sure, classes), text))
    return contact_sheet(tiles, columns=2 if len(tiles) < 5 else 4, side=_SIDE)


def _drawn(image: Image.Image, detections: list[Detection], classes: Sequence[str]) -> Image.Image:
    picture = fitted(image, _SIDE)
    pen = ImageDraw.Draw(picture)
    font = ImageFont.load_default(12)
    scale = picture.width / image.width
    colours = [
        ImageColor.getrgb(f"hsl({found['label'] * 137 % 360}, 90%, 60%)") for found in detections
    ]
    for found, colour in zip(detections, colours, strict=True):
        if "mask" in found:
            mask = Image.fromarray(decoded([found["mask"]], *image.size)[0] * _MASK_OPACITY)
            picture.paste(colour, mask=mask.resize(picture.size))
    for found, colour in zip(detections, colours, strict=True):
        left, top, width, height = (scale * value for value in found["box"])
        pen.rectangle((left, top, left + width, top + height), outline=colour, width=2)
        text = f"{classes[found['label']]} {found['score']:.2f}"
        pen.rectangle(pen.textbbox((left + 2, top), text, font), fill=colour)
        pen.text((left + 2, top), text, "black", font)
    return picture
