"""Where and how a run is carried out. No stage depends on these settings."""

from typing import Annotated, Literal

from pydantic import Field

from capsight.config.base import Count, Name, Section, Text
from capsight.config.sections.data import Place
from capsight.config.sections.optimizer import Positive


class ResumeConfig(Section):
    every_seconds: Positive | Literal["auto"] | None = Field(
        default="auto", description="between checkpoints; auto: so that they cost 1% of the time"
    )
    every_steps: Count | None = None
    keep: int = Field(default=3, ge=2, description="the newest so many")
    in_background: bool = Field(default=True, description="false: slower, with no copy in memory")
    url: Place | None = Field(
        default=None,
        description="also upload them here, or to `dvc`, for hosts that share no folder",
    )


class StreamingConfig(Section):
    url: Place | None = Field(
        default=None, description="`dvc` for its remote, or the URL of a copy of artifacts/"
    )
    cache_folder: Text | None = Field(
        default=None, description="on each host; null: in .capsight/cache"
    )
    cache_gb: Positive = Field(default=50.0, description="disk for fetched shards, on each host")
    stall_seconds: Positive = Field(
        default=60.0, description="a fetch that is silent this long is retried"
    )


class RayConfig(Section):
    enabled: bool = Field(default=False, description="prepare and train on Ray")
    address: Text | None = Field(default=None, description="null: RAY_ADDRESS, or this machine")
    restarts: int = Field(default=3, ge=0, description="after a worker is lost")


class RuntimeConfig(Section):
    device: Literal["auto", "cpu", "cuda"] = Field(default="auto", description="auto, cpu or cuda")
    devices: Count | Literal["all"] = Field(
        default=1, description="ranks that share each batch, or all"
    )
    shard_optimizer: bool = Field(default=False, description="each rank holds a part of its state")
    rank_timeout_minutes: Positive = Field(default=30.0, description="for a rank that hangs")
    ray: RayConfig = RayConfig()
    workers: Annotated[int, Field(ge=0)] | None = Field(
        default=None, description="null: from the cores"
    )
    resume: ResumeConfig = ResumeConfig()
    streaming: StreamingConfig = StreamingConfig()
    time_limit_minutes: Positive | None = Field(
        default=None, description="then training checkpoints and stops"
    )
    log_every: Count = Field(default=50, description="steps")
    peak_tflops: Positive | None = Field(
        default=None, description="of one device, for MFU; null: known for common GPUs"
    )
    validate_every: Count = Field(default=2000, description="steps")
    eval_batch_size: Count = 64
    test_batch_size: Count | None = Field(default=None, description="null: eval_batch_size")
    cache: Literal["mapped", "ram"] = Field(
        default="mapped", description="the shards: mapped or ram"
    )
    feature_cache_gb: float = Field(
        default=20.0, ge=0, description="disk for the features of frozen towers; 0: no cache"
    )
    experiment: Name = Field(default="capsight", description="in MLflow")
