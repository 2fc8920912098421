"""A new classifier, trained with augmentation: on a frozen backbone, or with all of it."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from capsight.config.sections.images import ImagesConfig
from capsight.config.sections.model import ModelConfig
from capsight.config.sections.tasks import AugmentedLinearTask, KeepBestConfig, TunedTask
from capsight.config.sections.towers import FULLY_TRAINED
from capsight.data.sampler import ExampleStream
from capsight.data.shards import Shards
from capsight.evaluation.best_checkpoint import BestCheckpoint
from capsight.evaluation.context import EvalContext, TaskData
from capsight.evaluation.evaluator import Baseline, Evaluator, Metrics, Step, Task, by_full_name
from capsight.evaluation.metrics.classes import commonest_class
from capsight.evaluation.tasks.classification import Accuracy
from capsight.evaluation.tasks.recipes import History, recipe, train_for_task
from capsight.evaluation.tasks.resuming import task_folder
from capsight.inference.bundle import Bundle
from capsight.models.network import build_network
from capsight.models.towers import Towers
from capsight.models.weights import distinct_weights, load_strictly
from capsight.training.distributed.world import SINGLE_PROCESS
from capsight.training.trainer import Callback, Job
from capsight.utils.files import write_json


class Tuned(NamedTuple):
    bundle: Bundle
    step: int
    history: History


class Finetuning(Task[Any]):
    def __init__(self, config: TunedTask, context: EvalContext) -> None:
        self._config, self._context = config, context
        self._data = TaskData(config, context).require("classes")
        self._scoring = Accuracy(config, context)

    def sub_model(self, bundle: Bundle) -> Tuned:
        config, context, folder = self._config, self._context, self._data.folder
        images = Shards(folder, "train", context.runtime.cache == "ram").seen_with(
            bundle.preprocessing.pixel_range
        )
        tuned = self._fresh(bundle.merged())
        view = ImagesConfig(
            resolution=tuned.preprocessing.size,
            resize_to=tuned.preprocessing.resize_to,
            train_transforms=(
                *(t for t in config.train_transforms if t != "normalize"),
                "normalize",
            ),
            min_crop_area=config.min_crop_area,
        )
        training, optimizer = recipe(config, len(images))
        job = Job.of(tuned, ExampleStream(images, None, view, training), training, optimizer)
        validation = config.model_copy(update={"split": "val"})
        with task_folder(config, bundle, context) as workdir:
            best_checkpoint = BestCheckpoint(
                workdir / "best", KeepBestConfig(metric="val/top1", better="higher")
            )
            tasks = {"val": Accuracy(validation, replace(context, world=SINGLE_PROCESS))}
            evaluator = Evaluator(tasks, SINGLE_PROCESS, best_checkpoint)
            # Where the validation split is the one reported, only the last weights are offered.
            count = config.checks if self._data.scored.split == "test" else 1
            check = Callback(
                -(-job.steps // count),
                lambda step: by_full_name(evaluator.evaluate(tuned, step=step)),
            )
            history = train_for_task(job, context, workdir, [check])
            return Tuned(best_checkpoint.load(tuned), (best_checkpoint.best or {})["step"], history)

    def _fresh(self, bundle: Bundle) -> Bundle:
        config, earlier = self._config, bundle.network.architecture
        is_frozen = isinstance(config, AugmentedLinearTask)
        backbone = earlier.model.backbone.model_copy(update=FULLY_TRAINED | {"frozen": is_frozen})
        classes = tuple(self._data.scored.shards.classes)
        preprocessing = bundle.preprocessing.at(config.resolution, config.resize_to)
        model = ModelConfig(objective="classification", backbone=backbone)
        shape = {"model": model, "vocabulary_size": len(classes), "image_size": preprocessing.size}
        towers = Towers(image=copy.deepcopy(bundle.network.towers.image))
        network = build_network(earlier.model_copy(update=shape), config.seed, towers)
        load_strictly(network.backbone, distinct_weights(bundle.network.backbone), "resolution")
        return Bundle(network, None, preprocessing, config.seed, classes)

    def baseline(self, bundle: Bundle) -> Baseline:
        return commonest_class(self._data.scored.labels())

    def steps(self, model: Tuned) -> Iterator[Step[Any]]:
        return self._scoring.steps(model.bundle)

    def reduce(self, model: Tuned, outputs: list[Any], folder: Path | None) -> Metrics:
        if folder:
            write_json(folder / "training.json", model.history.rows)
        return self._scoring.reduce(model.bundle, outputs, folder) | {"best_step": model.step}
