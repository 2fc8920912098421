"""PYTHONPATH=benchmarks python -m after_promotion DATA SCRATCH [--only NAME...]

DATA holds coco, flickr8k, grocery and ucm.
"""

import argparse
import json
from pathlib import Path

from after_promotion import drift, indexing, int8, predicting, search_service, serving, text_queries
from capsight.utils.process import claim_process, tune_allocator

MEASURES = {
    item.__name__.rpartition(".")[2]: item.measure
    for item in (predicting, indexing, text_queries, drift, int8, serving, search_service)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--only", nargs="+", choices=MEASURES, default=MEASURES)
    arguments = parser.parse_args()
    claim_process()
    tune_allocator()
    for name in arguments.only:
        (scratch := arguments.scratch.resolve() / name).mkdir(parents=True)
        print(
            name,
            json.dumps(MEASURES[name](arguments.data.resolve(), scratch), indent=1),
            flush=True,
        )


if __name__ == "__main__":
    main()
