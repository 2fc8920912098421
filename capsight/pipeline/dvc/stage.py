"""One run of a stage, which must not succeed with other inputs than it read.

DVC hashes a stage's parameters and dependencies after the stage has ended. Whatever changed
meanwhile would be recorded against outputs that were made from the old values.
"""

import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from capsight.config.documents import flatten, read_document
from capsight.config.loading import load_config
from capsight.config.schema import Config
from capsight.config.sections.data import SourceConfig
from capsight.config.stage_names import Stage
from capsight.data.fingerprints import data_fingerprint
from capsight.errors import CapsightError
from capsight.pipeline.overrides import unsigned_params
from capsight.pipeline.paths import WorkspacePaths
from capsight.pipeline.stages import STAGES, code_of_stage
from capsight.utils.files import facts_digest, file_digest, replacing
from capsight.utils.terminal import report


def locked_stages(paths: WorkspacePaths) -> dict[str, Any]:
    """What DVC has recorded so far."""
    return read_document(paths.lock).get("stages", {}) if paths.lock.exists() else {}


class StageRun:
    def __init__(self, paths: WorkspacePaths, name: Stage, task: str = "") -> None:
        self.paths, self.name, self.task = paths, name, task
        self.params_text = unsigned_params(paths, report)
        # Every section is checked by every stage, so the first one to run finds any mistake.
        self.config = load_config(paths.params)
        entry = read_document(paths.pipeline).get("stages", {}).get(name, {})
        self._entry = entry.get("do", entry)
        self._read = self._inputs(self.config)
        self.code = code_of_stage(self.config, name, task)

    def listed(self, *sections: str) -> list[str]:
        """The stage's `deps`, `params` or `outs` in dvc.yaml, with the variables filled in."""
        values = flatten(self.config.model_dump(mode="json")) | {"key": self.task}

        def filled(variable: re.Match[str]) -> str:
            key = re.sub(r"^item\.", f"evaluate.{self.task}.", variable[1].strip())
            return str(values.get(key, variable[0]))

        entries = (entry for section in sections for entry in self._entry.get(section, ()))
        names = (
            name for entry in entries for name in (entry if isinstance(entry, dict) else [entry])
        )
        return [re.sub(r"\$\{(.+?)\}", filled, str(name)) for name in names]

    def _inputs(self, config: Config) -> dict[str, Any]:
        sections = tuple(f"{section}." for section in self.listed("params"))
        values = flatten(config.model_dump(mode="json"))
        settings = {k: v for k, v in values.items() if f"{k}.".startswith(sections)}
        return {f"{key} in params.yaml": value for key, value in settings.items()} | {
            place: self._state_of(place) for place in self.listed("deps")
        }

    def _state_of(self, place: str) -> str:
        # The stage `code` writes its files anew for every run, so their times say nothing.
        if (path := self.paths.root / place).parent == self.paths.code and path.is_file():
            return file_digest(path)
        return data_fingerprint(place, SourceConfig(), self.paths.root)

    def verify(self) -> None:
        """Raises if anything that DVC is about to record has changed since the stage began."""
        try:
            now = self._inputs(load_config(self.paths.params))
            changed = sorted(k for k in {*now, *self._read} if now.get(k) != self._read.get(k))
        except CapsightError as error:
            changed = [f"params.yaml, which is now invalid ({error}),"]
        if changed:
            raise CapsightError(
                f"{', '.join(changed[:8])} changed while {self.name} ran, so DVC must not record "
                "its result. The work is kept. Run it again: with the change, what that affects "
                "is redone; with a parameter put back, the finished work is used."
            )

    def run(self, work: Callable[["StageRun"], None]) -> None:
        """Outputs that may not be recorded are put aside, until the same inputs come again."""
        aside = self.paths.unrecorded / f"{self.name}@{self.task}"
        kept = aside / facts_digest(self._read | self.code, 20)
        if kept.is_dir():
            report(f"{self.name} has finished with these inputs before. Its outputs are restored.")
            # Renamed first, so that a kill cannot leave half of them to be taken for all.
            _move(
                (stored, output) for output, stored in self._outputs(kept.rename(aside / "taken"))
            )
        else:
            work(self)
        shutil.rmtree(aside, ignore_errors=True)
        try:
            self.verify()
        except CapsightError:
            if not STAGES[self.name].keeps_its_work:
                with replacing(kept) as draft:
                    draft.mkdir()
                    _move(self._outputs(draft))
            raise

    def _outputs(self, folder: Path) -> Iterator[tuple[Path, Path]]:
        for number, output in enumerate(self.listed("outs", "metrics")):
            yield self.paths.root / output, folder / str(number)


def _move(pairs: Iterator[tuple[Path, Path]]) -> None:
    for source, target in pairs:
        if source.exists():
            shutil.rmtree(target, ignore_errors=True)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(source, target)
