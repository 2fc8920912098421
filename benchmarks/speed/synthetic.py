"""A dataset in COCO's layout and sizes, for a machine that has none."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

_WORDS = 3000


def write_coco(folder: Path, images: int) -> Path:
    """JPEGs of 640 x 480 and about 140 kB, each with five captions of about 12 tokens."""
    random = np.random.default_rng(0)
    words = ["".join(random.choice(list("etaoinshrdlu"), 6)) for _ in range(_WORDS)]
    (folder / "annotations").mkdir(parents=True)
    for split, count in (("train2017", images), ("val2017", 4)):
        (folder / split).mkdir()
        listed, captions = [], []
        for number in range(count):
            shapes = Image.fromarray(random.integers(256, size=(24, 32, 3), dtype=np.uint8))
            grain = random.normal(0, 14, (480, 640, 1))
            pixels = np.asarray(shapes.resize((640, 480), Image.Resampling.BICUBIC)) + grain
            name = f"{split}-{number}.jpg"
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(
                folder / split / name, quality=90
            )
            listed.append({"id": number, "file_name": name})
            for length in 8 + random.geometric(0.28, 5):
                text = " ".join(words[rank % _WORDS] for rank in random.zipf(1.3, length))
                captions.append({"image_id": number, "caption": text})
        dataset = json.dumps({"images": listed, "annotations": captions})
        (folder / f"annotations/captions_{split}.json").write_text(dataset)
    return folder
