"""Every setting. The defaults train a small captioner from scratch.

Descriptions become the comments in params.yaml. Each top-level section belongs to the stages
that list it in `pipeline/stages.py`; `runtime` belongs to none.

No key may be named `size` or `nfiles`: DVC's run cache ignores those at any depth, and would
answer a changed value with the old outputs.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from capsight.config.base import (
    Count,
    Name,
    Precision,
    Section,
    Seed,
    Share,
    Text,
    optional_setting,
    setting,
)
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
OBJECTIVE_OPTIONS = ("captions_per_image", "short_queries", "token_term", "parallel_share")
"""Keys of `train` that only some objectives understand."""


class Pinned(Section):
    """Something from outside the pipeline. DVC sees it change through its digest."""

    path: Text = Field(description="its path")
    sha256: str = setting("", "its digest; the run refuses anything else")


class StartConfig(Pinned):
    backbone_only: bool = setting(False, "take only its backbone, not its head and tokenizer")
    optimizer: bool = setting(False, "continue from its step and optimiser state")

    @model_validator(mode="after")
    def _has_all_the_weights(self) -> Self:
        if self.optimizer and self.backbone_only:
            raise ValueError("the optimiser state includes the head. Unset backbone_only")
        return self


class ScenesConfig(Section):
    train_images: Count = setting(4000, "captioned training images")
    val_images: Count = setting(300, "captioned validation images")
    probe_images: int = setting(600, "labelled images in each split of the probe", ge=30)
    resolution: int = setting(48, "image size in pixels", ge=24)
    seed: Seed = setting(0, "random seed")


class VocabularyConfig(Section):
    pieces: int = setting(2000, "vocabulary size, including four special tokens", ge=5)
    pad: bool = setting(False, "add unused tokens if the captions cannot fill it")
    strip_accents: AccentRule = setting("latin", "remove accents from: latin letters, all or none")
    reuse: Pinned | None = setting(None, "{path, sha256} of an existing SentencePiece model")


class TokenizeConfig(Section):
    max_length: int = setting(30, "tokens per caption, including start and end", ge=3)


class LengthBucketingConfig(Section):
    enabled: bool = setting(False, "batch captions of similar length together")
    batches: Count = setting(1000, "batches that are sorted at a time")


class StreamingOrderConfig(Section):
    enabled: bool = setting(False, "shuffle shards, then samples within a window")
    lanes: Count = setting(1, "parts of a batch with their own shards; one per host")
    window: Count = setting(32, "shards that each lane shuffles together")


class TrainConfig(Section):
    steps: Count | None = setting(2000, "optimiser updates; null to count in epochs")
    epochs: Positive | None = setting(None, "passes over the data, instead of steps")
    batch_size: int = setting(32, "images per update, over all devices", ge=2)
    micro_batch_size: Annotated[int, Field(ge=2)] | Literal["auto"] = setting(
        _USUAL_MICRO_BATCH,
        "images per forward pass, or auto; a larger batch uses gradient accumulation",
    )
    seed: Seed = setting(0, "random seed")
    precision: Precision = setting("auto", "auto, fp32, tf32, bf16 or fp16")
    deterministic: bool = setting(False, "deterministic GPU kernels, to resume bit for bit")
    cudnn_benchmark: bool = setting(True, "let cuDNN time its kernels and pick the fastest")
    sync_batch_norm: bool = setting(False, "synchronise batch norm across devices")
    single_caption: bool = setting(False, "always use the same caption for an image")
    captions_per_image: Count | Literal["all"] = setting(
        1, "captions per image in each step, or all"
    )
    short_queries: bool = optional_setting(
        False, "with a published text tower: also learn captions' words and data.query_columns"
    )
    token_term: float = setting(0.0, "weight of an extra bag-of-tokens loss (SuperClass)", ge=0)
    parallel_share: Share = setting(0.0, "share of captions predicted from masks alone (CapPa)")
    percentage: float = setting(100.0, "train on this percentage of the images", gt=0, le=100)
    length_bucketing: LengthBucketingConfig = setting(
        LengthBucketingConfig(), "batching by caption length"
    )
    streaming: StreamingOrderConfig = setting(
        StreamingOrderConfig(), "the order for data that is larger than one host"
    )
    recompute: bool = setting(False, "activation checkpointing: less memory, slower")
    loss_chunk_size: Count | None = setting(
        None, "compute the loss this many tokens at a time; less memory"
    )
    compile: bool | Literal["all"] = setting(
        False, "torch.compile: true for the backbone, all to add the head"
    )
    cuda_graphs: bool = setting(False, "replay the compiled model as CUDA graphs")
    keep_optimizer: bool = setting(False, "store the optimiser state in the bundle")
    checkpoint_every: Count | None = setting(
        None, "also register a model version every so many steps"
    )
    checks: ChecksConfig = setting(ChecksConfig(), "evaluation during training, and early stopping")
    interpolation: tuple[Annotated[float, Field(gt=0, lt=1)], ...] = setting(
        (), "WiSE-FT: mixes of starting and trained weights to try"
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
        if self.streaming.enabled and self.short_queries:
            raise ValueError("short_queries reads every caption first. Unset it, or streaming")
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
    name: Name = setting("capsight", "name of the registered model in MLflow")
    project: Text | None = setting(
        None, "this project's id; no other project may register under its name"
    )


class Config(Section):
    generate: dict[Literal["scenes"], ScenesConfig] = setting(
        {}, "Synthetic data, written to data/scenes. With your own data, leave it {}."
    )
    data: DataConfig = setting(DataConfig(), "Where your dataset is, and how to read it.")
    start_from: StartConfig | None = setting(
        None, "A model to fine-tune. `capsight init --start-from` fills it in."
    )
    vocabulary: VocabularyConfig = setting(
        VocabularyConfig(), "The tokenizer that is learned from the training captions."
    )
    tokenize: TokenizeConfig = setting(TokenizeConfig(), "How captions become token ids.")
    images: ImagesConfig = setting(ImagesConfig(), "Image size, augmentation and preprocessing.")
    model: ModelConfig = setting(
        ModelConfig(), "What is trained: the objective, the backbone and its head."
    )
    optimizer: OptimizerConfig = setting(
        OptimizerConfig(), "Learning rates, weight decay and the schedule."
    )
    train: TrainConfig = setting(TrainConfig(), "How long to train, and in what batches.")
    evaluate: dict[Name, AnyTask] = setting(
        {"captions": CaptionsTask()},
        "The tasks that score the model. Each is a DVC stage of its own.",
        min_length=1,
    )
    registry: RegisterConfig = setting(RegisterConfig(), "Where the model is registered.")
    promotion: PromotionConfig = setting(
        PromotionConfig(), "What `capsight promote` requires of a new champion."
    )
    runtime: RuntimeConfig = setting(
        RuntimeConfig(), "Where and how a run is carried out. Changing these reruns nothing."
    )

    @property
    def downloads_weights(self) -> bool:
        backbone = self.model.backbone
        is_local = backbone.folder or backbone.name.startswith(("/", ".", "~"))
        return backbone.pretrained and not is_local

    @property
    def finds_similar(self) -> bool:
        wanted = self.data.find_similar
        return self.downloads_weights if wanted == "auto" else wanted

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
