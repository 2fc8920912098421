"""What a registered version was made from, and the commands that make it again."""

import re
import shlex
import tempfile
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Run

from capsight.config.documents import apply_overrides, parse_yaml
from capsight.config.migration import migrated
from capsight.config.params_writer import render_params
from capsight.config.schema import Config
from capsight.config.sections.data import CORRECTIONS
from capsight.config.validation import validate_as
from capsight.errors import CapsightError
from capsight.pipeline.lineage_files import PACKAGES, PATCH
from capsight.pipeline.paths import WorkspacePaths
from capsight.release.champions import audit_trail
from capsight.serving.version_folder import DIGEST_TAG
from capsight.tracking.record import PUBLISHED_TAG, WEIGHTS_TAG
from capsight.tracking.registry import address_of, whole_version
from capsight.utils.secrets import without_credentials

_FOLDER = (WorkspacePaths.state / "lineage").as_posix()


def lineage(client: MlflowClient, address: str) -> tuple[dict[str, Any], dict[str, str]]:
    """The facts, and the files that the commands need."""
    version = whole_version(client, address)
    if DIGEST_TAG not in version.tags or not version.run_id:
        raise CapsightError(f"{address} was not registered by capsight. Check the name.")
    run = client.get_run(version.run_id)
    tags, files = run.data.tags, {} if PUBLISHED_TAG in run.data.tags else _files(client, run)
    packages = dict(line.split("==", 1) for line in files.get(PACKAGES, "").splitlines())
    facts = {
        "model": address_of(version),
        "run_id": version.run_id,
        "bundle_sha256": version.tags[DIGEST_TAG],
        "step": int(version.tags.get("step", run.data.params["train.steps"])),
        "repository": tags.get("git.repository"),
        "commit": tags.get("mlflow.source.git.commit"),
        "uncommitted": tags.get("git.uncommitted"),
        "patch": files.get(PATCH),
        "hardware": tags.get("hardware"),
        "parameters": dict(sorted(run.data.params.items())),
        "data": _under("data.", tags),
        "started_from": _under(WEIGHTS_TAG, tags),
        "packages": packages | _under("package.", tags),
        "audit": audit_trail(version, client.get_registered_model(version.name)),
    }
    if published := tags.get(PUBLISHED_TAG):
        return facts | {"commands": [f"capsight promote {shlex.quote(published)}"]}, {}
    store = without_credentials(client.tracking_uri)
    return facts | {
        "commands": _commands(
            facts,
            store,
            tags.get("git.folder", ""),
            "checkpoint" in version.tags,
            CORRECTIONS in files,
        )
    }, files


def _under(prefix: str, tags: dict[str, str]) -> dict[str, str]:
    return {key.removeprefix(prefix): tags[key] for key in sorted(tags) if key.startswith(prefix)}


def _files(client: MlflowClient, run: Run) -> dict[str, str]:
    if not client.list_artifacts(run.info.run_id, "lineage"):
        # The earliest runs kept their parameters only.
        document: dict[str, Any] = {}
        given = {key: _value(text) for key, text in run.data.params.items()}
        apply_overrides(document, given)
        source = f"run {run.info.run_id}"
        config = validate_as(Config, migrated(document, source), source)
        return {WorkspacePaths.params.name: render_params(config)}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(client.download_artifacts(run.info.run_id, "lineage", scratch))
        return {path.name: path.read_bytes().decode() for path in folder.iterdir()}


def _value(text: str) -> Any:
    is_json = re.fullmatch(r"null|true|false|-?\d[\d.e+-]*|\[.*\]|\{\}", text)
    return parse_yaml(text, "a parameter") if is_json else text


def _commands(
    facts: dict[str, Any], store: str, folder: str, is_checkpoint: bool, is_corrected: bool
) -> list[str]:
    """Every value is quoted: a registry's tags are other people's text."""
    quoted = shlex.quote
    commands = ["capsight init rebuilt", "cd rebuilt"]
    is_committed = facts["commit"] and not facts["uncommitted"].startswith("everything")
    if is_committed:
        commands = [
            f"git clone -- {quoted(facts['repository'] or 'REPOSITORY')} rebuilt",
            f"cd {quoted(f'rebuilt/{folder}'.rstrip('/'))}",
            f"git switch --detach -- {quoted(facts['commit'])}",
        ]
    fetch = f"capsight lineage {quoted(facts['model'])} --out {_FOLDER}"
    commands.append(f'MLFLOW_TRACKING_URI="${{MLFLOW_TRACKING_URI:-$STORE}}" {fetch} > /dev/null')
    commands.insert(-1, f"STORE={quoted(store)}")
    commands += [f"git apply {_FOLDER}/{PATCH}"] if facts["patch"] and is_committed else []
    commands.append(f"cp {_FOLDER}/{WorkspacePaths.params} {WorkspacePaths.params}")
    if is_corrected:
        # The file that params.yaml names may lie outside the clone, and is not to be overwritten.
        commands.append(f"cp {_FOLDER}/{CORRECTIONS} {CORRECTIONS}")
        if facts["parameters"].get("data.corrections") != CORRECTIONS:
            commands.append(f"echo 'First set data.corrections to {CORRECTIONS} in params.yaml.'")
    # Sums, and so weights, depend on how the work is split between threads.
    threads = re.search(r"(\d+) threads", facts["hardware"] or "")
    commands.append(f"{f'OMP_NUM_THREADS={threads[1]} ' if threads else ''}dvc repro pretrain")
    result = (
        WorkspacePaths.checkpoints / str(facts["step"]) if is_checkpoint else WorkspacePaths.model
    )
    return [*commands, f"ls {result.as_posix()}"]
