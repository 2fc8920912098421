"""The actions' results as text, for commands without --json."""

import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from capsight.api.results import (
    Diagnosis,
    Export,
    Lineage,
    Monitoring,
    Predictions,
    Promotion,
    Rollback,
)
from capsight.api.workspace import Workspace
from capsight.errors import printable
from capsight.reporting.audits import audit_lines
from capsight.utils.terminal import report

if TYPE_CHECKING:
    from capsight.search.queries import Match

_PROBLEMS_PRINTED = 20


def inspection(found: dict[str, Any]) -> str:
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
            f"{sample['image']}  {sample['width']} x {sample['height']}",
            next(iter(sample["captions"]), ", ".join(sample["labels"])),
        )
        for sample in found["samples"]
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


def audited(found: dict[str, Any]) -> Iterator[str]:
    lines = list(audit_lines(found))
    yield f"{found['images']:,} images: {'look at these rows.' if lines else 'nothing was found.'}"
    yield from (f"  {line}" for line in lines)
    if not found["captions_were_scored"]:
        yield "Captions were not scored: that needs 100 captioned images, and data.find_similar."


def lineage(result: Lineage) -> str:
    from capsight.pipeline.provenance import PACKAGES_THAT_MATTER

    facts = result.as_json()
    first = ("model", "run_id", "step", "repository", "commit", "uncommitted", "hardware")
    sections = {
        "Parameters": facts["parameters"],
        "Data, by DVC's hashes": facts["data"],
        "Packages (--json lists all)": {n: facts["packages"].get(n) for n in PACKAGES_THAT_MATTER},
        "Started from": facts["started_from"],
        "Made from": {key: facts[key] for key in first},
        "Audit trail": {
            e["time"]: f"{e['action']} by {e['user']} {e.get('reason', '')}" for e in facts["audit"]
        },
    }
    lines = []
    for title, values in sections.items():
        lines += (
            [title, *(f"  {key}: {value}" for key, value in values.items()), ""] if values else []
        )
    lines.append("To rebuild it, with those packages installed and the source data in its place:")
    return "\n".join(map(printable, [*lines, *(f"  {command}" for command in facts["commands"])]))


def predictions(done: Predictions) -> str:
    counts = {
        "predicted": done.predicted,
        "unchanged": done.unchanged,
        "unreadable": done.failed,
        "removed": done.removed,
    }
    listed = ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)
    return f"{done.images:,} images by {done.model} in {done.out}: {listed}."


def created(workspace: Workspace) -> str:
    root = workspace.root
    folder = root.relative_to(Path.cwd()) if root.is_relative_to(Path.cwd()) else root
    return f"Next: {f'cd {shlex.quote(str(folder))} && ' * (folder != Path())}capsight run"


def captions(rows: Iterable[dict[str, Any]]) -> Iterator[str]:
    return (f"{printable(row['image'])}\t{printable(row['caption'])}" for row in rows)


def embedded(result: dict[str, Any]) -> str:
    return "Wrote {} rows of {} features to {}.".format(*result["shape"], result["out"])


def matches(found: list["Match"]) -> Iterator[str]:
    if not found:
        report("Nothing was found. --no-cutoff shows the nearest images, however unrelated.")
    for match in found:
        yield "\t".join(map(printable, filter(None, [match.image, f"{match.score:.4f}", match.id])))


def classified(rows: Iterable[dict[str, Any]]) -> Iterator[str]:
    for row in rows:
        label = row["label"]
        yield f"{printable(row['image'])}\t{printable(label)}\t{row['score']:.3f}"


def imported(made: dict[str, Any]) -> str:
    head = f"a {made['objective']} head" if made["objective"] else "no head"
    return f"Wrote {made['out']}: {made['backbone']} with {head}."


def exported(made: Export) -> Iterator[str]:
    pixels, scaling = made.preprocessing, "scaled to 0..1"
    if pixels["per_pixel"]:
        scaling += ", then standardised by the per_pixel values that --json gives"
    elif "normalize" in pixels["transforms"]:
        scaling += f", mean {pixels['mean']}, deviation {pixels['std']}"
    yield f"Wrote {', '.join(made.files)}."
    yield f"Input: {'BGR' if pixels['bgr'] else 'RGB'}, {pixels['size']} pixels, {scaling}."
    for tower, measured in (made.int8 or {}).items():
        yield (
            "int8 {} tower: a cosine of {mean_cosine:.4f} to the exact one (at least "
            "{least_cosine:.4f}), {speedup:.2f} times as fast here, {size:.2f} of its size."
        ).format(tower, **measured)


def monitored(found: Monitoring) -> str:
    verdict = "These images have drifted" if found.drifted else "No drift was found"
    sizes = f"{found.tested:,} images against {found.reference_images:,} of {found.model}"
    return f"{verdict}: p = {found.p_value:.4f}, for {sizes}."


def promoted(result: Promotion) -> Iterator[str]:
    for gate in result.gates:
        verdict = "passed" if gate["passed"] else "FAILED"
        yield printable(f"{verdict}  {gate['gate']}: {gate['finding']}")
    for found in result.verdicts:
        if ids := [row["id"] for row in found.get("got_worse", ())]:
            yield printable(f"{found['task']} lost most to {found['against']} on {', '.join(ids)}")
    if not result.refused:
        yield f"{result.model}: {result.decision}."


def rolled_back(result: Rollback) -> str:
    return f"{result.model} is the champion again, in place of {result.previous}."


def diagnosis(found: Diagnosis) -> Iterator[str]:
    return ("{status:8} {name:15} {detail}".format(**check) for check in found.checks)
