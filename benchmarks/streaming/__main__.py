"""The streaming loader, from an S3 server behind 50 ms of added latency.

AWS_ENDPOINT_URL=... PYTHONPATH=benchmarks python -m streaming COCO s3://BUCKET/FOLDER
"""

import argparse
import json
import os
import tempfile
from functools import partial
from pathlib import Path

import fsspec

from speed.corpus import Corpus
from streaming.loading import against_disk, at_scale
from streaming.slow_link import slow_link

LATENCY = 0.05


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("coco", type=Path)
    parser.add_argument("url", help="a folder in a bucket, to which 1 GB is written")
    arguments = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as scratch,
        slow_link(os.environ["AWS_ENDPOINT_URL"], LATENCY) as (endpoint, fetched),
    ):
        (corpus := Corpus(arguments.coco.resolve(), Path(scratch))).write()
        fsspec.url_to_fs(arguments.url)[0].connect()  # Uploads take the direct way.
        os.environ["AWS_ENDPOINT_URL"] = endpoint
        for measure in (at_scale, partial(against_disk, fetched=fetched)):
            print(json.dumps(measure(corpus, arguments.url), indent=2), flush=True)


if __name__ == "__main__":
    main()
