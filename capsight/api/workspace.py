"""`capsight.Workspace`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from capsight.api.results import Promotion, RunResult, SweepResult
from capsight.api.session import Overrides, PathLike, Session
from capsight.errors import CapsightError
from capsight.utils.process import library_call
from capsight.utils.terminal import Report, report
from capsight.workspace.paths import WorkspacePaths


class Workspace(Session):
    """A folder with params.yaml and dvc.yaml, and its registry.

    No call depends on the current folder, but for paths that you give it. Progress goes to
    `report`, a line at a time; by default, to standard error.
    """

    _paths: WorkspacePaths

    def __init__(self, folder: PathLike = ".", *, report: Report = report) -> None:
        """Open the workspace that is, or lies around, that folder."""
        start = Path(folder).expanduser()
        if not start.is_dir():
            raise CapsightError(f"{start} is not a folder. Make it with Workspace.create.")
        super().__init__(WorkspacePaths.find(start), report)

    def __repr__(self) -> str:
        return f"Workspace({str(self.root)!r})"

    @property
    def root(self) -> Path:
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
        report: Report = report,
    ) -> Workspace:
        """Make one, as `capsight init` does. With neither data nor a preset, it draws scenes."""
        with library_call():
            from capsight.api.creation import create

            names = [presets] if isinstance(presets, str) else list(presets)
            source, labelled, file, start = (
                os.fspath(own) if own else None for own in (data, probe, config, start_from)
            )
            root = create(
                os.fspath(folder), names, overrides or {}, report, source, labelled, file, start
            )
        return cls(root, report=report)

    @library_call()
    def run(
        self, overrides: Overrides | None = None, *, tags: Mapping[str, str] | None = None
    ) -> RunResult:
        """Run every stale stage. Overrides last for this run; tags go to a new MLflow run."""
        from capsight.api.pipeline import run_pipeline

        return run_pipeline(self._paths, overrides or {}, tags or {}, self._report)

    @library_call()
    def sweep(self, file: PathLike) -> SweepResult:
        """Run a sweep's unfinished trials. A trial that fails is listed in `failed`."""
        from capsight.api.sweeps import run_sweep, sweep_path

        def run_trial(_: str, overrides: Overrides, tags: Mapping[str, str]) -> dict[str, Any]:
            return self.run(overrides, tags=tags).as_json()

        return run_sweep(self._paths, sweep_path(os.fspath(file)), run_trial, self._report)

    @library_call()
    def promote(
        self, model: str | None = None, *, dry_run: bool = False, force_reason: str | None = None
    ) -> Promotion:
        """Make a version, by default the candidate, the champion unless it is `refused`."""
        from capsight.release.promotion import promote
        from capsight.workspace.contexts import workspace_context
        from capsight.workspace.overrides import exclusive_run
        from capsight.workspace.pinned import open_start

        paths = self._paths
        # Held, so that no other run's overrides or data are taken for the gates.
        with exclusive_run(paths, {}, self._report) as config, self._client(model) as client:
            address = model or f"models:/{config.registry.name}@candidate"
            context = workspace_context(paths, config, self._report)
            gates, tasks, start = config.promotion, config.evaluate, partial(open_start, paths)
            outcome = promote(client, address, gates, tasks, context, start, dry_run, force_reason)
        return Promotion(self._address(outcome.pop("model")), **outcome)
