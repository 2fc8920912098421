"""`capsight import`."""

import json
import sys
from argparse import Namespace
from functools import partial
from pathlib import Path

from capsight.config.documents import parse_assignments
from capsight.config.loading import file_overrides
from capsight.errors import CapsightError
from capsight.inference.convert.importers import import_checkpoint


def run(arguments: Namespace) -> None:
    out = Path(arguments.out)
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise CapsightError(f"{out} exists and is not an empty folder. Give another --out.")
    bundle = import_checkpoint(
        Path(arguments.checkpoint),
        file_overrides(Path(arguments.config)) if arguments.config else None,
        parse_assignments(arguments.set),
        Path(arguments.tokenizer) if arguments.tokenizer else None,
        partial(print, file=sys.stderr),
    )
    bundle.save(out)

    network = bundle.network
    backbone = network.architecture.model.backbone.name
    objective = network.architecture.model.objective if network.textual else None
    result = {
        "out": str(out),
        "backbone": backbone,
        "objective": objective,
        "parameters": sum(parameter.numel() for parameter in network.parameters()),
    }
    summary = f"Wrote {out}: {backbone} with {f'a {objective} head' if objective else 'no head'}."
    print(json.dumps(result, indent=2) if arguments.json else summary)
