"""From settings to tasks, and to the callbacks that run during training."""

from collections.abc import Callable
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from capsight.config.sections.tasks import CaptionsTask, ChecksConfig, TaskConfig
from capsight.data.shards import Shards
from capsight.errors import CapsightError
from capsight.evaluation.best_checkpoint import BestCheckpoint
from capsight.evaluation.context import EvalContext
from capsight.evaluation.evaluator import Evaluator, Metrics, Task, by_full_name
from capsight.evaluation.tasks.classification import Accuracy
from capsight.evaluation.tasks.loss import Loss
from capsight.inference.bundle import Bundle
from capsight.training.distributed.world import all_gather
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


def _validation(bundle: Bundle, prepared: Path, context: EvalContext) -> dict[str, Task[Any]]:
    has_classes = bundle.family.offers("classify") and Shards(prepared, "val").kind == "classes"
    kind = Accuracy if has_classes else Loss
    return {"val": kind(CaptionsTask(data=str(prepared), split="val"), context)}


def check_tasks(
    bundle: Bundle, prepared: Path, config: ChecksConfig, context: EvalContext
) -> dict[str, Task[Any]]:
    """The tasks that weights are chosen by, each on its validation split."""
    tasks = {
        f"check/{name}": suited_task(
            f"train.checks.tasks.{name}", task.model_copy(update={"split": "val"}), context, bundle
        )
        for name, task in config.tasks.items()
    }
    is_by_validation = config.keep_best and config.keep_best.metric.startswith("val/")
    return tasks | (_validation(bundle, prepared, context) if is_by_validation else {})


def training_callbacks(
    bundle: Bundle,
    prepared: Path,
    config: ChecksConfig,
    context: EvalContext,
    best_checkpoint: BestCheckpoint | None = None,
) -> list[Callback]:
    """Validation at `runtime.validate_every`, which decides nothing; then the configured checks."""

    def running(evaluator: Evaluator) -> Callable[[int], Metrics]:
        return lambda step: by_full_name(evaluator.evaluate(bundle, step=step))

    def is_out_of_patience(step: int) -> bool:
        if not (best_checkpoint and config.patience):
            return False
        # Only the first rank knows of the best.
        return all_gather(
            best_checkpoint.is_stale(step, config.patience * config.every), context.world
        )[0]

    validation = Evaluator(_validation(bundle, prepared, context), context.world)
    callbacks = [Callback(context.runtime.validate_every, running(validation))]
    if tasks := check_tasks(bundle, prepared, config, context):
        checks = Evaluator(tasks, context.world, best_checkpoint)
        callbacks.append(Callback(config.every, running(checks), is_out_of_patience))
    return callbacks
