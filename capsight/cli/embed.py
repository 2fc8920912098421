"""`capsight embed`."""

import io
import json
from argparse import Namespace
from pathlib import Path

import numpy as np

import capsight
from capsight.cli.image_arguments import image_paths
from capsight.utils.files import write_atomically


def run(arguments: Namespace) -> None:
    paths = image_paths(arguments.images)
    features = capsight.load(arguments.model, device=arguments.device).embed(paths)
    encoded = io.BytesIO()
    np.save(encoded, features)
    write_atomically(Path(arguments.out), encoded.getvalue())
    if arguments.json:
        result = {"out": arguments.out, "shape": features.shape, "images": list(map(str, paths))}
        print(json.dumps(result, indent=2))
    else:
        print(f"Wrote {len(features)} rows of {features.shape[1]} features to {arguments.out}.")
