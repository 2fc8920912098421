"""PYTHONPATH=benchmarks python -m laptop DATA SCRATCH [--only NAME...] [--earlier CHECKOUT]

DATA holds coco and ucm. The models must have been downloaded.
"""

import argparse
import json
from functools import partial
from pathlib import Path

from capsight.utils.process import claim_process
from laptop import small_commands, towers, whole_run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--only", nargs="+", default=["towers", "whole_run", "small_commands"])
    parser.add_argument("--earlier", type=Path, help="an earlier release, to time beside this one")
    arguments = parser.parse_args()
    claim_process()
    measures = {
        "towers": towers.measure,
        "whole_run": whole_run.measure,
        "small_commands": partial(small_commands.measure, earlier=arguments.earlier),
    }
    for name in arguments.only:
        (scratch := arguments.scratch.resolve() / name).mkdir(parents=True)
        found = measures[name](arguments.data.resolve(), scratch)
        print(name, json.dumps(found, indent=1), flush=True)


if __name__ == "__main__":
    main()
