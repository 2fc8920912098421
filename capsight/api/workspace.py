"""`capsight.Workspace`."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from capsight.api.results import Promotion, RunInfo, RunResult, SweepResult
from capsight.api.session import Overrides, PathLike, Session
from capsight.errors import CapsightError
from capsight.pipeline.paths import WorkspacePaths
from capsight.utils.process import library_call
from capsight.utils.terminal import Report, report

if TYPE_CHECKING:
    from capsight.pipeline.runs.execution import Execution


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
        folder: PathLike,
        *,
        data: PathLike | None = None,
        presets: Sequence[str] = (),
        probe: PathLike | None = None,
        config: PathLike | None = None,
        start_from: PathLike | None = None,
        overrides: Overrides | None = None,
        ci: str | None = None,
        report: Report = report,
    ) -> Workspace:
        """Create a workspace, as `capsight init` does. Without data, it uses generated scenes."""
        with library_call():
            from capsight.api.creation import create

            names = [presets] if isinstance(presets, str) else list(presets)
            source, labelled, file, start = (
                os.fspath(own) if own else None for own in (data, probe, config, start_from)
            )
            root = create(
                os.fspath(folder), names, overrides or {}, report, source, labelled, file, start, ci
            )
        return cls(root, report=report)

    @library_call()
    def run(
        self, overrides: Overrides | None = None, *, tags: Mapping[str, str] | None = None
    ) -> RunResult:
        """Run every stale stage. Overrides last for this run; tags go to a new MLflow run."""
        from capsight.api.pipeline import run_pipeline
        from capsight.pipeline.runs.execution import executing
        from capsight.pipeline.runs.submission import Snapshot, submit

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
    def sweep(self, file: PathLike, *, jobs: int = 1) -> SweepResult:
        """Run a sweep's unfinished trials, `jobs` at a time. Failures are listed in `failed`."""
        from capsight.api.pipeline import run_pipeline
        from capsight.api.sweeps import Runner, run_sweep, sweep_path

        def run(execution: Execution, name: str) -> dict[str, Any]:
            def log(line: str) -> None:
                self._report(f"{name}: {line}" if jobs > 1 else line)

            return run_pipeline(execution, log).as_json()

        if jobs < 1:
            raise CapsightError(f"jobs is {jobs}. Give 1 or more.")
        with ThreadPoolExecutor(jobs) as threads:
            runner = Runner(jobs, run, threads.map, lambda: nullcontext(jobs))
            return run_sweep(self._paths, sweep_path(os.fspath(file)), runner, self._report)

    @library_call()
    def promote(
        self, model: str | None = None, *, dry_run: bool = False, force_reason: str | None = None
    ) -> Promotion:
        """Make a version, by default the candidate, the champion unless it is `refused`."""
        from capsight.pipeline.contexts import workspace_context
        from capsight.pipeline.overrides import outputs_locked
        from capsight.pipeline.pinned import open_start
        from capsight.release.promotion import promote

        paths = self._paths
        config = self._config()
        # Held, so that a run that ends meanwhile does not change the gates' data.
        with outputs_locked(paths, self._report), self._client(model) as client:
            address = self._meant(model or f"models:/{config.registry.name}@candidate")
            self._check_owner(client, re.split("[/@]", address.removeprefix("models:/"))[0])
            context = workspace_context(paths, config, self._report)
            gates, tasks, start = config.promotion, config.evaluate, partial(open_start, paths)
            outcome = promote(client, address, gates, tasks, context, start, dry_run, force_reason)
        return Promotion(self._address(outcome.pop("model")), **outcome)
