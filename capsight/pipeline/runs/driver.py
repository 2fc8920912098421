"""The process that does a run's DVC work, a request at a time.

A process, because DVC depends on the current folder and on process-wide state.
"""

import hashlib
import json
import os
import sys
import traceback
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from dvc.exceptions import CheckoutError
from dvc.repo import Repo
from dvc.stage.cache import RunCacheNotFoundError

from capsight.config.documents import flatten
from capsight.config.loading import load_config
from capsight.config.stage_names import Stage
from capsight.errors import CapsightError, explained_os_error
from capsight.pipeline.dvc.code_stamps import write_code_stamps
from capsight.pipeline.dvc.errors import explained_dvc_error
from capsight.pipeline.dvc.locks import RWLOCK
from capsight.pipeline.overrides import outputs_locked
from capsight.pipeline.paths import RUN_FOLDER
from capsight.pipeline.runs.execution import END_OF_REPLY
from capsight.pipeline.runs.experiments import save_experiment
from capsight.pipeline.runs.folder import RunFolder
from capsight.pipeline.runs.forking import ASKS_NVML, can_fork, import_stages, run_forked
from capsight.pipeline.runs.links import Links, link_workspace_files
from capsight.pipeline.runs.placing import (
    copy_output,
    describe_outputs,
    pipeline_stages,
    place_outputs,
)
from capsight.pipeline.runs.repository import open_repository
from capsight.pipeline.runs.shares import reserved_gpus
from capsight.pipeline.runs.submission import input_fingerprint
from capsight.pipeline.stages import STAGES, parse_command
from capsight.tracking.lookup import candidate_version
from capsight.utils.files import read_json
from capsight.utils.interrupts import end_with_parent, interrupt_once
from capsight.utils.locks import waiting_for
from capsight.utils.outcomes import OUTCOME_FILE, KilledError, recorded_error, recording_outcome
from capsight.utils.process import claim_process
from capsight.utils.terminal import is_debugging, report


class Driver:
    def __init__(self, run: RunFolder, held: ExitStack) -> None:
        self._run, self._held = run, held
        self._paths, self._header = (paths := run.paths), run.header
        self._config, self._fresh = load_config(paths.params), set[str]()
        self._gpus: dict[str, str] | None = None
        self._has_the_workspace = False
        (paths.root / RWLOCK).unlink(missing_ok=True)  # Nothing else works here.
        home = held.enter_context(Repo(str(paths.home)))
        link_workspace_files(paths)
        with open_repository(paths, home, {}) as repo:
            stages = pipeline_stages(repo).values()
        self._outputs = [
            Path(os.path.relpath(out.fs_path)) for stage in stages for out in stage.outs
        ]
        settings = flatten(self._config.model_dump(mode="json")).values()
        named = [dep.def_path for stage in stages for dep in stage.deps]
        links = Links(paths, self._outputs)
        held.callback(links.remove)
        links.make([*named, *(value for value in settings if isinstance(value, str))])
        self._repo = held.enter_context(open_repository(paths, home, links.made))

    def plan(self) -> dict[str, Any]:
        """Each stage with those that it needs, in an order in which they can run."""
        names = {stage: name for name, stage in pipeline_stages(self._repo).items()}
        graph = self._repo.index.graph
        needs = {
            name: sorted(
                names[successor] for successor in graph.successors(stage) if successor in names
            )
            for stage, name in names.items()
        }
        return {name: needs[name] for name in TopologicalSorter(needs).static_order()}

    def is_idle(self) -> bool:
        # What the stage `code` writes decides which of the others are stale.
        names = sorted(self.plan(), key=lambda name: name != Stage.CODE)
        with self._repo.lock:
            return not (any(map(self._is_stale, names)) or self._must_register())

    def warm_up(self) -> None:
        import_stages(self._config)

    def reproduce(self, name: str) -> None:
        if name == Stage.REGISTER:
            self._hold_the_workspace()
        is_forced = name == Stage.REGISTER and self._must_register()
        with self._repo.lock:
            if not (is_forced or self._is_stale(name)):
                if name != Stage.CODE:
                    report(f"Stage '{name}' didn't change, skipping")
                return
            self._check_inputs(stage := self._repo.stage.load_one(name=name))
            lock = self._paths.lock_file(f"stage-{_known_by(stage)}")
            with waiting_for(lock, report, f"another run that is computing the same {name}"):
                if not is_forced and self._restored(stage):
                    self._record(stage)
                else:
                    self._compute(stage)

    def finish(self) -> None:
        try:
            save_experiment(self._run)
        except CapsightError as error:
            report(f"warning: `dvc exp show` will not list this run. {error}")
        self._run.note(outputs=describe_outputs(self._repo))
        if not self._header.is_trial:
            self._hold_the_workspace()
            try:
                place_outputs(self._run, report)
            except CapsightError as error:
                remedy = f"`capsight runs apply {self._run.name}` tries again"
                raise error.within(
                    f"The run has finished, but its outputs are not in the workspace ({remedy})"
                ) from error

    def _is_stale(self, name: str) -> bool:
        """DVC's verdict, once the outputs that dvc.lock records are in this run's folder."""
        if name in self._fresh:
            return False
        stage = self._repo.stage.load_one(name=name)
        for out in stage.outs:
            if not (out.use_cache or out.exists):
                copy_output(self._paths.home / os.path.relpath(out.fs_path), Path(out.fs_path))
            elif out.use_cache and out.hash_info and out.workspace_status():
                with suppress(CheckoutError):
                    out.checkout(force=True)
        if name == Stage.CODE:  # It is part of every run, so it is not worth a process.
            write_code_stamps(self._paths, self._config)
            self._record(stage)
        elif stage.changed():
            return True
        self._fresh.add(name)
        return False

    def _check_inputs(self, stage: Any) -> None:
        read = {Path(dep.def_path) for dep in stage.deps}
        for place, submitted in self._header.inputs.items():
            is_made = any(map(Path(place).is_relative_to, self._outputs))
            if (
                Path(place) in read
                and not is_made
                and input_fingerprint(self._run.home, place) != submitted
            ):
                raise CapsightError(
                    f"{place} has changed since this run was submitted. Run it again for the "
                    "data as it is now: whatever that does not affect is kept."
                )

    def _restored(self, stage: Any) -> bool:
        """Tries to restore the stage's outputs from DVC's run cache."""
        if stage.frozen:
            return False
        try:
            stage.remove_outs()
            self._repo.stage_cache.restore(stage)
        except RunCacheNotFoundError:
            return False
        return True

    def _record(self, stage: Any) -> None:
        """Records the stage as `dvc commit` does."""
        stage.save()
        stage.commit()
        stage.dump(update_pipeline=False)

    def _compute(self, stage: Any) -> None:
        (outcome := Path(os.environ[OUTCOME_FILE])).unlink(missing_ok=True)
        command = parse_command(stage.cmd) if stage.wdir == os.getcwd() else None
        if command and STAGES[command[0]].uses_gpu and self._gpus is None:
            self._gpus = self._held.enter_context(reserved_gpus(self._config.runtime, report))
            os.environ.update(self._gpus)
        if stage.frozen or not (command and can_fork(command[0])):
            try:
                with explained_dvc_error():
                    stage.reproduce(force=True)
            except CapsightError as error:
                raise recorded_error(outcome) or error from None
            stage.dump(update_pipeline=False)
            return
        stage.remove_outs()
        stage.save_deps()  # So that a missing one is named before any work.
        report(f"Running stage '{stage.name}':")
        if status := run_forked(*command, {"DVC_STAGE": stage.name}):
            raise recorded_error(outcome) or KilledError(f"It ended with status {status}.")
        self._record(stage)

    def _hold_the_workspace(self) -> None:
        """Locks the outputs from `register` on, so that they and `candidate` are one run's."""
        if not (self._has_the_workspace or self._header.is_trial):
            self._held.enter_context(outputs_locked(self._paths, report))
            self._has_the_workspace = True

    def _must_register(self) -> bool:
        """DVC cannot see that the registry is another, or that `candidate` has moved on."""
        home, store = self._run.home, str(self._paths.store)
        file = store.removeprefix("sqlite:///")
        if file != store and not (home.root / unquote(file)).exists():
            return True
        try:
            receipt = read_json(self._paths.receipt)
            name, is_alias, _ = receipt["model"].removeprefix("models:/").partition("@")
            if receipt["store"] != store or not is_alias or receipt != read_json(home.receipt):
                return True
            return candidate_version(home.store, name) != receipt["version"]
        except (CapsightError, KeyError, TypeError):
            return True


def _known_by(stage: Any) -> str:
    """What the run cache knows it by."""
    inputs = [(dep.def_path, dep.get_hash().value if dep.exists else None) for dep in stage.deps]
    return hashlib.sha256(
        json.dumps([stage.cmd, inputs], sort_keys=True, default=str).encode()
    ).hexdigest()[:20]


def _serve(requests: Iterable[str], outcome: Path) -> None:
    driver = None
    with ExitStack() as held:
        for line in requests:
            (name, *arguments), reply = json.loads(line), None
            try:
                with recording_outcome(outcome), explained_os_error(), explained_dvc_error():
                    driver = driver or Driver(RunFolder(Path(os.environ[RUN_FOLDER])), held)
                    reply = getattr(driver, name)(*arguments)
            except Exception as error:
                if is_debugging() or not isinstance(error, CapsightError):
                    traceback.print_exc()
            finally:
                report(END_OF_REPLY + json.dumps(reply))


def _main() -> None:
    claim_process()
    interrupt_once()
    os.environ[ASKS_NVML] = "1"
    end_with_parent(os.getppid())
    # A stage's command must not read the requests.
    requests = os.fdopen(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    with suppress(KeyboardInterrupt):
        _serve(requests, Path(sys.argv[1]))
    os._exit(0)  # Taking torch apart would take a second.


if __name__ == "__main__":
    _main()
