"""Gathers what `compare` sets side by side: runs, and models from elsewhere."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities.model_registry import ModelVersion

from capsight.config.loading import load_config
from capsight.errors import CapsightError, TransientError, printable
from capsight.pipeline.paths import WorkspacePaths
from capsight.release.comparison import Entry, RunComparison, named_run, newest_runs
from capsight.release.data_differences import data_differences
from capsight.reporting.verdicts import verdict_lines
from capsight.tracking.record import as_text
from capsight.tracking.registry import SIGNATURE_TAG, address_of, find_version
from capsight.tracking.sweeps import trial_runs
from capsight.utils.terminal import Report


def compare(
    client: MlflowClient,
    paths: WorkspacePaths | None,
    names: Sequence[str],
    sweep: str | None,
    report: Report,
) -> RunComparison:
    is_shared = paths and not paths.store.database
    model = load_config(paths.params).registry.name if paths and is_shared else None
    runs = (
        trial_runs(client, sweep, model) if sweep else [] if names else newest_runs(client, model)
    )
    entries = list(map(Entry.of, runs))
    for name in names:
        is_folder = Path(name).expanduser().is_dir()
        entries.append(
            _scored(name, paths, report) if is_folder else Entry.of(named_run(client, name))
        )
    compared = RunComparison(entries)
    compared.data = data_differences(compared.entries, paths)
    if paths:
        _add_verdicts(compared, client, paths, bool(names), report)
    return compared


def _add_verdicts(
    compared: RunComparison,
    client: MlflowClient,
    paths: WorkspacePaths,
    may_evaluate: bool,
    report: Report,
) -> None:
    """Each later version against the first, on the workspace's tasks as they stand today."""
    from capsight.pipeline.contexts import workspace_context
    from capsight.release.versions import VersionScores

    if len(found := list(_versions(client, compared.entries))) < 2:
        return
    (_, first), *later = found
    config = load_config(paths.params)
    versions = VersionScores(client, config.evaluate, workspace_context(paths, config, report))
    for (entry, version), (name, task) in product(later, config.evaluate.items()):
        try:
            is_at_hand = may_evaluate or all(versions.recorded(v, name) for v in (first, version))
            verdict = is_at_hand and versions.between(name, version, first)
        except TransientError:
            raise
        except CapsightError as error:
            report(f"warning: there is no verdict on {name}. {error}")
            continue
        if verdict:
            compared.verdicts.append({"model": address_of(version), **verdict})
            lines = "\n".join(verdict_lines(verdict, task.metrics))
            compared.said.append(f"{printable(entry.name)}, {lines}")


def _versions(
    client: MlflowClient, entries: Sequence[Entry]
) -> Iterator[tuple[Entry, ModelVersion]]:
    for entry in entries:
        with suppress(KeyError, CapsightError):  # It has no version, or that was deleted.
            yield entry, find_version(client, entry.tags["registered_as"])


def _scored(folder: str, paths: WorkspacePaths | None, report: Report) -> Entry:
    """Scores a bundle folder on the workspace's tasks."""
    from capsight.api.evaluation import evaluate, task_settings
    from capsight.evaluation.signature import signature
    from capsight.tracking.model_uri import open_bundle

    if paths is None:
        raise CapsightError(
            f"{folder} has no scores yet. Compare it in a workspace, whose tasks will score it."
        )
    bundle = open_bundle(folder, paths.store)
    config, context = task_settings(paths, None, {}, None, report)
    scores = evaluate({folder: bundle}, config.evaluate, (), context, None)[folder]
    tags = {f"evaluate.{task}.kind": config.evaluate[task].kind for task in scores}
    tags |= {SIGNATURE_TAG + task: signature(config.evaluate[task], context) for task in scores}
    shape = bundle.network.architecture
    params = as_text(
        {"model.backbone.name": shape.model.backbone.name, "images.resolution": shape.image_size}
    )
    metrics = {
        f"eval/{task}/{name}": value for task in scores for name, value in scores[task].items()
    }
    return Entry(folder, params, tags, metrics)
