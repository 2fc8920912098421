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
        default="beam_search", description="or nucleus_sampling"
    )
    beam_size: Count = 5
    nucleus_size: float = Field(default=0.9, gt=0, le=1)
    seed: Seed = Field(default=0, description="of the sampling")
    max_steps: Count | None = Field(default=None, description="null: the caption limit")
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
    """Its score depends on the training split too."""

    kind: str
    data: Place
    reading: SourceConfig | None = Field(default=None, description="keys as in the section data")
    split: Literal["val", "test"] | None = Field(
        default=None, description="null: val for captions, test for labels"
    )
    step_limit: Count | None = Field(
        default=None, description=f"steps of {IMAGES_PER_STEP} images from each split"
    )
    general_knowledge: bool = Field(
        default=False, description="adapting must not make the model forget it"
    )
    max_forgetting: float = Field(
        default=0.02, ge=0, description="of such a task's main metric, in its own units"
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

    kind: Literal["captions"] = Field(
        default="captions", description="loss, CIDEr-D, BLEU, ROUGE-L"
    )
    data: Place = "artifacts/prepared"
    decoding: DecodingConfig = DecodingConfig()


class RetrievalTask(TaskConfig):
    implementation = "capsight.evaluation.tasks.retrieval:Retrieval"
    metrics = (
        Metric("mean_recall", "higher", "mean recall", is_share=True),
        Metric("image_to_text_r5", "higher", "image to text R@5", is_share=True),
        Metric("text_to_image_r5", "higher", "text to image R@5", is_share=True),
        Metric("(image_to_text|text_to_image)_r(1|10)", "higher"),
    )
    needs_captions = True

    kind: Literal["retrieval"] = "retrieval"
    data: Place = "artifacts/prepared"
    step_limit: Count | None = Field(
        default=2, description="null: all; a captioner's cost grows with its square"
    )


class ZeroShotTask(TaskConfig):
    implementation = "capsight.evaluation.tasks.zero_shot:ZeroShot"
    metrics = ACCURACIES

    kind: Literal["zero_shot"] = "zero_shot"
    templates: tuple[Text, ...] = Field(
        default=(DEFAULT_TEMPLATE,), min_length=1, description="{} stands for the class"
    )
    class_names: dict[str, Text] = Field(default={}, description="in words, by their own names")

    @field_validator("templates")
    @classmethod
    def _have_a_place(cls, templates: tuple[str, ...]) -> tuple[str, ...]:
        for template in templates:
            if "{}" not in template:
                raise ValueError(f"{template!r} has no place for the class. Put {{}} in it")
        return templates


class ClassificationTask(TaskConfig):
    implementation = "capsight.evaluation.tasks.classification:Classification"
    metrics = (*ACCURACIES, *LOSSES)

    kind: Literal["classification"] = Field(default="classification", description="by its own head")
    data: Place = "artifacts/prepared"


class TransferTask(TaskConfig):
    metrics: ClassVar[tuple[Metric, ...]] = (*ACCURACIES, *LOSSES)
    is_fitted = True

    resolution: Resolution | None = Field(default=None, description="null: the model's own")
    resize_to: Count | None = Field(default=None, description="the shorter side, before the crop")


class ProbeTask(TransferTask):
    implementation = "capsight.evaluation.tasks.frozen:LinearProbe"

    kind: Literal["linear_probe"] = "linear_probe"
    l2_grid: tuple[Positive, ...] = Field(
        default=(0.1, 0.01, 1e-3, 1e-4, 1e-5, 1e-6),
        min_length=1,
        description="chosen on a fifth of train",
    )
    rates: tuple[Positive, ...] = Field(default=(), description="if any: SGD, on this grid instead")
    epochs: Count = Field(default=30, description="of SGD")
    untrained: bool = Field(default=True, description="also probe the backbone untrained")


class KnnTask(TransferTask):
    implementation = "capsight.evaluation.tasks.frozen:NearestNeighbours"

    kind: Literal["knn"] = "knn"
    neighbours: tuple[Count, ...] = Field(default=(1, 5, 10, 20, 100), min_length=1)
    temperature: Positive = 0.07


class LowShotTask(TransferTask):
    implementation = "capsight.evaluation.tasks.frozen:LowShot"
    metrics = (
        Metric(r"top1_at_(\d+)", "higher", r"\1-shot", is_share=True),
        Metric(r"top1_at_\d+_std", "lower"),
    )

    kind: Literal["low_shot"] = "low_shot"
    shots: tuple[Count, ...] = Field(default=(1, 2, 4, 8, 16), min_length=1)
    draws: Count = 5
    l2: Positive = 0.1
    seed: Seed = 0


class SvmTask(TransferTask):
    implementation = "capsight.evaluation.tasks.frozen:Svm"
    metrics = (Metric("map", "higher", "mAP", is_share=True),)

    kind: Literal["svm"] = Field(default="svm", description="the VOC07 protocol")
    resolution: Resolution | None = 224
    resize_to: Count | None = Field(default=None, description="null: 8/7 of the resolution")
    costs: tuple[Positive, ...] = Field(default=(0.01, 0.1, 1.0, 10.0), min_length=1)


class Trained(Section):
    """What a task that trains is trained with."""

    optimizer: Literal["sgd", "adamw"] = "sgd"
    lr: Positive
    weight_decay: float = Field(default=1e-4, ge=0)
    epochs: Positive = 100.0
    batch_size: int = Field(default=256, ge=2)
    micro_batch_size: int = Field(default=32, ge=2)
    warmup_steps: int = Field(default=0, ge=0)
    drops: tuple[Annotated[float, Field(gt=0, lt=1)], ...] = Field(
        default=(), description="shares of the run at which the rate is divided by 10; none: cosine"
    )
    seed: Seed = 0
    precision: Precision = Field(default="auto", description="of its training; scoring is in fp32")


class TunedTask(Trained, TransferTask):
    implementation = "capsight.evaluation.tasks.finetuning:Finetuning"

    train_transforms: tuple[Transform, ...] = ("random_resized_crop", "horizontal_flip")
    min_crop_area: float = Field(default=0.08, gt=0, le=1)
    checks: Count = Field(default=10, description="on the validation split; the best is tested")

    @model_validator(mode="after")
    def _gives_squares(self) -> Self:
        check_transforms("train_transforms", self.train_transforms)
        return self


class AugmentedLinearTask(TunedTask):
    kind: Literal["augmented_linear"] = "augmented_linear"
    lr: Positive = 0.3
    weight_decay: float = Field(default=0.0, ge=0)


class FinetuneTask(TunedTask):
    kind: Literal["finetune"] = "finetune"
    lr: Positive = 0.025
    drops: tuple[Annotated[float, Field(gt=0, lt=1)], ...] = (0.7, 0.9)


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
    lr: Positive = 0.02
    epochs: Positive = 12.0
    batch_size: int = Field(default=16, ge=1)
    micro_batch_size: int = Field(default=2, ge=1)
    warmup_steps: int = Field(default=500, ge=0)
    drops: tuple[Annotated[float, Field(gt=0, lt=1)], ...] = (0.67, 0.89)
    shorter_side: Resolution = 800
    longest_side: Resolution = 1333
    channels: Annotated[int, Field(ge=8)] = Field(default=256, description="of the FPN and heads")
    regions: Annotated[int, Field(ge=4)] = Field(default=512, description="trained on, per image")
    freeze_norm: bool = Field(default=True, description="keep batch norm's statistics")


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
    better: Direction


class ChecksConfig(Section):
    every: Count = Field(default=2000, description="steps")
    every_epochs: Positive | None = Field(default=None, description="in place of every")
    patience: Count | None = Field(
        default=None, description="stop after so many checks with no new best"
    )
    tasks: dict[Name, AnyTask] = Field(default={}, description="as in evaluate; scored on val")
    keep_best: KeepBestConfig | None = Field(
        default=None, description="{metric, better}; null keeps the last weights"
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
