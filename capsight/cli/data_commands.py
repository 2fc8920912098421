"""`capsight inspect`, `download` and `init`."""

import shlex
from argparse import Namespace
from pathlib import Path
from typing import Any

from capsight.cli.output import show
from capsight.config.documents import parse_assignments
from capsight.errors import printable
from capsight.utils.terminal import report

_PROBLEMS_PRINTED = 20
_SOURCE_FLAGS: tuple[str, ...] = ("images", "format", "encoding", "sheet")
_SOURCE_FLAGS += tuple(f"{role}_column" for role in ("image", "caption", "label", "split"))


def _overrides(arguments: Namespace) -> dict[str, Any]:
    flags = {f"data.{key}": own for key in _SOURCE_FLAGS if (own := getattr(arguments, key))}
    return parse_assignments(arguments.set) | flags


def run_init(arguments: Namespace) -> None:
    from capsight.api.workspace import Workspace

    given = {
        key: getattr(arguments, key) for key in ("data", "probe", "config", "start_from", "ci")
    }
    made = Workspace.create(
        arguments.folder,
        presets=arguments.preset,
        overrides=_overrides(arguments),
        report=print,
        **given,
    )
    change_folder = "" if made.root.samefile(".") else f"cd {shlex.quote(arguments.folder)} && "
    print(f"Next: {change_folder}capsight run")


def run_download(arguments: Namespace) -> None:
    from capsight.data.downloads import DATASETS, dataset_name, download, read_checksums

    name = dataset_name(arguments.dataset)
    checksums = read_checksums(Path(arguments.checksums)) if arguments.checksums else None
    out = Path(arguments.out or f"data/{name}")
    folder = download(DATASETS[name], out, report, arguments.mirror, checksums)
    show(arguments, {"path": str(folder)}, f"{name} is in {folder}.")


def run_inspect(arguments: Namespace) -> None:
    from capsight.config.loading import config_from_presets
    from capsight.data.prepare.inspection import inspect

    config = config_from_presets([], _overrides(arguments), {"data.path": arguments.path}).data
    found = inspect(config.path, config, report)
    show(arguments, found, _summary(found))


def _summary(found: dict[str, Any]) -> str:
    from capsight.data.pixel_range import PixelRange
    from capsight.data.prepare.conclusions import labelled_lines, varied

    splits = ", ".join(f"{count:,} {split}" for split, count in found["splits"].items())
    facts = {
        **{name: found[name] for name in ("format", "why", "columns")},
        "images": f"{found['images']:,} ({splits})",
        "splits": found["splitting"],
        **{name: f"{found[name]:,}" for name in ("captions", "classes") if found[name]},
        "pixels": found["pixel_range"] and str(PixelRange(**found["pixel_range"])),
        "skipped": f"{found['skipped']:,}",
        "unused": ", ".join(found["unused"]),
    }
    lines = [*labelled_lines(facts), ""]
    samples = [
        (
            f"{own['image']}  {own['width']} x {own['height']}",
            next(iter(own["captions"]), ", ".join(own["labels"])),
        )
        for own in found["samples"]
    ]
    lines += [f"{image}  {text[:100]}" for image, text in varied(samples)]
    if found["warnings"]:
        lines += ["", *(f"warning: {warning}" for warning in found["warnings"])]
    if found["problems"]:
        lines += ["", "Problems:", *(f"  {line}" for line in found["problems"][:_PROBLEMS_PRINTED])]
    if found["problem_count"] > _PROBLEMS_PRINTED:
        lines.append(
            f"  and {found['problem_count'] - _PROBLEMS_PRINTED:,} more; --json lists them"
        )
    if found["objection"]:
        lines += ["", f"`prepare` would stop: {found['objection']}"]
    return "\n".join(map(printable, lines)).rstrip()
