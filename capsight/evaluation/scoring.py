"""A model's scores on a task: its metrics, and the main metric for each image."""

import hashlib
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from capsight.config.metrics import main_metric
from capsight.config.sections.tasks import TaskConfig
from capsight.data.audit.neighbours import merged
from capsight.evaluation.context import EvalContext, TaskData
from capsight.evaluation.evaluator import Evaluator, Metrics, Task
from capsight.evaluation.metrics.bootstrap import SampleMean
from capsight.evaluation.signature import signature
from capsight.inference.bundle import Bundle
from capsight.utils.files import read_if_sound, write_json

FORMAT_VERSION = 1
SAMPLES, START_SAMPLES = "image_scores.json", "starting_image_scores.json"


@dataclass(frozen=True)
class ImageScores:
    """One metric for each scored image, in the task's order."""

    metric: str
    split: str
    signature: str
    model: str
    """The name of what was scored, if that is not the model at hand."""
    images: list[str]
    digests: list[int]
    groups: list[int]
    weights: list[float]
    scores: list[float]

    @classmethod
    def of(
        cls, metric: str, mean: float, config: TaskConfig, context: EvalContext, model: str = ""
    ) -> "ImageScores | None":
        """The scores behind a metric. None unless it is a mean over the task's images."""
        data = TaskData(config, context)
        shards, rows = data.scored.shards, data.scored.rows
        if not (isinstance(mean, SampleMean) and len(mean.scores) == len(rows)):
            return None
        return cls(
            metric,
            data.scored.split,
            signature(config, context),
            model,
            [shards.value(row, "key") for row in rows],
            list(map(shards.digest, rows)),
            merged(mean.clusters, data.groups).tolist(),
            mean.weights.tolist(),
            mean.scores.tolist(),
        )

    @classmethod
    def load(cls, path: Path) -> "ImageScores | None":
        stored = read_if_sound(path, FORMAT_VERSION, "samples")
        return cls(**stored["samples"]) if stored else None

    def save(self, path: Path) -> None:
        write_json(path, {"format_version": FORMAT_VERSION, "samples": asdict(self)}, indent=None)


class TaskScores(NamedTuple):
    metrics: Metrics
    samples: ImageScores | None = None


def score(
    task: Task[Any],
    config: TaskConfig,
    context: EvalContext,
    bundle: Bundle,
    name: str = "",
    folder: Path | None = None,
) -> TaskScores:
    """Evaluates one task, with intervals by group. Its details go to `folder / name`."""
    metrics = Evaluator({name: task}).evaluate(bundle, folder)[name]
    means = {key: mean for key, mean in metrics.items() if isinstance(mean, SampleMean)}
    if not means:
        return TaskScores(metrics)
    groups = TaskData(config, context).groups
    for key, mean in means.items() if len(set(groups.tolist())) < len(groups) else ():
        if f"{key}_low" in metrics and len(mean.scores) == len(groups):
            metrics |= mean.with_interval(key, groups)
    main = main_metric(config.metrics, metrics)
    samples = main and ImageScores.of(main[0], metrics[main[0]], config, context)
    return TaskScores({key: float(v) if key in means else v for key, v in metrics.items()}, samples)


def remembered(
    model: str, config: TaskConfig, context: EvalContext, compute: Callable[[], TaskScores]
) -> TaskScores:
    """A model's scores, computed once for a task's settings and data. `model` is its digest."""
    name = hashlib.sha256((model + signature(config, context)).encode()).hexdigest()[:32]
    path = (context.shared or context.cache) / "starting_scores" / f"{name}.json"
    if stored := read_if_sound(path, FORMAT_VERSION, "scores"):
        samples = stored.get("samples")
        return TaskScores(stored["scores"], samples and ImageScores(**samples))
    metrics, samples = found = compute()
    stored = {"scores": metrics, "samples": samples and asdict(samples)}
    write_json(path, {"format_version": FORMAT_VERSION, **stored}, indent=None)
    return found
