"""Fixes a run: its parameters, its pipeline, and the state of its data and of git."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from capsight.config.documents import flatten
from capsight.config.fingerprint import fingerprint
from capsight.config.loading import load_config, resolve
from capsight.config.schema import Config
from capsight.config.sections.data import SourceConfig
from capsight.data.fingerprints import data_fingerprint
from capsight.pipeline import checks
from capsight.pipeline.dvc.pipeline_file import with_survey
from capsight.pipeline.dvc.replaced_files import data_places
from capsight.pipeline.dvc.unwatched import prepare_stamp
from capsight.pipeline.lineage_files import uncommitted_patch
from capsight.pipeline.migration import add_code_dependencies
from capsight.pipeline.overrides import overridden, plain, unsigned_overrides, unsigned_params
from capsight.pipeline.paths import WorkspacePaths
from capsight.pipeline.provenance import git_tags
from capsight.pipeline.runs.experiments import tracked_tree
from capsight.pipeline.runs.folder import RunFolder, RunHeader
from capsight.pipeline.runs.links import levels_above
from capsight.pipeline.stages import code_by_stage
from capsight.utils.files import facts_digest, read_text, write_atomically
from capsight.utils.terminal import report


@dataclass(frozen=True)
class Snapshot:
    """The workspace at one moment. All trials of a sweep share one."""

    paths: WorkspacePaths
    config: Config
    params: str
    pipeline: str
    git: dict[str, str]
    patch: str
    tree: str | None

    @classmethod
    def of(cls, paths: WorkspacePaths) -> "Snapshot":
        params, root = unsigned_params(paths, report), paths.root
        config = load_config(paths.params, text=params)
        add_code_dependencies(paths, config)
        pipeline = read_text(paths.pipeline)
        git = (git_tags(paths), uncommitted_patch(paths, config), tracked_tree(root))
        return cls(paths, config, params, pipeline, *git)


@dataclass(frozen=True)
class Submission:
    run: RunFolder
    config: Config
    header: RunHeader
    params: str
    pipeline: str

    def write(self) -> None:
        """Writes the run's folder. Call it only while the run's lock is held."""
        copy, home = WorkspacePaths(self.run.folder / self.header.root), self.run.home
        write_atomically(copy.params, self.params.encode())
        write_atomically(copy.pipeline, self.pipeline.encode())
        for name in (WorkspacePaths.lock, WorkspacePaths.receipt):
            with suppress(FileNotFoundError):
                write_atomically(copy.root / name, (home.root / name).read_bytes())
        self.run.write(self.header)


def submit(snapshot: Snapshot, overrides: Mapping[str, Any], **options: Any) -> Submission:
    """Fixes a run.

    Its name follows from what decides its result, so the same run again has the same folder.

    `options` are fields of its header.
    """
    paths, base, overrides = snapshot.paths, snapshot.config, unsigned_overrides(overrides)
    config = resolve(base, overrides) if overrides else base
    checks.check_run(paths, config)
    params = overridden(snapshot.params, base, config, overrides)
    inputs = {place: input_fingerprint(paths, place) for place in data_places(config)}
    facts = (fingerprint(config, "runtime", "promotion"), snapshot.pipeline, inputs)
    stamps = (code_by_stage(config), prepare_stamp(paths, config))
    header = RunHeader(
        submitted=datetime.now(UTC).isoformat(timespec="milliseconds"),
        # So deep that a path such as ../photos stays inside the run's folder.
        root="up/" * levels_above(params + snapshot.pipeline) + "workspace",
        overrides=plain(flatten(overrides)),
        inputs=inputs,
        git=_with_params(snapshot.git) if config != base else snapshot.git,
        patch=snapshot.patch,
        tree=snapshot.tree,
        **options,
    )
    run = RunFolder(paths.work / f"run-{facts_digest((*facts, *stamps), 8)}")
    return Submission(run, config, header, params, with_survey(snapshot.pipeline, config.data))


def input_fingerprint(home: WorkspacePaths, place: str) -> str:
    return data_fingerprint(place, SourceConfig(), home.root)


def _with_params(git: dict[str, str]) -> dict[str, str]:
    """Overrides are changes to params.yaml that no commit holds."""
    listed, name = git["git.uncommitted"], WorkspacePaths.params.name
    if listed.startswith("everything") or name in listed:
        return git
    return git | {"git.uncommitted": name if listed == "nothing" else f"{listed}, {name}"}
