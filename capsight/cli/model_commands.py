"""`capsight caption`, `embed`, `search`, `classify`, `evaluate`, `import` and `export`."""

import csv
import io
import json
from argparse import Namespace
from pathlib import Path

import numpy as np

from capsight.api.models import caption_files, import_weights
from capsight.api.session import Session
from capsight.cli.output import show
from capsight.config.documents import parse_assignments
from capsight.config.sections.tasks import DEFAULT_TEMPLATE
from capsight.data.images import image_paths
from capsight.data.transforms.preprocessing import Preprocessing
from capsight.errors import printable
from capsight.inference.model import Model
from capsight.utils.files import write_atomically
from capsight.utils.terminal import warn


def _path(given: str | None) -> Path | None:
    return Path(given) if given else None


def run_caption(arguments: Namespace) -> None:
    paths, bundle = image_paths(arguments.images), Session.here().open_bundle(arguments.model)
    names = ("beam_size", "nucleus_size", "seed", "prompt", "max_steps")
    options = {name: getattr(arguments, name) for name in names}
    results = caption_files(bundle, paths, arguments.device, _path(arguments.attention), **options)
    if arguments.json:
        print(json.dumps(list(results), indent=2))
    for result in results:
        print(f"{result['image']}\t{result['caption']}", flush=True)


def run_embed(arguments: Namespace) -> None:
    paths, encoded = image_paths(arguments.images), io.BytesIO()
    features = Session.here().load(arguments.model, device=arguments.device).embed(paths)
    np.save(encoded, features)
    write_atomically(Path(arguments.out), encoded.getvalue())
    result = {"out": arguments.out, "shape": features.shape, "images": list(map(str, paths))}
    show(
        arguments,
        result,
        "Wrote {} rows of {} features to {}.".format(*features.shape, arguments.out),
    )


def run_search(arguments: Namespace) -> None:
    options = {
        name: getattr(arguments, name)
        for name in ("text", "image", "top", "html", "device", "cache", "exact")
    }
    matches = Session.here().search(arguments.model, arguments.folder, **options)
    lines = (f"{printable(image)}\t{score:.4f}" for image, score in matches)
    show(arguments, [match._asdict() for match in matches], "\n".join(lines))


def parse_labels(text: str) -> list[str]:
    rows = csv.reader(text.splitlines(), skipinitialspace=True)
    return [label for row in rows for label in row if label.strip()]


def run_classify(arguments: Namespace) -> None:
    labels = parse_labels(arguments.labels)
    paths, bundle = image_paths(arguments.images), Session.here().open_bundle(arguments.model)
    found = Model(bundle, arguments.device, warn).classify_with_scores(
        paths, labels, templates=arguments.template or DEFAULT_TEMPLATE
    )
    results = [
        {"image": str(path), **own._asdict()} for path, own in zip(paths, found, strict=True)
    ]
    lines = (
        f"{printable(own['image'])}\t{printable(own['label'])}\t{own['scores'][own['label']]:.3f}"
        for own in results
    )
    show(arguments, results, "\n".join(lines))


def run_evaluate(arguments: Namespace) -> None:
    results = Session.here().evaluate(
        *arguments.models,
        tasks=arguments.task,
        overrides=parse_assignments(arguments.set),
        untrained=arguments.untrained,
        out=arguments.out,
        tasks_file=arguments.tasks,
        cache=arguments.cache,
    )
    show(arguments, results, results.table)


def run_import(arguments: Namespace) -> None:
    checkpoint, out, overrides = (
        Path(arguments.checkpoint),
        Path(arguments.out),
        parse_assignments(arguments.set),
    )
    made = import_weights(
        checkpoint, out, _path(arguments.config), overrides, _path(arguments.tokenizer)
    )
    head = f"a {made['objective']} head" if made["objective"] else "no head"
    show(arguments, made, f"Wrote {out}: {made['backbone']} with {head}.")


def run_export(arguments: Namespace) -> None:
    made = Session.here().export(
        arguments.model, arguments.format, arguments.out, int8=arguments.int8
    )
    pixels, scaling = Preprocessing(**made.preprocessing), "scaled to 0..1"
    if pixels.per_pixel:
        scaling += ", then standardised by the per_pixel values that --json gives"
    elif "normalize" in pixels.transforms:
        scaling += f", mean {pixels.mean}, deviation {pixels.std}"
    expects = f"{'BGR' if pixels.bgr else 'RGB'}, {pixels.size} pixels, {scaling}"
    lines = [f"Wrote {', '.join(made.files)}.", f"Input: {expects}."]
    for tower, own in (made.int8 or {}).items():
        lines.append(
            f"int8 {tower} tower: a cosine of {own['mean_cosine']:.4f} to the exact one (at least "
            f"{own['least_cosine']:.4f}), {own['speedup']:.2f} times as fast here, "
            f"{own['size']:.2f} of its size."
        )
    show(arguments, made.as_json(), "\n".join(lines))
