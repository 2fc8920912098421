"""Every setting. The defaults train a small captioner from scratch.

Descriptions become the comments in params.yaml. Each top-level section belongs to the stages
that list it in `pipeline/stages.py`; `runtime` belongs to none.

No key may be named `size` or `nfiles`: DVC's run cache ignores those at any depth, and would
answer a changed value with the old outputs.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from capsight.config.base import Count, Name, Precision, Section, Seed, Share, Text
from capsight.config.sections.data import DataConfig
from capsight.config.sections.images import ImagesConfig
from capsight.config.sections.model import ModelConfig
from capsight.config.sections.optimizer import OptimizerConfig, Positive
from capsight.config.sections.promotion import PromotionConfig
from capsight.config.sections.runtime import RuntimeConfig
from capsight.config.sections.tasks import AnyTask, CaptionsTask, ChecksConfig
from capsight.config.sections.towers import backbone_family
from capsight.plugins import OBJECTIVES

AccentRule = Literal["latin", "all", "none"]
_USUAL_MICRO_BATCH = 32
OBJECTIVE_OPTIONS = ("captions_per_image", "token_term", "parallel_share")
"""Keys of `train` that only some objectives understand."""


class Pinned(Section):
    """Something from outside the pipeline. DVC sees it change through its digest."""

    path: Text = Field(description="its path")
    sha256: str = Field(default="", description="its digest; the run refuses anything else")


class StartConfig(Pinned):
    backbone_only: bool = Field(
        default=False, description="take only its backbone, not its head and tokenizer"
    )
    optimizer: bool = Field(default=False, description="continue from its step and optimiser state")

    @model_validator(mode="after")
    def _has_all_the_weights(self) -> Self:
        if self.optimizer and self.backbone_only:
            raise ValueError("the optimiser state includes the head. Unset backbone_only")
        return self


class ScenesConfig(Section):
    train_images: Count = Field(default=4000, description="captioned training images")
    val_images: Count = Field(default=300, description="captioned validation images")
    probe_images: int = Field(
        default=600, ge=30, description="labelled images in each split of the probe"
    )
    resolution: int = Field(default=48, ge=24, description="image size in pixels")
    seed: Seed = Field(default=0, description="random seed")


class VocabularyConfig(Section):
    pieces: int = Field(
        default=2000, ge=5, description="vocabulary size, including four special tokens"
    )
    pad: bool = Field(default=False, description="add unused tokens if the captions cannot fill it")
    strip_accents: AccentRule = Field(
        default="latin", description="remove accents from: latin letters, all or none"
    )
    reuse: Pinned | None = Field(
        default=None, description="{path, sha256} of an existing SentencePiece model"
    )


class TokenizeConfig(Section):
    max_length: int = Field(
        default=30, ge=3, description="tokens per caption, including start and end"
    )


class LengthBucketingConfig(Section):
    enabled: bool = Field(default=False, description="batch captions of similar length together")
    batches: Count = Field(default=1000, description="batches that are sorted at a time")


class StreamingOrderConfig(Section):
    enabled: bool = Field(default=False, description="shuffle shards, then samples within a window")
    lanes: Count = Field(
        default=1, description="parts of a batch with their own shards; one per host"
    )
    window: Count = Field(default=32, description="shards that each lane shuffles together")


class TrainConfig(Section):
    steps: Count | None = Field(
        default=2000, description="optimiser updates; null to count in epochs"
    )
    epochs: Positive | None = Field(
        default=None, description="passes over the data, instead of steps"
    )
    batch_size: int = Field(default=32, ge=2, description="images per update, over all devices")
    micro_batch_size: Annotated[int, Field(ge=2)] | Literal["auto"] = Field(
        default=_USUAL_MICRO_BATCH,
        description="images per forward pass, or auto; a larger batch uses gradient accumulation",
    )
    seed: Seed = Field(default=0, description="random seed")
    precision: Precision = Field(default="auto", description="auto, fp32, tf32, bf16 or fp16")
    deterministic: bool = Field(
        default=False, description="deterministic GPU kernels, to resume bit for bit"
    )
    cudnn_benchmark: bool = Field(
        default=True, description="let cuDNN time its kernels and pick the fastest"
    )
    sync_batch_norm: bool = Field(
        default=False, description="synchronise batch norm across devices"
    )
    single_caption: bool = Field(
        default=False, description="always use the same caption for an image"
    )
    captions_per_image: Count | Literal["all"] = Field(
        default=1, description="captions per image in each step, or all"
    )
    token_term: float = Field(
        default=0.0, ge=0, description="weight of an extra bag-of-tokens loss (SuperClass)"
    )
    parallel_share: Share = Field(
        default=0.0, description="share of captions predicted from masks alone (CapPa)"
    )
    percentage: float = Field(
        default=100.0, gt=0, le=100, description="train on this percentage of the images"
    )
    length_bucketing: LengthBucketingConfig = Field(
        default=LengthBucketingConfig(), description="batching by caption length"
    )
    streaming: StreamingOrderConfig = Field(
        default=StreamingOrderConfig(),
        description="the order for data that is larger than one host",
    )
    recompute: bool = Field(
        default=False, description="activation checkpointing: less memory, slower"
    )
    loss_chunk_size: Count | None = Field(
        default=None, description="compute the loss this many tokens at a time; less memory"
    )
    compile: bool | Literal["all"] = Field(
        default=False, description="torch.compile: true for the backbone, all to add the head"
    )
    cuda_graphs: bool = Field(default=False, description="replay the compiled model as CUDA graphs")
    keep_optimizer: bool = Field(
        default=False, description="store the optimiser state in the bundle"
    )
    checkpoint_every: Count | None = Field(
        default=None, description="also register a model version every so many steps"
    )
    checks: ChecksConfig = Field(
        default=ChecksConfig(), description="evaluation during training, and early stopping"
    )
    interpolation: tuple[Annotated[float, Field(gt=0, lt=1)], ...] = Field(
        default=(), description="WiSE-FT: mixes of starting and trained weights to try"
    )

    @model_validator(mode="after")
    def _each_has_an_effect(self) -> Self:
        if (self.steps is None) == (self.epochs is None):
            raise ValueError("give steps or epochs, and set the other to null")
        if self.single_caption and self.captions_per_image != 1:
            raise ValueError("single_caption allows one caption. Set captions_per_image to 1")
        if self.keep_optimizer and self.checks.keep_best:
            raise ValueError("keep_optimizer needs the last weights. Unset checks.keep_best")
        if self.interpolation and not self.checks.keep_best:
            raise ValueError("interpolation is chosen by a metric. Name it in checks.keep_best")
        if self.cuda_graphs and not self.compile:
            raise ValueError("cuda_graphs replays compiled code. Set compile to all")
        if self.streaming.enabled and (self.length_bucketing.enabled or self.percentage < 100):
            raise ValueError(
                "length_bucketing and percentage need a full shuffle. Unset them, or streaming"
            )
        if self.streaming.lanes > self.batch_size:
            raise ValueError("each lane needs a place in the batch. Lower streaming.lanes")
        return self

    @property
    def images_per_pass(self) -> int:
        """`auto` is the default size wherever no trial on a GPU has replaced it."""
        return _USUAL_MICRO_BATCH if self.micro_batch_size == "auto" else self.micro_batch_size


def unused_options(objective: str, train: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults of the `OBJECTIVE_OPTIONS` that are set, but that this objective ignores."""
    defaults = {key: TrainConfig.model_fields[key].default for key in OBJECTIVE_OPTIONS}
    changed = {key: value for key, value in defaults.items() if train.get(key, value) != value}
    # Only if need be is the objective imported, and torch with it.
    if not changed or objective == ModelConfig().objective or objective not in OBJECTIVES:
        return {}
    understood = OBJECTIVES.load(objective).train_options
    return {key: value for key, value in changed.items() if key not in understood}


class RegisterConfig(Section):
    name: Name = Field(default="capsight", description="name of the registered model in MLflow")
    project: Text | None = Field(
        default=None, description="this project's id; no other project may register under its name"
    )


class Config(Section):
    generate: dict[Literal["scenes"], ScenesConfig] = Field(
        default={},
        description="Synthetic data, written to data/scenes. With your own data, leave it {}.",
    )
    data: DataConfig = Field(
        default=DataConfig(), description="Where your dataset is, and how to read it."
    )
    start_from: StartConfig | None = Field(
        default=None,
        description="A model to fine-tune. `capsight init --start-from` fills it in.",
    )
    vocabulary: VocabularyConfig = Field(
        default=VocabularyConfig(),
        description="The tokenizer that is learned from the training captions.",
    )
    tokenize: TokenizeConfig = Field(
        default=TokenizeConfig(), description="How captions become token ids."
    )
    images: ImagesConfig = Field(
        default=ImagesConfig(), description="Image size, augmentation and preprocessing."
    )
    model: ModelConfig = Field(
        default=ModelConfig(),
        description="What is trained: the objective, the backbone and its head.",
    )
    optimizer: OptimizerConfig = Field(
        default=OptimizerConfig(), description="Learning rates, weight decay and the schedule."
    )
    train: TrainConfig = Field(
        default=TrainConfig(), description="How long to train, and in what batches."
    )
    evaluate: dict[Name, AnyTask] = Field(
        default={"captions": CaptionsTask()},
        min_length=1,
        description="The tasks that score the model. Each is a DVC stage of its own.",
    )
    registry: RegisterConfig = Field(
        default=RegisterConfig(), description="Where the model is registered."
    )
    promotion: PromotionConfig = Field(
        default=PromotionConfig(), description="What `capsight promote` requires of a new champion."
    )
    runtime: RuntimeConfig = Field(
        default=RuntimeConfig(),
        description="Where and how a run is carried out. Changing these reruns nothing.",
    )

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        train = self.train
        if unused := unused_options(self.model.objective, train.model_dump()):
            raise ValueError(
                f"model.objective {self.model.objective} does not use train.{next(iter(unused))}. "
                f"Set it to {next(iter(unused.values()))}"
            )
        if self.runtime.streaming.url and not train.streaming.enabled:
            raise ValueError(
                "runtime.streaming.url needs the streaming order. Turn on train.streaming.enabled"
            )
        if self.runtime.streaming.url and self.images.statistics == "per_pixel":
            raise ValueError(
                "per_pixel statistics read every image first. Unset runtime.streaming.url"
            )
        if train.keep_optimizer and self.optimizer.average_decay:
            raise ValueError("keep_optimizer needs the last weights. Unset average_decay")
        if self.start_from and self.model.backbone.pretrained:
            raise ValueError("start_from and model.backbone.pretrained both give weights. Drop one")
        return self

    @model_validator(mode="after")
    def _has_weights_to_adapt(self) -> Self:
        backbone, text_tower = self.model.backbone, self.model.contrastive.text_tower
        if self.train.keep_optimizer and (backbone.lora_rank or text_tower.lora_rank):
            raise ValueError(
                "LoRA is merged in the bundle, so its optimiser's state would not fit. "
                "Unset train.keep_optimizer"
            )
        needs = {
            "model.backbone.trained_blocks": backbone.trained_blocks,
            "model.backbone.lora_rank": backbone.lora_rank,
            "model.backbone.revision": backbone.revision,
            "model.backbone.folder": backbone.folder,
            "train.interpolation": self.train.interpolation,
            f"{backbone.name}, as a Hugging Face model,": backbone_family(backbone.name) == "hf",
        }
        if not (backbone.pretrained or self.start_from) and any(needs.values()):
            raise ValueError(
                f"{next(filter(needs.get, needs))} needs weights to start from. "
                "Set model.backbone.pretrained to true"
            )
        return self
