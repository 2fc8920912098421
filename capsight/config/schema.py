"""Every setting, with the published recipe as its default.

Descriptions become the comments in params.yaml. Each top-level section belongs to the stages
that list it in dvc.yaml; `runtime` belongs to none.

No key may be named `size` or `nfiles`: DVC's run cache ignores those at any depth, and would
answer a changed value with the old outputs.
"""

import re
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from capsight.config.base import Count, Name, Section, Seed, Share, Text
from capsight.config.sources import DataConfig, Place

AccentRule = Literal["latin", "all", "none"]
Precision = Literal["auto", "fp32", "bf16", "fp16"]
Objective = Literal[
    "bicaptioning", "captioning", "masked_lm", "token_classification", "multilabel_classification"
]
EvalTransform = Literal["smallest_resize", "center_crop", "global_resize", "normalize"]
Transform = Literal["random_resized_crop", "horizontal_flip", "color_jitter", EvalTransform]


class Pinned(Section):
    """Something from outside the pipeline. DVC sees it change through its digest."""

    path: Text
    sha256: str = ""


class StartConfig(Pinned):
    backbone_only: bool = Field(default=False, description="else its head and tokenizer too")


class ScenesConfig(Section):
    train_images: Count = 4000
    val_images: Count = 300
    probe_images: int = Field(default=600, ge=30, description="in each of the probe's two splits")
    resolution: int = Field(default=48, ge=24, description="pixels")
    seed: Seed = 0


class VocabularyConfig(Section):
    pieces: int = Field(default=10000, ge=5, description="its size, four special pieces included")
    pad: bool = Field(
        default=False, description="fill up with unused pieces if the corpus is too small"
    )
    strip_accents: AccentRule = Field(default="latin", description="latin, all or none")
    reuse: Pinned | None = Field(default=None, description="{path, sha256} of a ready tokenizer")


class TokenizeConfig(Section):
    max_length: int = Field(default=30, ge=3, description="tokens, start and end included")


class ImagesConfig(Section):
    resolution: int = Field(
        default=224, ge=16, description="side of the square that the backbone sees"
    )
    train_transforms: tuple[Transform, ...] = (
        "random_resized_crop",
        "horizontal_flip",
        "color_jitter",
        "normalize",
    )
    eval_transforms: tuple[EvalTransform, ...] = ("smallest_resize", "center_crop", "normalize")
    min_crop_area: float = Field(default=0.2, gt=0, le=1, description="of random_resized_crop")

    @model_validator(mode="after")
    def _lists_give_equal_squares(self) -> Self:
        for key in ("train_transforms", "eval_transforms"):
            names = getattr(self, key)
            if not {"random_resized_crop", "center_crop", "global_resize"} & set(names):
                raise ValueError(f"{key} must make images square. Add center_crop or global_resize")
            if "normalize" in names[:-1]:
                raise ValueError(f"normalize must come last in {key}")
        if ("normalize" in self.train_transforms) != ("normalize" in self.eval_transforms):
            raise ValueError("put normalize in both lists of transforms, or in neither")
        return self


class BackboneConfig(Section):
    name: str = Field(
        default="resnet50", description="a torchvision CNN, timm/NAME, narrow_resnet8 or blind"
    )
    pretrained: bool = Field(default=False, description="start from the publisher's weights")
    frozen: bool = Field(default=False, description="batch norm too")


class HeadConfig(Section):
    layers: Count = 1
    width: Count = 2048
    heads: Count = Field(default=32, description="must divide the width")
    feedforward: Count = 8192
    norm: Literal["post", "pre"] = Field(default="post", description="post or pre")
    dropout: float = Field(default=0.1, ge=0, lt=1)
    init_std: float = Field(
        default=0.02, gt=0, description="a narrow head needs about 1 / sqrt(width)"
    )

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"heads ({self.heads}) must divide width ({self.width})")
        return self


class MaskingConfig(Section):
    proportion: float = Field(default=0.15, gt=0, le=1, description="of tokens, for masked_lm")
    mask_probability: Share = 0.85
    replace_probability: Share = 0.1

    @model_validator(mode="after")
    def _probabilities_fit(self) -> Self:
        if self.mask_probability + self.replace_probability > 1 + 1e-9:
            raise ValueError("mask_probability and replace_probability must add up to 1 or less")
        return self


class ModelConfig(Section):
    objective: Objective = Field(
        default="bicaptioning",
        description="or captioning, masked_lm, token_classification, multilabel_classification",
    )
    label_smoothing: float = Field(default=0.0, ge=0, lt=1, description="in training only")
    backbone: BackboneConfig = BackboneConfig()
    head: HeadConfig = HeadConfig()
    masking: MaskingConfig = MaskingConfig()

    @property
    def writes_captions(self) -> bool:
        return self.objective in ("bicaptioning", "captioning")

    @property
    def classifies(self) -> bool:
        return self.objective in ("token_classification", "multilabel_classification")

    @property
    def uses_labels(self) -> bool:
        return self.objective == "multilabel_classification"


class LookaheadConfig(Section):
    enabled: bool = True
    alpha: float = Field(default=0.5, gt=0, le=1)
    steps: Count = 5


class ScheduleConfig(Section):
    name: Literal["cosine", "linear", "multistep", "none"] = Field(
        default="cosine", description="cosine, linear, multistep or none"
    )
    warmup_steps: int = Field(default=10000, ge=0)
    milestones: tuple[Count, ...] = Field(default=(), description="steps at which multistep drops")
    gamma: float = Field(default=0.1, gt=0, description="multistep's factor")


class OptimizerConfig(Section):
    name: Literal["sgd", "adamw"] = Field(default="sgd", description="sgd or adamw")
    backbone_lr: float = Field(default=0.2, ge=0)
    lr: float = Field(default=0.001, ge=0, description="for all but the backbone")
    momentum: float = Field(default=0.9, ge=0, lt=1, description="and AdamW's first beta")
    beta2: float = Field(default=0.999, ge=0, lt=1, description="AdamW only")
    weight_decay: float = Field(default=1e-4, ge=0)
    no_decay: str = Field(
        default=r".*textual.(embedding|transformer).*(norm.*|bias)", description="parameter names"
    )
    clip_norm: float | None = Field(default=10.0, gt=0, description="null turns clipping off")
    lookahead: LookaheadConfig = LookaheadConfig()
    schedule: ScheduleConfig = ScheduleConfig()

    @field_validator("no_decay")
    @classmethod
    def _is_a_pattern(cls, pattern: str) -> str:
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(f"this is not a regular expression ({error})") from error
        return pattern


class PoolingConfig(Section):
    enabled: bool = Field(default=False, description="batch captions of like length together")
    batches: Count = Field(default=1000, description="sorted at a time")


class TrainConfig(Section):
    steps: Count = Field(default=500000, description="optimiser updates")
    batch_size: int = Field(default=256, ge=2, description="images per update")
    micro_batch_size: int = Field(
        default=32, ge=2, description="most images per pass, and per batch norm"
    )
    seed: Seed = 0
    precision: Precision = Field(default="auto", description="auto, fp32, bf16 or fp16")
    cudnn_deterministic: bool = False
    cudnn_benchmark: bool = True
    single_caption: bool = Field(default=False, description="one fixed caption per image")
    percentage: float = Field(default=100.0, gt=0, le=100, description="of the training images")
    pooling: PoolingConfig = PoolingConfig()


class DecodingConfig(Section):
    name: Literal["beam_search", "nucleus_sampling"] = Field(
        default="beam_search", description="or nucleus_sampling"
    )
    beam_size: Count = 5
    nucleus_size: float = Field(default=0.9, gt=0, le=1)
    seed: Seed = Field(default=0, description="of the sampling")
    max_steps: Count | None = Field(default=None, description="null: the caption limit")
    prompt: str = Field(default="", description="words that every caption begins with")


class CaptionsTask(Section):
    kind: Literal["captions"] = Field(default="captions", description="validation loss and CIDEr-D")
    data: Place = "artifacts/prepared"
    decoding: DecodingConfig = DecodingConfig()


class ProbeTask(Section):
    kind: Literal["linear_probe"] = "linear_probe"
    data: Place = Field(description="train/CLASS/ and test/CLASS/, in a folder or a tar file")
    l2_grid: tuple[Annotated[float, Field(gt=0)], ...] = Field(
        default=(0.1, 0.01, 1e-3, 1e-4, 1e-5, 1e-6),
        min_length=1,
        description="chosen on a fifth of train",
    )


Task = Annotated[CaptionsTask | ProbeTask, Field(discriminator="kind")]


class RegisterConfig(Section):
    name: Name = Field(default="capsight", description="the registered model")


class RuntimeConfig(Section):
    device: Literal["auto", "cpu", "cuda"] = Field(default="auto", description="auto, cpu or cuda")
    workers: Annotated[int, Field(ge=0)] | None = Field(
        default=None, description="null: from the cores"
    )
    log_every: Count = Field(default=50, description="steps")
    validate_every: Count = Field(default=2000, description="steps")
    eval_batch_size: Count = 64
    test_batch_size: Count | None = Field(default=None, description="null: eval_batch_size")
    cache: Literal["mapped", "ram"] = Field(
        default="mapped", description="the shards: mapped or ram"
    )
    experiment: Name = Field(default="capsight", description="in MLflow")


class Config(Section):
    generate: dict[Literal["scenes"], ScenesConfig] = Field(
        default={},
        description="Synthetic data, written to data/scenes. With your own data, leave it {}.",
    )
    data: DataConfig = DataConfig()
    start_from: StartConfig | None = Field(
        default=None, description="A model to fine-tune: see `capsight init --start-from`."
    )
    vocabulary: VocabularyConfig = VocabularyConfig()
    tokenize: TokenizeConfig = TokenizeConfig()
    images: ImagesConfig = ImagesConfig()
    model: ModelConfig = ModelConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    train: TrainConfig = TrainConfig()
    evaluate: dict[Name, Task] = Field(
        default={"captions": CaptionsTask()},
        min_length=1,
        description="Each task is a stage of its own.",
    )
    registry: RegisterConfig = RegisterConfig()
    runtime: RuntimeConfig = Field(
        default=RuntimeConfig(), description="Changing these reruns nothing."
    )

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if self.model.uses_labels and not self.data.labels:
            raise ValueError("multilabel_classification needs labels. Set data.labels to true")
        if self.start_from and self.model.backbone.pretrained:
            raise ValueError("start_from and model.backbone.pretrained both give weights. Drop one")
        return self
