"""What the API gives. `as_json` is what the command of the same name prints with --json."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any, Self

from capsight.tracking.address import model_name

Scores = dict[str, dict[str, float]]
"""Scores by task, then by metric."""


class ModelAddress(str):
    """A registry address that knows its workspace, so that it opens from any folder."""

    home: Path | None = None

    @classmethod
    def of(cls, address: str, home: Path | None) -> Self:
        located = cls(address)
        located.home = home
        return located


@dataclass(frozen=True)
class Result:
    def as_json(self) -> dict[str, Any]:
        shown = {entry.name for entry in fields(self) if entry.repr}
        return {key: value for key, value in asdict(self).items() if key in shown}

    def failure(self) -> str:
        """Why the command or flow fails although it has this result, if it does."""
        return ""


def as_json(result: Any) -> Any:
    """Any action's result as JSON's values."""
    if isinstance(result, Result):
        return result.as_json()
    if isinstance(result, list | Iterator):
        return list(map(as_json, result))
    return asdict(result) if is_dataclass(result) and not isinstance(result, type) else result


@dataclass(frozen=True)
class RunResult(Result):
    model: str
    """This very version, whatever becomes the candidate later."""
    version: int
    run_id: str
    experiment_id: str
    store: str
    pretrain: dict[str, float]
    evaluate: Scores
    table: str = field(repr=False)
    run: str = ""
    """The run's name in `capsight runs` and `dvc exp show`."""
    verdicts: list[dict[str, Any]] = field(default_factory=list)
    """For each task: against the starting model or a blind guess, and against the champion."""

    @property
    def verdict(self) -> dict[str, Any] | None:
        """The first of the verdicts."""
        return next(iter(self.verdicts), None)

    @property
    def name(self) -> str:
        """The name of the registered model."""
        return model_name(self.model)

    def as_json(self) -> dict[str, Any]:
        return super().as_json() | {
            "model": f"models:/{self.name}@candidate",
            "verdict": self.verdict,
        }


@dataclass(frozen=True)
class RunInfo(Result):
    name: str
    status: str
    """`running`, `stopped` or `finished`."""
    submitted: str
    overrides: dict[str, Any]
    model: str | None
    error: str | None
    disk_bytes: int
    """The size of its outputs, caches and checkpoints. Runs may share some of them."""
    is_applied: bool
    """Whether its outputs are the workspace's."""


class Evaluation(dict[str, Scores]):
    """Scores by model."""

    table = ""


@dataclass(frozen=True)
class SweepResult(Result):
    name: str
    run_id: str
    experiment_id: str
    metric: str
    best: str | None
    trials: list[dict[str, Any]]
    """Each with its `name` and `setting`; and `version` and `value`, `pruned`, or `error`."""
    table: str = field(repr=False)

    @property
    def failed(self) -> list[dict[str, Any]]:
        return [trial for trial in self.trials if "error" in trial]

    def failure(self) -> str:
        listed = "".join(f"\n  {trial['name']}: {trial['error']}" for trial in self.failed)
        return (
            listed
            and f"{len(self.failed)} of the trials failed. A new run tries only those.{listed}"
        )


@dataclass(frozen=True)
class Comparison(Result):
    runs: list[dict[str, Any]]
    parameters: dict[str, list[str]]
    """The parameters that differ."""
    warnings: list[str]
    table: str = field(repr=False)
    data: dict[str, list[str]] = field(default_factory=dict)
    """How their training data differs from the first's."""
    verdicts: list[dict[str, Any]] = field(default_factory=list)
    """Each later `model` against the first, by task."""


@dataclass(frozen=True)
class Rollback(Result):
    model: str
    previous: str | None
    decision: str


@dataclass(frozen=True)
class Promotion(Rollback):
    run_id: str | None
    experiment_id: str | None
    gates: list[dict[str, Any]]
    """Each with its `gate`, whether it `passed`, and its `finding`."""
    verdicts: list[dict[str, Any]] = field(default_factory=list)
    """The paired comparisons that the gates rest on."""

    @property
    def refused(self) -> bool:
        return self.decision.endswith("refused")

    def failure(self) -> str:
        failed = ", ".join(dict.fromkeys(g["gate"] for g in self.gates if not g["passed"]))
        remedy = "To overrule that, give --force --reason TEXT."
        remedy = "Register a whole one." if failed == "artifact" else remedy
        return f"{self.model} is not promoted: it fails {failed}. {remedy}" * self.refused


@dataclass(frozen=True)
class Lineage(Result):
    model: str
    run_id: str
    bundle_sha256: str
    step: int
    repository: str | None
    commit: str | None
    uncommitted: str | None
    patch: str | None
    hardware: str | None
    parameters: dict[str, str]
    data: dict[str, str]
    packages: dict[str, str]
    audit: list[dict[str, Any]]
    commands: list[str]
    """The shell commands that rebuild the version."""
    started_from: dict[str, str]
    """Published weights or an earlier model, by the part that took them. Empty from scratch."""


@dataclass(frozen=True)
class Predictions(Result):
    """What one call of `predict` or `index` did."""

    out: str
    model: str
    model_digest: str
    images: int
    """The number of images in the source."""
    predicted: int
    failed: int
    unchanged: int
    removed: int


@dataclass(frozen=True)
class Monitoring(Result):
    drifted: bool
    p_value: float
    mmd: float
    alpha: float
    model: str
    images: int
    tested: int
    reference_images: int
    least_familiar: list[dict[str, Any]]
    """Each with its `image` and `distance`."""
    run_id: str | None
    experiment_id: str | None


@dataclass(frozen=True)
class Export(Result):
    files: list[str]
    preprocessing: dict[str, Any]
    int8: dict[str, Any] | None = None
    """Each tower's cosine, speed and size, against the exact tower's."""


@dataclass(frozen=True)
class Diagnosis(Result):
    checks: list[dict[str, str]]
    """Each with its `name`, `status` and `detail`."""
    estimate: dict[str, Any] | None

    @property
    def failed(self) -> list[str]:
        return [check["name"] for check in self.checks if check["status"] == "error"]

    def failure(self) -> str:
        return f"A run would fail here: see {', '.join(self.failed)}." if self.failed else ""
