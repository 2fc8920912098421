"""The two captioners on 1,000 of Flickr8k's images, scored on 300 others beside the download.

python benchmarks/captioners.py DATA OUT [PRESET...]
"""

import argparse
import csv
import json
import time
from pathlib import Path

from commands import run

_SPLITS = {"train": ("trainImages", 1000), "test": ("devImages", 300)}


def write_table(flickr: Path, table: Path) -> None:
    splits = {
        name: split
        for split, (listing, count) in _SPLITS.items()
        for name in (flickr / f"Flickr_8k.{listing}.txt").read_text().split()[:count]
    }
    lines = (line.split("\t") for line in (flickr / "Flickr8k.token.txt").read_text().splitlines())
    rows = ((key.partition("#")[0], caption) for key, caption in lines)
    table.parent.mkdir(parents=True, exist_ok=True)
    with table.open("w", newline="") as file:
        (writer := csv.writer(file)).writerow(["image", "caption", "split"])
        writer.writerows(
            (flickr / "images" / name, text, splits[name]) for name, text in rows if name in splits
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("data", "out"):
        parser.add_argument(name, type=lambda item: Path(item).resolve())
    parser.add_argument("presets", nargs="*", default=["caption", "caption_vlm"])
    options = parser.parse_args()
    write_table(options.data / "flickr8k", table := options.out / "data/captions.csv")
    for preset in options.presets:
        run("capsight", "init", root := options.out / preset, "--preset", preset, "--data", table)
        started = time.perf_counter()
        found = json.loads(run("capsight", "run", "--json", cwd=root))
        seconds = round(time.perf_counter() - started)
        print(preset, seconds, "s", found["evaluate"], found["verdicts"], flush=True)


if __name__ == "__main__":
    main()
