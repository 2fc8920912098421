"""The scores of the weights that a model started from, measured once for each task."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from capsight.config.code import revised
from capsight.config.fingerprint import fingerprint
from capsight.config.metrics import START_SUFFIX, declared
from capsight.config.schema import StartConfig
from capsight.config.sections.tasks import TaskConfig
from capsight.config.sections.towers import backbone_family
from capsight.config.stage_names import Stage
from capsight.evaluation.context import EvalContext
from capsight.evaluation.factory import build_task
from capsight.evaluation.scoring import TaskScores, remembered, score
from capsight.inference.bundle import Bundle
from capsight.models.architecture import Architecture
from capsight.models.network import build_network
from capsight.models.published.sources import BACKBONE, WeightsSource
from capsight.models.towers import NO_TOWERS
from capsight.plugins import BACKBONES
from capsight.training.initial_weights import with_published_weights

OpenStart = Callable[[StartConfig], Bundle]


def starting_scores(
    bundle: Bundle, task: TaskConfig, context: EvalContext, open_start: OpenStart
) -> TaskScores:
    """The starting model's scores, as `METRIC_start`. Empty if it has none on this task."""
    if not bundle.is_adapted:
        return TaskScores({})
    start, shape = bundle.start_from, _as_published(bundle)
    known_by = start.sha256 if start else fingerprint(shape) + fingerprint(bundle.preprocessing)
    known_by += "".join(BACKBONES.code_of(backbone_family(shape.model.backbone.name)).values())
    known_by += "".join(revised(Stage.PRETRAIN))  # They may change how a tower is read.

    def compute() -> TaskScores:
        model = open_start(start) if start else _published(bundle, shape, context.base)
        no_baseline = {"untrained": False} if "untrained" in type(task).model_fields else {}
        built = build_task(task.model_copy(update=no_baseline), context)
        if built.unsuited(model):
            return TaskScores({})
        context.report("Scoring the model that this one started from")
        metrics, samples = score(built, task, context, model)
        # Its losses would be under another vocabulary or objective.
        kept = {
            key + START_SUFFIX: value
            for key, value in metrics.items()
            if (known := declared(task.metrics, key)) and not known.is_loss
        }
        return TaskScores(kept, samples and replace(samples, model="the starting model"))

    return remembered(known_by, task, context, compute)


def _as_published(bundle: Bundle) -> Architecture:
    model, outputs = bundle.network.objective.as_published()
    changes = {"model": model, "vocabulary_size": outputs, "max_length": 0}
    return bundle.network.architecture.model_copy(update=changes)


def _published(bundle: Bundle, shape: Architecture, base: Path) -> Bundle:
    WeightsSource(BACKBONE, shape.model.backbone, base).pins()  # A folder may have changed since.
    network = build_network(shape, bundle.seed, NO_TOWERS.completed(shape.model, base))
    bundle.network.objective.copy_started_heads(network, bundle.network)
    classes = bundle.classes if network.has_head else ()
    fresh = Bundle(network.eval(), None, bundle.preprocessing, bundle.seed, classes)
    return replace(with_published_weights(fresh, base), preprocessing=bundle.preprocessing)
