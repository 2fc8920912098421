"""From settings to tasks, and to the callbacks that run during training."""

from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from capsight.config.sections.tasks import CaptionsTask, ChecksConfig, TaskConfig
from capsight.errors import CapsightError
from capsight.evaluation.best_checkpoint import BestCheckpoint
from capsight.evaluation.context import EvalContext
from capsight.evaluation.evaluator import Evaluator, Metrics, Task, by_full_name
from capsight.evaluation.tasks.classification import Classification
from capsight.evaluation.tasks.loss import Loss
from capsight.inference.bundle import Bundle
from capsight.training.trainer import Callback


def build_task(config: TaskConfig, context: EvalContext) -> Task[Any]:
    """This prepares its data, so that a fault there shows before any model is run."""
    kind = type(config).implementation
    return (resolve_name(kind) if isinstance(kind, str) else kind)(config, context)


def suited_task(key: str, config: TaskConfig, context: EvalContext, bundle: Bundle) -> Task[Any]:
    task = build_task(config, context)
    if reason := task.unsuited(bundle):
        raise CapsightError(f"{key} cannot score this model: {reason}. Remove that task.")
    return task


def training_callbacks(
    bundle: Bundle,
    prepared: Path,
    config: ChecksConfig,
    context: EvalContext,
    best_checkpoint: BestCheckpoint | None = None,
) -> list[Callback]:
    """Validation at `runtime.validate_every`, which decides nothing; then the configured checks."""
    kind = Classification if bundle.network.objective.classifies else Loss
    validation = {"val": kind(CaptionsTask(data=str(prepared)), context)}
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
