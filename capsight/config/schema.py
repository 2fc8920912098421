"""Every setting, with the published recipe as its default.

Descriptions become the comments in params.yaml. Each top-level section belongs to the stages
that list it in dvc.yaml; `runtime` belongs to none.
"""

import re
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

Share = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
# Such names become file names, stage names and parts of shell commands.
Name = Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9_-]*$")]
Location = Annotated[str, Field(min_length=1)]
AccentRule = Literal["latin", "all", "none"]
Precision = Literal["auto", "fp32", "bf16", "fp16"]
EvalTransform = Literal["smallest_resize", "center_crop", "global_resize", "normalize"]
Transform = Literal["random_resized_crop", "horizontal_flip", "color_jitter", EvalTransform]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)


class ScenesConfig(Section):
    train_images: Count = 4000
    val_images: Count = 300
    probe_images: int = Field(default=600, ge=30, description="in each of the probe's two splits")
    size: int = Field(default=48, ge=24, description="pixels")
    seed: Seed = 0


class DataConfig(Section):
    path: Location = Field(default="data/coco", description="folder that holds images and captions")
    format: Literal["auto", "coco", "flickr"] = Field(
        default="auto", description="auto, coco or flickr"
    )
    validation_share: float = Field(
        default=0.1, gt=0, lt=1, description="if the data gives no split"
    )
    max_skipped_share: Share = Field(default=0.05, description="fail if more images are unusable")


class VocabularyConfig(Section):
    size: int = Field(default=10000, ge=5, description="BPE pieces, four special ones included")
    pad: bool = Field(
        default=False, description="fill up with unused pieces if the corpus is too small"
    )
    strip_accents: AccentRule = Field(default="latin", description="latin, all or none")


class TokenizeConfig(Section):
    max_length: int = Field(default=30, ge=3, description="tokens, start and end included")


class ImagesConfig(Section):
    size: int = Field(default=224, ge=16, description="side of the square that the backbone sees")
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
    name: str = Field(default="resnet50", description="a torchvision CNN, or narrow_resnet8")


class HeadConfig(Section):
    layers: Count = 1
    width: Count = 2048
    heads: Count = Field(default=32, description="must divide the width")
    feedforward: Count = 8192
    dropout: float = Field(default=0.1, ge=0, lt=1)
    init_std: float = Field(
        default=0.02, gt=0, description="a narrow head needs about 1 / sqrt(width)"
    )

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"heads ({self.heads}) must divide width ({self.width})")
        return self


class ModelConfig(Section):
    objective: Literal["bicaptioning"] = "bicaptioning"
    backbone: BackboneConfig = BackboneConfig()
    head: HeadConfig = HeadConfig()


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


class TrainConfig(Section):
    steps: Count = Field(default=500000, description="optimiser updates")
    batch_size: int = Field(default=256, ge=2, description="images per update")
    micro_batch_size: int = Field(
        default=32, ge=2, description="most images per pass, and per batch norm"
    )
    seed: Seed = 0
    precision: Precision = Field(default="auto", description="auto, fp32, bf16 or fp16")


class DecodingConfig(Section):
    beam_size: Count = 5


class CaptionsTask(Section):
    kind: Literal["captions"] = Field(default="captions", description="validation loss and CIDEr-D")
    data: Location = "artifacts/prepared"
    decoding: DecodingConfig = DecodingConfig()


class ProbeTask(Section):
    kind: Literal["linear_probe"] = "linear_probe"
    data: Location = Field(description="train/CLASS/ and test/CLASS/, in a folder or a tar file")
    l2_grid: tuple[Annotated[float, Field(gt=0)], ...] = Field(
        default=(0.1, 0.01, 0.001, 0.0001), min_length=1, description="chosen on a fifth of train"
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
    experiment: Name = Field(default="capsight", description="in MLflow")


class Config(Section):
    generate: dict[Literal["scenes"], ScenesConfig] = Field(
        default={},
        description="Synthetic data, written to data/scenes. With your own data, leave it {}.",
    )
    data: DataConfig = DataConfig()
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
