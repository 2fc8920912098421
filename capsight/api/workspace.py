"""`capsight.Workspace`."""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from capsight.api.parameters import (
    DATASET,
    Budget,
    Jobs,
    Overrides,
    PathLike,
    RunOverrides,
    SweepFile,
    as_tuple,
)
from capsight.api.results import Promotion, RunInfo, RunResult, SweepResult
from capsight.api.session import Session
from capsight.errors import CapsightError
from capsight.pipeline.paths import WorkspacePaths
from capsight.tracking.address import PUBLISHED, model_name
from capsight.utils.process import library_call
from capsight.utils.terminal import Report, report

if TYPE_CHECKING:
    from capsight.pipeline.runs.execution import Execution


_PRESETS = (
    "from published weights: search, search_small, classify, caption, caption_vlm or adapt; from "
    "scratch: scenes (the default without data), small, fast, flickr8k, coco, resnet20, "
    "resnet50_imagenet or vgg; a second one adds an ablation, such as masked_lm"
)


class Workspace(Session):
    """A folder with params.yaml and dvc.yaml, and its registry.

    No call depends on the current folder, but for paths that you give it. Progress goes to
    `report`, a line at a time; by default, to standard error.
    """

    _paths: WorkspacePaths

    def __init__(self, folder: PathLike = ".", *, report: Report = report) -> None:
        """Open the workspace that contains this folder."""
        start = Path(folder).expanduser()
        if not start.is_dir():
            raise CapsightError(f"{start} is not a folder. Make it with Workspace.create.")
        super().__init__(WorkspacePaths.find(start), report)

    def __repr__(self) -> str:
        return f"Workspace({str(self.root)!r})"

    @property
    def root(self) -> Path:
        """The workspace's folder."""
        return self._paths.root

    @classmethod
    def create(
        cls,
        folder: Annotated[PathLike, "the new workspace"],
        *,
        data: Annotated[PathLike | None, DATASET] = None,
        presets: Annotated[Sequence[str], _PRESETS] = (),
        probe: Annotated[PathLike | None, "labelled images for the linear probe"] = None,
        config: Annotated[PathLike | None, "an original VirTex config, or a params.yaml"] = None,
        start_from: Annotated[PathLike | None, "fine-tune this bundle or model version"] = None,
        overrides: Annotated[Overrides | None, "write this value to params.yaml"] = None,
        ci: Annotated[
            Literal["github"] | None, "also write a CI workflow that compares with the champion"
        ] = None,
        report: Report = report,
    ) -> "Workspace":
        """Create a workspace: a folder with git, DVC and params.yaml."""
        with library_call():
            from capsight.api.creation import create

            source, labelled, file, start = (
                os.fspath(place) if place else None for place in (data, probe, config, start_from)
            )
            names, given = list(as_tuple(presets)), overrides or {}
            root = create(
                os.fspath(folder), names, given, report, source, labelled, file, start, ci
            )
        return cls(root, report=report)

    @library_call()
    def run(
        self,
        overrides: RunOverrides = None,
        *,
        tags: Mapping[str, str] | None = None,
        budget: Budget = None,
    ) -> RunResult:
        """Run every stale stage. Overrides last for this run; tags go to a new MLflow run."""
        from capsight.api.pipeline import run_pipeline
        from capsight.pipeline.runs.execution import executing
        from capsight.pipeline.runs.submission import Snapshot, submit

        if budget is not None:
            from capsight.api.budget import best_overrides

            def run_trial(execution: "Execution", _: str) -> dict[str, Any]:
                return run_pipeline(execution, self._report).as_json()

            overrides = best_overrides(
                self._paths, budget, overrides or {}, run_trial, self._report
            )
        submission = submit(Snapshot.of(self._paths), overrides or {}, tags=dict(tags or {}))
        with executing(submission, self._report) as execution:
            return run_pipeline(execution, self._report)

    @library_call()
    def runs(self) -> list[RunInfo]:
        """List the running, stopped and finished runs, oldest first."""
        from capsight.api.runs import list_runs

        return list_runs(self._paths)

    @library_call()
    def apply_run(self, name: str) -> None:
        """Make a finished run's parameters, outputs and version the current ones."""
        from capsight.api.runs import apply_run

        apply_run(self._paths, name, self._report)

    @library_call()
    def remove_run(self, name: str) -> int:
        """Delete a run, but nothing that another run, commit or version needs; bytes freed."""
        from capsight.api.runs import remove_run

        return remove_run(self._paths, name, self._report)

    @library_call()
    def sweep(self, file: SweepFile, *, jobs: Jobs = 1) -> SweepResult:
        """Run a sweep's unfinished trials, `jobs` at a time. Failures are listed in `failed`."""
        from capsight.api.pipeline import run_pipeline
        from capsight.api.sweeps import Runner, run_sweep, sweep_path
        from capsight.config.sweep_file import load_sweep

        def run(execution: "Execution", name: str) -> dict[str, Any]:
            def log(line: str) -> None:
                self._report(f"{name}: {line}" if jobs > 1 else line)

            return run_pipeline(execution, log).as_json()

        if jobs < 1:
            raise CapsightError(f"jobs is {jobs}. Give 1 or more.")
        sweep = load_sweep(sweep_path(os.fspath(file)), self.root)
        with ThreadPoolExecutor(jobs) as threads:
            runner = Runner(jobs, run, threads.map, lambda: nullcontext(jobs))
            return run_sweep(self._paths, sweep, runner, self._report)

    @library_call()
    def promote(
        self,
        model: Annotated[str | None, "a version, or hf:OWNER/NAME; default: the candidate"] = None,
        *,
        dry_run: Annotated[bool, "check the gates, and change nothing"] = False,
        force_reason: Annotated[
            str | None, "promote it even if a metric fails, for this reason"
        ] = None,
    ) -> Promotion:
        """Make a version the champion, unless the gates in params.yaml refuse it."""
        from capsight.pipeline.contexts import workspace_context
        from capsight.pipeline.overrides import outputs_locked
        from capsight.pipeline.pinned import open_start
        from capsight.release.promotion import promote

        paths = self._paths
        config = self._config()
        if model and model.startswith(PUBLISHED):
            model = self._registered_download(model, dry_run)
        # Held, so that a run that ends meanwhile does not change the gates' data.
        with outputs_locked(paths, self._report), self._client(model) as client:
            address = self._meant(model or f"models:/{config.registry.name}@candidate")
            self._check_owner(client, model_name(address))
            context = workspace_context(paths, config, self._report)
            gates, tasks, start = config.promotion, config.evaluate, partial(open_start, paths)
            outcome = promote(client, address, gates, tasks, context, start, dry_run, force_reason)
        return Promotion(self._address(outcome.pop("model")), **outcome)

    def _registered_download(self, address: str, dry_run: bool) -> str:
        from capsight.data.shards import is_prepared
        from capsight.pipeline.contexts import workspace_context
        from capsight.pipeline.provenance import git_tags
        from capsight.release.downloads import register_download
        from capsight.tracking.ownership import Project, claim_name
        from capsight.tracking.store import open_experiment

        paths, config = self._paths, self._config()
        if dry_run:
            raise CapsightError(f"{address} must be registered to be judged. Leave out --dry-run.")
        if not is_prepared(paths.prepared):
            raise CapsightError("The gates need the prepared data. Run `dvc repro prepare` first.")
        model, registry = self.identify(address), config.registry
        with open_experiment(paths.store, config.runtime.experiment) as (client, experiment_id):
            project = Project.of(registry.project, git_tags(paths))
            claim_name(client, registry.name, project, is_shared=not paths.store.database)
            context = workspace_context(paths, config, self._report)
            return register_download(client, experiment_id, registry.name, model, context)
