"""Digests of the data that a stage reads and that dvc.yaml does not list among its deps.

These are the images that a table names, and the data of the checks during training.
"""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from capsight.config.fingerprint import fingerprint
from capsight.config.schema import Config
from capsight.config.sections.data import SIMILARITY_MODEL, SourceConfig, is_url
from capsight.config.sections.tasks import TaskConfig
from capsight.config.stage_names import Stage
from capsight.data.fingerprints import data_fingerprint, stamps_digest
from capsight.data.io.locations import Location
from capsight.data.prepare.source_paths import files_outside
from capsight.data.shards import is_prepared
from capsight.errors import CapsightError, TransientError
from capsight.pipeline.checks import corrections_file
from capsight.pipeline.paths import WorkspacePaths
from capsight.pipeline.stages import IMAGES
from capsight.utils.files import (
    facts_digest,
    file_digest,
    original_base,
    read_if_sound,
    read_text,
    write_json,
)

FORMAT_VERSION = 1


def unwatched_data(paths: WorkspacePaths, config: Config) -> dict[str, dict[str, str]]:
    """The digests by stage, and then by the key of params.yaml that leads to the data."""

    def of_task(task: TaskConfig, is_dep: bool) -> str:
        if Path(task.data) == WorkspacePaths.prepared:
            return ""
        if _is_generated(config, task.data):
            return "" if is_dep else fingerprint(config.generate["scenes"])
        reading = task.reading or SourceConfig()
        return _digest(paths, task.data, reading, not task.needs_captions, is_dep)

    data, checks = config.data, config.train.checks.tasks
    is_listed = bool(data.images) and IMAGES in read_text(paths.pipeline)
    are_images_watched = is_listed or _is_generated(config, data.path)
    found: dict[str, dict[str, str]] = {
        Stage.VOCABULARY: vocabulary_stamp(config),
        Stage.PREPARE: {} if are_images_watched else {"data": _digest(paths, data.path, data)},
        Stage.PRETRAIN: {
            f"train.checks.tasks.{n}": of_task(task, False) for n, task in checks.items()
        },
    }
    found[Stage.PREPARE] |= prepare_stamp(paths, config)
    for name, task in config.evaluate.items():
        found[Stage.EVALUATE.of_task(name)] = {f"evaluate.{name}": of_task(task, True)}
    return {stage: {k: v for k, v in digests.items() if v} for stage, digests in found.items()}


def prepare_stamp(paths: WorkspacePaths, config: Config) -> dict[str, str]:
    """What `prepare` depends on besides its data and its section of params.yaml."""
    corrections = corrections_file(paths, config.data)
    stamp = {"data.corrections": file_digest(corrections)} if corrections else {}
    return stamp | ({"data.find_similar": SIMILARITY_MODEL} if config.finds_similar else {})


def vocabulary_stamp(config: Config) -> dict[str, str]:
    """The stage `vocabulary` depends on the model only by whether that needs one."""
    return {} if config.model.needs_vocabulary else {"model": "needs no vocabulary"}


def _is_generated(config: Config, place: str) -> bool:
    return bool(config.generate) and Path(place).is_relative_to(WorkspacePaths.scenes)


def _digest(
    paths: WorkspacePaths,
    place: str,
    reading: SourceConfig,
    labelled: bool = False,
    is_dep: bool = True,
) -> str:
    """A digest of the content, so that a clone has the same. Empty if nothing is to be watched."""
    if is_url(place):
        return "" if is_dep else data_fingerprint(place, reading, paths.home)
    base = original_base(paths.root, paths.home, place, reading.images)
    name = facts_digest((str(base), place, fingerprint(reading), labelled, is_dep))
    memo = paths.shared_cache / "digests" / f"{name}.json"
    known = read_if_sound(memo, FORMAT_VERSION, "source", "files", "stamps", "digest") or {}
    try:
        source = data_fingerprint(place, reading, base, strict=True)
        is_listed = known.get("source") == source and all(map(os.path.exists, known["files"]))
        files = known["files"] if is_listed else _files(place, reading, labelled, is_dep, base)
    except TransientError:
        raise
    except CapsightError:
        return ""  # The stage that reads this data says what is wrong with it.
    stamps = stamps_digest(files)
    digest = known["digest"] if known.get("stamps") == stamps else _content_digest(files)
    found = {"source": source, "files": files, "stamps": stamps, "digest": digest}
    if (found := {"format_version": FORMAT_VERSION} | found) != known:
        write_json(memo, found, indent=None)
    return digest


def _files(
    place: str, reading: SourceConfig, labelled: bool, is_dep: bool, base: Path
) -> list[str]:
    from capsight.data.readers import open_source  # Only here, since it is slow to import.

    location = Location.of(place, base)
    top = os.path.abspath(location.on_disk)
    inside = [top]
    if location.is_dir():
        walked = () if is_dep else location.walk()
        inside = [os.path.join(top, prefix + name) for prefix, names in walked for name in names]
    if is_prepared(Path(top)):
        return inside
    outside = files_outside(open_source(place, reading, labelled, base), [location])
    return outside if is_dep else inside + outside


def _content_digest(files: list[str]) -> str:
    digest = hashlib.sha256()
    for path in map(Path, files):
        digest.update(os.fsencode(path.name))
        with suppress(CapsightError):
            digest.update(file_digest(path).encode() if path.is_file() else b"")
    return digest.hexdigest() if files else ""
