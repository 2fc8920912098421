"""The scores of the weights that a model started from, measured once for each task."""

import hashlib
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
from capsight.evaluation.evaluator import Evaluator, Metrics
from capsight.evaluation.factory import build_task
from capsight.evaluation.signature import signature
from capsight.inference.bundle import Bundle
from capsight.models.architecture import Architecture
from capsight.models.network import build_network
from capsight.models.published.sources import BACKBONE, WeightsSource
from capsight.models.towers import NO_TOWERS
from capsight.plugins import BACKBONES
from capsight.training.initial_weights import with_published_weights
from capsight.utils.files import read_if_sound, write_json

FORMAT_VERSION = 1
OpenStart = Callable[[StartConfig], Bundle]


def starting_scores(
    bundle: Bundle, task: TaskConfig, context: EvalContext, open_start: OpenStart
) -> Metrics:
    """Named `METRIC_start`. None for a model from scratch, or a task that its start cannot do."""
    if not bundle.is_adapted:
        return {}
    start, shape = bundle.start_from, _as_published(bundle)
    known_by = start.sha256 if start else fingerprint(shape) + fingerprint(bundle.preprocessing)
    known_by += "".join(BACKBONES.code_of(backbone_family(shape.model.backbone.name)).values())
    known_by += "".join(revised(Stage.PRETRAIN))  # They may change how a tower is read.
    name = hashlib.sha256((known_by + signature(task, context)).encode()).hexdigest()[:32]
    path = (context.shared or context.cache) / "starting_scores" / f"{name}.json"
    if stored := read_if_sound(path, FORMAT_VERSION, "scores"):
        return stored["scores"]

    model = open_start(start) if start else _published(bundle, shape, context.base)
    no_baseline = {"untrained": False} if "untrained" in type(task).model_fields else {}
    built, scores = build_task(task.model_copy(update=no_baseline), context), Metrics()
    if not built.unsuited(model):
        context.report("Scoring the model that this one started from")
        for key, value in Evaluator({"": built}).evaluate(model)[""].items():
            # Its losses would be under another vocabulary or objective.
            if (known := declared(task.metrics, key)) and not known.is_loss:
                scores[key + START_SUFFIX] = value
    write_json(path, {"format_version": FORMAT_VERSION, "scores": scores})
    return scores


def _as_published(bundle: Bundle) -> Architecture:
    model, outputs = bundle.network.objective.as_published()
    changes = {"model": model, "vocabulary_size": outputs, "max_length": 0}
    return bundle.network.architecture.model_copy(update=changes)


def _published(bundle: Bundle, shape: Architecture, base: Path) -> Bundle:
    WeightsSource(BACKBONE, shape.model.backbone, base).pins()  # A folder may have changed since.
    network = build_network(shape, bundle.seed, NO_TOWERS.completed(shape.model, base))
    fresh = Bundle(network.eval(), None, bundle.preprocessing, bundle.seed)
    return replace(with_published_weights(fresh, base), preprocessing=bundle.preprocessing)
