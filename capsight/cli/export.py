"""`capsight export`."""

import json
from argparse import Namespace
from pathlib import Path

from capsight.inference.convert.exporters import export
from capsight.tracking.model_uri import open_bundle


def run(arguments: Namespace) -> None:
    bundle = open_bundle(arguments.model)
    files = [str(path) for path in export(bundle, arguments.format, Path(arguments.out))]
    preprocessing = bundle.preprocessing
    if arguments.json:
        print(json.dumps({"files": files, "preprocessing": preprocessing.model_dump()}, indent=2))
        return
    scaling = "scaled to 0..1"
    if "normalize" in preprocessing.transforms:
        scaling += f", mean {preprocessing.mean}, deviation {preprocessing.std}"
    if preprocessing.per_pixel:
        scaling = "scaled to 0..1, then standardised by the per_pixel values that --json gives"
    order = "BGR" if preprocessing.bgr else "RGB"
    print(f"Wrote {', '.join(files)}.\nInput: {order}, {preprocessing.size} pixels, {scaling}.")
