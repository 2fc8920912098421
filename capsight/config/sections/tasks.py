"""Evaluation tasks. Each default is the published protocol's, where there is one."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, SerializeAsAny, field_validator, model_validator
from pydantic_core import PydanticCustomError

from capsight.config.base import (
    Count,
    Name,
    Precision,
    Section,
    Seed,
    Text,
    optional_setting,
    setting,
)
from capsight.config.metrics import ACCURACIES, LOSSES, Direction, Metric
from capsight.config.sections.data import Place, SourceConfig
from capsight.config.sections.images import Transform, check_transforms
from capsight.config.sections.optimizer import Positive
from capsight.errors import CapsightError
from capsight.plugins import TASKS

IMAGES_PER_STEP = 64
"""The unit of `step_limit`. It is fixed, so that the batch size cannot change a result."""
DEFAULT_TEMPLATE = "a photo of a {}."
_DATA = "the dataset; artifacts/prepared is the training data"
_TRAINING_DATA = setting("artifacts/prepared", _DATA)
Resolution = Annotated[int, Field(ge=16)]


class DecodingConfig(Section):
    name: Literal["beam_search", "nucleus_sampling"] = setting(
        "beam_search", "beam_search or nucleus_sampling"
    )
    beam_size: Count = setting(5, "beams")
    nucleus_size: float = setting(0.9, "top-p of the sampling", gt=0, le=1)
    seed: Seed = setting(0, "random seed of the sampling")
    max_steps: Count | None = setting(None, "most tokens to write; null: tokenize.max_length")
    prompt: str = setting("", "words that every caption begins with")


class TaskConfig(Section):
    """A task's settings, and what it declares. The registry holds these classes."""

    implementation: ClassVar[Any]
    """The `Task` that is made of them and an `EvalContext`; or `module:Name`, to import it late."""
    metrics: ClassVar[tuple[Metric, ...]] = ()
    """The first headline among them is the one that promotion gates on."""
    needs_captions: ClassVar[bool] = False
    """Whether its data needs captions. If false, it needs labels."""
    is_fitted: ClassVar[bool] = False
    """Whether its score depends on the training split too."""
    picture: ClassVar[str] = ""
    """A file among its details for `dvc plots` to show."""

    kind: str
    data: Place = Field(description=_DATA)
    reading: SourceConfig | None = setting(
        None, "how to read it, with the keys of the section data"
    )
    split: Literal["val", "test"] | None = setting(None, "val or test; null: test, if there is one")
    step_limit: Count | None = setting(None, "use at most this many times 64 images of each split")
    general_knowledge: bool = setting(
        False, "promotion checks that adapting did not forget this task"
    )
    max_forgetting: float = setting(0.02, "how far its main metric may then fall", ge=0)


class CaptionsTask(TaskConfig):
    implementation = "capsight.evaluation.tasks.captions:Captions"
    metrics = (
        Metric("cider_d", "higher", "CIDEr-D"),
        Metric("bleu4", "higher", "BLEU-4"),
        Metric("bleu[123]|rouge_l|exact_match", "higher"),
        *LOSSES,
    )
    needs_captions = True
    picture = "samples.png"

    kind: Literal["captions"] = setting("captions", "loss, CIDEr-D, BLEU, ROUGE-L")
    data: Place = _TRAINING_DATA
    decoding: DecodingConfig = setting(DecodingConfig(), "how captions are written")


class RetrievalTask(TaskConfig):
    implementation = "capsight.evaluation.tasks.retrieval:Retrieval"
    metrics = (
        Metric("ndcg10", "higher", "nDCG@10", is_share=True),
        Metric("mean_recall", "higher", "mean recall", is_share=True),
        Metric("short_map", "higher", "short queries' mAP", is_share=True, is_guarded=True),
        Metric("recall_and_short_map", "higher"),
        Metric(
            "image_to_text_r5", "higher", "image to text R@5", is_share=True, hidden_by="ndcg10"
        ),
        Metric(
            "text_to_image_r5", "higher", "text to image R@5", is_share=True, hidden_by="ndcg10"
        ),
        Metric("(image_to_text|text_to_image)_r(1|10)", "higher"),
    )
    needs_captions = True
    picture = "samples.png"

    kind: Literal["retrieval"] = "retrieval"
    short_queries: bool = optional_setting(
        False, "also search by the captions' words, and the values of data.query_columns"
    )
    data: Place = _TRAINING_DATA


class ZeroShotTask(TaskConfig):
    implementation = "capsight.evaluation.tasks.zero_shot:ZeroShot"
    metrics = ACCURACIES

    kind: Literal["zero_shot"] = "zero_shot"
    templates: tuple[Text, ...] = setting(
        (DEFAULT_TEMPLATE,), "prompts, with {} for the class name", min_length=1
    )
    class_names: dict[str, Text] = setting({}, "words for a class, as in {gt: golden retriever}")

    @field_validator("templates")
    @classmethod
    def _have_a_place(cls, templates: tuple[str, ...]) -> tuple[str, ...]:
        for template in templates:
            if "{}" not in template:
                raise ValueError(f"{template!r} has no place for the class. Put {{}} in it")
        return templates


class ClassificationTask(TaskConfig):
    implementation = "capsight.evaluation.tasks.classification:Accuracy"
    metrics = (*ACCURACIES, *LOSSES)
    picture = "confusion.png"

    kind: Literal["classification"] = setting(
        "classification", "accuracy of the model's own classifier"
    )
    data: Place = _TRAINING_DATA


class TagsTask(TaskConfig):
    implementation = "capsight.evaluation.tasks.tags:Tags"
    metrics = (
        Metric("top1", "higher", "top-1", is_share=True),
        Metric("f1", "higher", "F1", is_share=True),
        Metric("calibration_error", "lower", "calibration error"),
        Metric("unsure", "lower", "unsure", is_share=True),
        Metric("top1_when_sure", "higher", "top-1 when sure", is_share=True),
    )

    kind: Literal["tags"] = setting("tags", "a tagger's accuracy, calibration and confusions")
    data: Place = _TRAINING_DATA


class TransferTask(TaskConfig):
    metrics: ClassVar[tuple[Metric, ...]] = (*ACCURACIES, *LOSSES)
    is_fitted = True

    resolution: Resolution | None = setting(None, "image size; null: the model's own")
    resize_to: Count | None = setting(None, "shorter side before the centre crop")


class ProbeTask(TransferTask):
    implementation = "capsight.evaluation.tasks.frozen:LinearProbe"

    kind: Literal["linear_probe"] = "linear_probe"
    l2_grid: tuple[Positive, ...] = setting(
        (0.1, 0.01, 1e-3, 1e-4, 1e-5, 1e-6),
        "L2 penalties to try, on a fifth of train",
        min_length=1,
    )
    rates: tuple[Positive, ...] = setting((), "if any: use SGD, and try these learning rates")
    epochs: Count = setting(30, "epochs of SGD")
    untrained: bool | None = setting(
        None, "also score the untrained backbone; null: only for a model from scratch"
    )


class KnnTask(TransferTask):
    implementation = "capsight.evaluation.tasks.frozen:NearestNeighbours"

    kind: Literal["knn"] = "knn"
    neighbours: tuple[Count, ...] = setting((1, 5, 10, 20, 100), "values of k to try", min_length=1)
    temperature: Positive = setting(0.07, "of the neighbours' vote weights")


class LowShotTask(TransferTask):
    implementation = "capsight.evaluation.tasks.frozen:LowShot"
    metrics = (
        Metric(r"top1_at_(\d+)", "higher", r"\1-shot", is_share=True),
        Metric(r"top1_at_\d+_std", "lower"),
    )

    kind: Literal["low_shot"] = "low_shot"
    shots: tuple[Count, ...] = setting((1, 2, 4, 8, 16), "labelled images per class", min_length=1)
    draws: Count = setting(5, "random draws of those images")
    l2: Positive = setting(0.1, "L2 penalty")
    seed: Seed = setting(0, "random seed")


class SvmTask(TransferTask):
    implementation = "capsight.evaluation.tasks.frozen:Svm"
    metrics = (Metric("map", "higher", "mAP", is_share=True),)

    kind: Literal["svm"] = setting("svm", "the VOC07 protocol")
    resolution: Resolution | None = setting(224, "image size")
    resize_to: Count | None = setting(None, "shorter side before the crop; null: 8/7 of the size")
    costs: tuple[Positive, ...] = setting((0.01, 0.1, 1.0, 10.0), "SVM costs to try", min_length=1)


class TrainingSettings(Section):
    """What a task that trains is trained with."""

    optimizer: Literal["sgd", "adamw"] = setting("sgd", "sgd or adamw")
    lr: Positive
    weight_decay: float = setting(1e-4, "weight decay", ge=0)
    epochs: Positive = setting(100.0, "passes over the data")
    batch_size: int = setting(256, "images per update", ge=2)
    micro_batch_size: int = setting(32, "images per forward pass", ge=2)
    warmup_steps: int = setting(0, "steps of linear warm-up", ge=0)
    drops: tuple[Annotated[float, Field(gt=0, lt=1)], ...] = setting(
        (), "divide the rate by 10 at these shares of the run; none: cosine"
    )
    seed: Seed = setting(0, "random seed")
    precision: Precision = setting("auto", "precision of its training; scoring is in fp32")


class TunedTask(TrainingSettings, TransferTask):
    implementation = "capsight.evaluation.tasks.finetuning:Finetuning"

    train_transforms: tuple[Transform, ...] = setting(
        ("random_resized_crop", "horizontal_flip"), "augmentation, in order"
    )
    min_crop_area: float = setting(0.08, "smallest share of the image in a crop", gt=0, le=1)
    checks: Count = setting(10, "validations during training; the best weights are tested")

    @model_validator(mode="after")
    def _gives_squares(self) -> Self:
        check_transforms("train_transforms", self.train_transforms)
        return self


class AugmentedLinearTask(TunedTask):
    kind: Literal["augmented_linear"] = "augmented_linear"
    lr: Positive = setting(0.3, "learning rate")
    weight_decay: float = setting(0.0, "weight decay", ge=0)


class FinetuneTask(TunedTask):
    kind: Literal["finetune"] = "finetune"
    lr: Positive = setting(0.025, "learning rate")
    drops: tuple[Annotated[float, Field(gt=0, lt=1)], ...] = setting(
        (0.7, 0.9), "divide the rate by 10 at these shares of the run"
    )


class DetectionTask(TrainingSettings, TaskConfig):
    implementation = "capsight.evaluation.tasks.detection:Detecting"
    metrics = (
        Metric("box_ap", "higher", "box AP", is_share=True),
        Metric("mask_ap", "higher", "mask AP", is_share=True),
        Metric("box_ap50", "higher", "box AP50", is_share=True, is_fallback=True),
        Metric("(box|mask)_ap.+", "higher"),
    )
    is_fitted = True

    kind: Literal["detection"] = "detection"
    detector: Literal["auto", "faster_rcnn", "mask_rcnn"] = setting(
        "auto", "auto: mask_rcnn if the data has masks"
    )
    lr: Positive = setting(0.02, "learning rate")
    epochs: Positive = setting(12.0, "passes over the data")
    batch_size: int = setting(16, "images per update", ge=1)
    micro_batch_size: int = setting(2, "images per forward pass", ge=1)
    warmup_steps: int = setting(500, "steps of linear warm-up", ge=0)
    drops: tuple[Annotated[float, Field(gt=0, lt=1)], ...] = setting(
        (0.67, 0.89), "divide the rate by 10 at these shares of the run"
    )
    shorter_side: Resolution = setting(800, "resize images to this shorter side")
    longest_side: Resolution = setting(1333, "but to no longer side than this")
    channels: Annotated[int, Field(ge=8)] = setting(256, "width of the FPN and the heads")
    regions: Annotated[int, Field(ge=4)] = setting(512, "region proposals trained on, per image")
    freeze_norm: bool = setting(True, "freeze batch norm's statistics")


def _as_its_kind(given: Any) -> TaskConfig:
    if not isinstance(given, dict):
        return TaskConfig.model_validate(given)
    if "kind" not in given:
        raise PydanticCustomError("no_kind", f"Choose from: {', '.join(TASKS.names())}.")
    try:
        return TASKS.load(str(given["kind"])).model_validate(given)
    except CapsightError as error:
        raise ValueError(str(error).removesuffix(".")) from error


AnyTask = SerializeAsAny[Annotated[TaskConfig, BeforeValidator(_as_its_kind)]]
Declared = Mapping[str, Sequence[Metric]]
"""Each task's metrics, by the task's name."""


def declared_by(tasks: Mapping[str, TaskConfig]) -> Declared:
    return {name: task.metrics for name, task in tasks.items()}


class KeepBestConfig(Section):
    metric: Text = Field(description="such as val/loss, or check/TASK/top1")
    better: Direction = Field(description="higher or lower")


class ChecksConfig(Section):
    every: Count = setting(2000, "steps between checks")
    every_epochs: Positive | None = setting(None, "the same in epochs")
    patience: Count | None = setting(None, "stop after so many checks without a new best")
    tasks: dict[Name, AnyTask] = setting(
        {}, "tasks as in evaluate, scored on their validation split"
    )
    keep_best: KeepBestConfig | None = setting(
        None, "{metric, better}: keep the best weights; null: the last"
    )

    @model_validator(mode="after")
    def _no_test_split(self) -> Self:
        for name, task in self.tasks.items():
            if task.split == "test":
                raise ValueError(f"{name} would choose weights on a test split. Remove its split")
        if self.patience and not self.keep_best:
            raise ValueError("patience waits for a metric to improve. Name it in keep_best")
        if self.keep_best:
            prefixes = ("val/", *(f"check/{name}/" for name in self.tasks))
            if not self.keep_best.metric.startswith(prefixes):
                raise ValueError(f"keep_best.metric must begin with {' or '.join(prefixes)}")
        return self

    def in_steps(self, steps_per_epoch: float) -> Self:
        every = math.ceil(self.every_epochs * steps_per_epoch) if self.every_epochs else self.every
        return self.model_copy(update={"every": every, "every_epochs": None})
