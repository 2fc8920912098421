"""`capsight inspect`."""

import json
from argparse import Namespace
from typing import Any

from capsight.cli.source_arguments import source_overrides
from capsight.config.documents import parse_assignments
from capsight.config.loading import config_from_presets
from capsight.data.prepare.inspection import inspect
from capsight.errors import printable
from capsight.utils.terminal import report

_SAMPLES_PRINTED, _PROBLEMS_PRINTED = 5, 20


def run(arguments: Namespace) -> None:
    given = {"data.path": arguments.path} | source_overrides(arguments)
    config = config_from_presets([], parse_assignments(arguments.set), given).data
    found = inspect(config.path, config, report)
    print(json.dumps(found, indent=2) if arguments.json else _summary(found))


def _summary(found: dict[str, Any]) -> str:
    splits = ", ".join(f"{count:,} {split}" for split, count in found["splits"].items())
    lines = [f"format    {found['format']}", f"images    {found['images']:,} ({splits})"]
    lines += [f"{name:9} {found[name]:,}" for name in ("captions", "classes") if found[name]]
    lines += [f"skipped   {found['skipped']:,}", ""]
    for sample in found["samples"][:_SAMPLES_PRINTED]:
        text = next(iter(sample["captions"]), ", ".join(sample["labels"]))
        lines.append(f"{sample['image']}  {sample['width']} x {sample['height']}  {text[:100]}")
    if found["problems"]:
        lines += ["", "Problems:", *(f"  {line}" for line in found["problems"][:_PROBLEMS_PRINTED])]
    if found["problem_count"] > _PROBLEMS_PRINTED:
        lines.append(
            f"  and {found['problem_count'] - _PROBLEMS_PRINTED:,} more; --json lists them"
        )
    if found["objection"]:
        lines += ["", f"`prepare` would stop: {found['objection']}"]
    return "\n".join(map(printable, lines)).rstrip()
