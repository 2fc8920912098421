"""How often the drift test raises an alarm, on ImageNet ResNet-18's features."""

from pathlib import Path
from typing import Any

import numpy as np

import capsight
from capsight.prediction.drift import two_sample_test
from commands import imported_resnet18

_BATCHES, _SIZE, _ALPHAS = 100, 200, (0.01, 0.05)


def measure(data: Path, scratch: Path) -> dict[str, Any]:
    model, random = capsight.load(imported_resnet18(scratch / "model")), np.random.default_rng(0)
    lists = (data / f"flickr8k/Flickr_8k.{split}Images.txt" for split in ("dev", "train"))
    files = (
        [data / "flickr8k/images" / name for name in item.read_text().split()] for item in lists
    )
    reference, unseen = (model.embed([file for file in item if file.exists()]) for item in files)
    aerial = model.embed(sorted((data / "ucm/images").iterdir())[::4])
    alarms = {}
    for share in (0, 0.05, 0.2, 1):
        strange = round(share * _SIZE)
        batches = (
            np.vstack(
                [
                    random.choice(unseen, _SIZE - strange, False),
                    random.choice(aerial, strange, False),
                ]
            )
            for _ in range(_BATCHES)
        )
        p_values = np.array([two_sample_test(reference, batch).p_value for batch in batches])
        alarms[f"{share:.0%} aerial"] = {alpha: int((p_values <= alpha).sum()) for alpha in _ALPHAS}
    return {"images": list(map(len, (reference, unseen, aerial))), "alarms by alpha": alarms}
