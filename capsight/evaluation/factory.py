"""From settings to tasks, and to the checks that run during training."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from capsight.config.sections import tasks as settings
from capsight.errors import CapsightError
from capsight.evaluation.best_checkpoint import BestCheckpoint
from capsight.evaluation.context import EvalContext, Part, TaskData
from capsight.evaluation.evaluator import Evaluator, Metrics, Task, by_full_name
from capsight.evaluation.tasks import frozen
from capsight.evaluation.tasks.captions import Captions
from capsight.evaluation.tasks.classification import Classification
from capsight.evaluation.tasks.detection import Detecting
from capsight.evaluation.tasks.finetuning import Finetuning
from capsight.evaluation.tasks.loss import Loss
from capsight.evaluation.tasks.retrieval import Retrieval
from capsight.inference.bundle import Bundle
from capsight.training.trainer import Callback

_TASKS: dict[str, Callable[[Any, EvalContext], Task[Any]]] = {
    "captions": lambda c, s: Captions(TaskData(c, s).scored, s, c.decoding),
    "retrieval": lambda c, s: Retrieval(TaskData(c, s).require("captions").scored, s),
    "classification": lambda c, s: Classification(TaskData(c, s).require("classes").scored, s),
    "linear_probe": frozen.LinearProbe,
    "knn": frozen.NearestNeighbours,
    "low_shot": frozen.LowShot,
    "svm": frozen.Svm,
    "augmented_linear": Finetuning,
    "finetune": Finetuning,
    "detection": Detecting,
}


def build_task(config: settings.Task, context: EvalContext) -> Task[Any]:
    """This prepares its data, so that a fault there shows before any model is run."""
    return _TASKS[config.kind](config, context)


def suited_task(key: str, config: settings.Task, context: EvalContext, bundle: Bundle) -> Task[Any]:
    task = build_task(config, context)
    if reason := task.unsuited(bundle):
        raise CapsightError(f"{key} cannot score this model: {reason}. Remove that task.")
    return task


def training_callbacks(
    bundle: Bundle,
    prepared: Path,
    config: settings.ChecksConfig,
    context: EvalContext,
    best_checkpoint: BestCheckpoint | None = None,
) -> list[Callback]:
    """Validation at `runtime.validate_every`, which decides nothing; then the configured checks."""
    classifies = bundle.network.architecture.model.objective == "classification"
    validation = {
        "val": (Classification if classifies else Loss)(Part.of(prepared, ["val"]), context)
    }
    tasks = {
        f"check/{name}": suited_task(
            f"train.checks.tasks.{name}", task.model_copy(update={"split": "val"}), context, bundle
        )
        for name, task in config.tasks.items()
    }
    if best_checkpoint and best_checkpoint.metric.startswith("val/"):
        tasks |= validation

    def callback(every: int, evaluator: Evaluator) -> Callback:
        def run(step: int) -> Metrics:
            return by_full_name(evaluator.evaluate(bundle, step=step))

        return Callback(every, run)

    callbacks = [callback(context.runtime.validate_every, Evaluator(validation, context.world))]
    return callbacks + (
        [callback(config.every, Evaluator(tasks, context.world, best_checkpoint))] if tasks else []
    )
