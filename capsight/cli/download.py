"""`capsight download`."""

import json
from argparse import Namespace
from pathlib import Path

from capsight.data.downloads import DATASETS, download, read_checksums
from capsight.errors import CapsightError, suggestion
from capsight.utils.terminal import report

_OTHER_NAMES = {"coco": "coco2017", "voc07": "voc2007", "cifar-10": "cifar10"}


def run(arguments: Namespace) -> None:
    name = _OTHER_NAMES.get(arguments.dataset.lower(), arguments.dataset.lower())
    if name not in DATASETS:
        raise CapsightError(f"There is no dataset {name} to fetch. {suggestion(name, DATASETS)}")
    folder = download(
        DATASETS[name],
        Path(arguments.out or f"data/{name}"),
        report,
        arguments.mirror,
        read_checksums(Path(arguments.checksums)) if arguments.checksums else None,
    )
    print(json.dumps({"path": str(folder)}) if arguments.json else f"{name} is in {folder}.")
