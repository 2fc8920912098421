"""Where and how a run is carried out. No stage depends on these settings."""

from typing import Annotated, Literal

from pydantic import Field

from capsight.config.base import Count, Name, Section, Text
from capsight.config.sections.data import Place
from capsight.config.sections.optimizer import Positive


class ResumeConfig(Section):
    every_seconds: Positive | Literal["auto"] | None = Field(
        default="auto", description="seconds between checkpoints; auto: so that they cost 1%"
    )
    every_steps: Count | None = Field(
        default=None, description="also write one every so many steps"
    )
    keep: int = Field(default=3, ge=2, description="how many to keep")
    in_background: bool = Field(
        default=True, description="write from a copy in memory while training goes on"
    )
    url: Place | None = Field(
        default=None, description="also upload them to this URL, or to `dvc` (its remote)"
    )


class StreamingConfig(Section):
    url: Place | None = Field(
        default=None, description="fetch shards from `dvc` (its remote), or a copy of artifacts/"
    )
    cache_folder: Text | None = Field(
        default=None, description="where each host keeps them; null: .capsight/cache"
    )
    cache_gb: Positive = Field(default=50.0, description="size of that cache")
    stall_seconds: Positive = Field(
        default=60.0, description="retry a fetch that is silent for this long"
    )


class RayConfig(Section):
    enabled: bool = Field(default=False, description="prepare and train on Ray")
    address: Text | None = Field(
        default=None, description="the cluster; null: RAY_ADDRESS, or this machine"
    )
    restarts: int = Field(default=3, ge=0, description="restarts after a worker is lost")


class RuntimeConfig(Section):
    device: Literal["auto", "cpu", "cuda"] = Field(default="auto", description="auto, cpu or cuda")
    devices: Count | Literal["all"] = Field(
        default=1, description="GPUs or CPU processes that share each batch, or all"
    )
    shard_optimizer: bool = Field(
        default=False, description="split the optimiser state across devices (ZeRO-1)"
    )
    rank_timeout_minutes: Positive = Field(
        default=30.0, description="how long to wait for a rank that hangs"
    )
    ray: RayConfig = Field(default=RayConfig(), description="running on a Ray cluster")
    workers: Annotated[int, Field(ge=0)] | None = Field(
        default=None, description="data loader processes; null: by the number of cores"
    )
    resume: ResumeConfig = Field(default=ResumeConfig(), description="checkpoints for resuming")
    streaming: StreamingConfig = Field(
        default=StreamingConfig(), description="fetching shards from a URL"
    )
    time_limit_minutes: Positive | None = Field(
        default=None, description="checkpoint and stop after this long"
    )
    log_every: Count = Field(default=50, description="steps between log entries")
    peak_tflops: Positive | None = Field(
        default=None, description="one device's peak, for MFU; null: known for common GPUs"
    )
    validate_every: Count = Field(default=2000, description="steps between validations")
    eval_batch_size: Count = Field(default=64, description="images per batch in evaluation")
    test_batch_size: Count | None = Field(
        default=None, description="the same for test splits; null: eval_batch_size"
    )
    cache: Literal["mapped", "ram"] = Field(
        default="mapped", description="read shards from disk (mapped), or load them all (ram)"
    )
    feature_cache_gb: float = Field(
        default=20.0, ge=0, description="disk for frozen towers' features; 0: no cache"
    )
    experiment: Name = Field(default="capsight", description="name of the MLflow experiment")
