"""Evaluation tasks. Each default is the published protocol's, where there is one."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, SerializeAsAny, field_validator, model_validator
from pydantic_core import PydanticCustomError

from capsight.config.base import Count, Name, Precision, Section, Seed, Text
from capsight.config.metrics import ACCURACIES, LOSSES, Direction, Metric
from capsight.config.sections.data import Place, SourceConfig
from capsight.config.sections.images import Transform, check_transforms
from capsight.config.sections.optimizer import Positive
from capsight.errors import CapsightError
from capsight.plugins import TASKS

IMAGES_PER_STEP = 64
"""In `step_limit`, whatever the batch size, so that the batch size cannot change a result."""
DEFAULT_TEMPLATE = "a photo of a {}."
Resolution = Annotated[int, Field(ge=16)]


class DecodingConfig(Section):
    name: Literal["beam_search", "nucleus_sampling"] = Field(
        default="beam_search", description="beam_search or nucleus_sampling"
    )
    beam_size: Count = Field(default=5, description="beams")
    nucleus_size: float = Field(default=0.9, gt=0, le=1, description="top-p of the sampling")
    seed: Seed = Field(default=0, description="random seed of the sampling")
    max_steps: Count | None = Field(
        default=None, description="most tokens to write; null: tokenize.max_length"
    )
    prompt: str = Field(default="", description="words that every caption begins with")


class TaskConfig(Section):
    """A task's settings, and what it declares. The registry holds these classes."""

    implementation: ClassVar[Any]
    """The `Task` that is made of them and an `EvalContext`; or `module:Name`, to import it late."""
    metrics: ClassVar[tuple[Metric, ...]] = ()
    """The first headline among them is the one that promotion gates on."""
    needs_captions: ClassVar[bool] = False
    """Else labels."""
    is_fitted: ClassVar[bool] = False
    """Whether its score depends on the training split too."""
    picture: ClassVar[str] = ""
    """A file among its details for `dvc plots` to show."""

    kind: str
    data: Place = Field(description="the dataset; artifacts/prepared is the training data")
    reading: SourceConfig | None = Field(
        default=None, description="how to read it, with the keys of the section data"
    )
    split: Literal["val", "test"] | None = Field(
        default=None, description="val or test; null: val for captions, test for labels"
    )
    step_limit: Count | None = Field(
        default=None, description="use at most this many times 64 images of each split"
    )
    general_knowledge: bool = Field(
        default=False, description="promotion checks that adapting did not forget this task"
    )
    max_forgetting: float = Field(
        default=0.02, ge=0, description="how far its main metric may then fall"
    )

    @property
    def scored_split(self) -> str:
        return self.split or ("val" if self.needs_captions else "test")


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

    kind: Literal["captions"] = Field(
        default="captions", description="loss, CIDEr-D, BLEU, ROUGE-L"
    )
    data: Place = Field(
        default="artifacts/prepared",
        description="the dataset; artifacts/prepared is the training data",
    )
    decoding: DecodingConfig = Field(
        default=DecodingConfig(), description="how captions are written"
    )


class RetrievalTask(TaskConfig):
    implementation = "capsight.evaluation.tasks.retrieval:Retrieval"
    metrics = (
        Metric("mean_recall", "higher", "mean recall", is_share=True),
        Metric("image_to_text_r5", "higher", "image to text R@5", is_share=True),
        Metric("text_to_image_r5", "higher", "text to image R@5", is_share=True),
        Metric("(image_to_text|text_to_image)_r(1|10)", "higher"),
    )
    needs_captions = True
    picture = "samples.png"

    kind: Literal["retrieval"] = "retrieval"
    data: Place = Field(
        default="artifacts/prepared",
        description="the dataset; artifacts/prepared is the training data",
    )


class ZeroShotTask(TaskConfig):
    implementation = "capsight.evaluation.tasks.zero_shot:ZeroShot"
    metrics = ACCURACIES

    kind: Literal["zero_shot"] = "zero_shot"
    templates: tuple[Text, ...] = Field(
        default=(DEFAULT_TEMPLATE,), min_length=1, description="prompts, with {} for the class name"
    )
    class_names: dict[str, Text] = Field(
        default={}, description="words for a class, as in {gt: golden retriever}"
    )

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

    kind: Literal["classification"] = Field(
        default="classification", description="accuracy of the model's own classifier"
    )
    data: Place = Field(
        default="artifacts/prepared",
        description="the dataset; artifacts/prepared is the training data",
    )


class TransferTask(TaskConfig):
    metrics: ClassVar[tuple[Metric, ...]] = (*ACCURACIES, *LOSSES)
    is_fitted = True

    resolution: Resolution | None = Field(
        default=None, description="image size; null: the model's own"
    )
    resize_to: Count | None = Field(default=None, description="shorter side before the centre crop")


class ProbeTask(TransferTask):
    implementation = "capsight.evaluation.tasks.frozen:LinearProbe"

    kind: Literal["linear_probe"] = "linear_probe"
    l2_grid: tuple[Positive, ...] = Field(
        default=(0.1, 0.01, 1e-3, 1e-4, 1e-5, 1e-6),
        min_length=1,
        description="L2 penalties to try, on a fifth of train",
    )
    rates: tuple[Positive, ...] = Field(
        default=(), description="if any: use SGD, and try these learning rates"
    )
    epochs: Count = Field(default=30, description="epochs of SGD")
    untrained: bool = Field(default=True, description="also score the untrained backbone")


class KnnTask(TransferTask):
    implementation = "capsight.evaluation.tasks.frozen:NearestNeighbours"

    kind: Literal["knn"] = "knn"
    neighbours: tuple[Count, ...] = Field(
        default=(1, 5, 10, 20, 100), min_length=1, description="values of k to try"
    )
    temperature: Positive = Field(default=0.07, description="of the neighbours' vote weights")


class LowShotTask(TransferTask):
    implementation = "capsight.evaluation.tasks.frozen:LowShot"
    metrics = (
        Metric(r"top1_at_(\d+)", "higher", r"\1-shot", is_share=True),
        Metric(r"top1_at_\d+_std", "lower"),
    )

    kind: Literal["low_shot"] = "low_shot"
    shots: tuple[Count, ...] = Field(
        default=(1, 2, 4, 8, 16), min_length=1, description="labelled images per class"
    )
    draws: Count = Field(default=5, description="random draws of those images")
    l2: Positive = Field(default=0.1, description="L2 penalty")
    seed: Seed = Field(default=0, description="random seed")


class SvmTask(TransferTask):
    implementation = "capsight.evaluation.tasks.frozen:Svm"
    metrics = (Metric("map", "higher", "mAP", is_share=True),)

    kind: Literal["svm"] = Field(default="svm", description="the VOC07 protocol")
    resolution: Resolution | None = Field(default=224, description="image size")
    resize_to: Count | None = Field(
        default=None, description="shorter side before the crop; null: 8/7 of the size"
    )
    costs: tuple[Positive, ...] = Field(
        default=(0.01, 0.1, 1.0, 10.0), min_length=1, description="SVM costs to try"
    )


class Trained(Section):
    """What a task that trains is trained with."""

    optimizer: Literal["sgd", "adamw"] = Field(default="sgd", description="sgd or adamw")
    lr: Positive
    weight_decay: float = Field(default=1e-4, ge=0, description="weight decay")
    epochs: Positive = Field(default=100.0, description="passes over the data")
    batch_size: int = Field(default=256, ge=2, description="images per update")
    micro_batch_size: int = Field(default=32, ge=2, description="images per forward pass")
    warmup_steps: int = Field(default=0, ge=0, description="steps of linear warm-up")
    drops: tuple[Annotated[float, Field(gt=0, lt=1)], ...] = Field(
        default=(), description="divide the rate by 10 at these shares of the run; none: cosine"
    )
    seed: Seed = Field(default=0, description="random seed")
    precision: Precision = Field(
        default="auto", description="precision of its training; scoring is in fp32"
    )


class TunedTask(Trained, TransferTask):
    implementation = "capsight.evaluation.tasks.finetuning:Finetuning"

    train_transforms: tuple[Transform, ...] = Field(
        default=("random_resized_crop", "horizontal_flip"), description="augmentation, in order"
    )
    min_crop_area: float = Field(
        default=0.08, gt=0, le=1, description="smallest share of the image in a crop"
    )
    checks: Count = Field(
        default=10, description="validations during training; the best weights are tested"
    )

    @model_validator(mode="after")
    def _gives_squares(self) -> Self:
        check_transforms("train_transforms", self.train_transforms)
        return self


class AugmentedLinearTask(TunedTask):
    kind: Literal["augmented_linear"] = "augmented_linear"
    lr: Positive = Field(default=0.3, description="learning rate")
    weight_decay: float = Field(default=0.0, ge=0, description="weight decay")


class FinetuneTask(TunedTask):
    kind: Literal["finetune"] = "finetune"
    lr: Positive = Field(default=0.025, description="learning rate")
    drops: tuple[Annotated[float, Field(gt=0, lt=1)], ...] = Field(
        default=(0.7, 0.9), description="divide the rate by 10 at these shares of the run"
    )


class DetectionTask(Trained, TaskConfig):
    implementation = "capsight.evaluation.tasks.detection:Detecting"
    metrics = (
        Metric("box_ap", "higher", "box AP", is_share=True),
        Metric("mask_ap", "higher", "mask AP", is_share=True),
        Metric("box_ap50", "higher", "box AP50", is_share=True, is_fallback=True),
        Metric("(box|mask)_ap.+", "higher"),
    )
    is_fitted = True

    kind: Literal["detection"] = "detection"
    detector: Literal["auto", "faster_rcnn", "mask_rcnn"] = Field(
        default="auto", description="auto: mask_rcnn if the data has masks"
    )
    lr: Positive = Field(default=0.02, description="learning rate")
    epochs: Positive = Field(default=12.0, description="passes over the data")
    batch_size: int = Field(default=16, ge=1, description="images per update")
    micro_batch_size: int = Field(default=2, ge=1, description="images per forward pass")
    warmup_steps: int = Field(default=500, ge=0, description="steps of linear warm-up")
    drops: tuple[Annotated[float, Field(gt=0, lt=1)], ...] = Field(
        default=(0.67, 0.89), description="divide the rate by 10 at these shares of the run"
    )
    shorter_side: Resolution = Field(default=800, description="resize images to this shorter side")
    longest_side: Resolution = Field(default=1333, description="but to no longer side than this")
    channels: Annotated[int, Field(ge=8)] = Field(
        default=256, description="width of the FPN and the heads"
    )
    regions: Annotated[int, Field(ge=4)] = Field(
        default=512, description="region proposals trained on, per image"
    )
    freeze_norm: bool = Field(default=True, description="freeze batch norm's statistics")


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
    every: Count = Field(default=2000, description="steps between checks")
    every_epochs: Positive | None = Field(default=None, description="the same in epochs")
    patience: Count | None = Field(
        default=None, description="stop after so many checks without a new best"
    )
    tasks: dict[Name, AnyTask] = Field(
        default={}, description="tasks as in evaluate, scored on their validation split"
    )
    keep_best: KeepBestConfig | None = Field(
        default=None, description="{metric, better}: keep the best weights; null: the last"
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
