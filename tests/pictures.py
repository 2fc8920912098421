"""Pictures that differ from one another as photographs do, and edited copies of them."""

import csv

import numpy as np
from PIL import Image, ImageEnhance


def picture(seed, side=128):
    coarse = np.random.default_rng(seed).integers(20, 200, (7, 7, 3), np.uint8)
    return Image.fromarray(coarse).resize((side, side), Image.Resampling.NEAREST)


def cropped(image, left, top, right, bottom):
    width, height = image.size
    return image.crop((width * left, height * top, width * (1 - right), height * (1 - bottom)))


EDITS = {
    "same": lambda image: image,
    "halved": lambda image: image.resize((image.width // 2, image.height // 2)),
    "brightened": lambda image: ImageEnhance.Brightness(image).enhance(1.25),
    "cropped": lambda image: cropped(image, 0.05, 0.05, 0.05, 0.05),
    "cropped at a corner": lambda image: cropped(image, 0.1, 0.1, 0, 0),
}


def write_catalogue(folder, rows, name="table.csv"):
    """Each row has an `image` name, and a `picture` that is saved under it unless it is there."""
    folder.mkdir(parents=True, exist_ok=True)
    columns = [key for key in dict.fromkeys(k for row in rows for k in row) if key != "picture"]
    with (folder / name).open("w", newline="") as file:
        table = csv.DictWriter(file, columns, extrasaction="ignore")
        table.writeheader()
        table.writerows(rows)
    for row in rows:
        if not (folder / row["image"]).exists():
            row["picture"].save(folder / row["image"], quality=85)
    return folder / name


def catalogue_row(number, **cells):
    caption = f"a photograph of thing number {number}"
    return {"image": f"{number}.jpg", "caption": caption, "picture": picture(number)} | cells
