"""Where and how a run is carried out. No stage depends on these settings."""

from typing import Annotated, Literal

from pydantic import Field

from capsight.config.base import Count, Name, Section, Text, setting
from capsight.config.sections.data import Place
from capsight.config.sections.optimizer import Positive


class ResumeConfig(Section):
    every_seconds: Positive | Literal["auto"] | None = setting(
        "auto", "seconds between checkpoints; auto: so that they cost 1%"
    )
    every_steps: Count | None = setting(None, "also write one every so many steps")
    keep: int = setting(3, "how many to keep", ge=2)
    in_background: bool = setting(True, "write from a copy in memory while training goes on")
    url: Place | None = setting(None, "also upload them to this URL, or to `dvc` (its remote)")


class StreamingConfig(Section):
    url: Place | None = setting(
        None, "fetch shards from `dvc` (its remote), or a copy of artifacts/"
    )
    cache_folder: Text | None = setting(None, "where each host keeps them; null: .capsight/cache")
    cache_gb: Positive = setting(50.0, "size of that cache")
    stall_seconds: Positive = setting(60.0, "retry a fetch that is silent for this long")


class RayConfig(Section):
    enabled: bool = setting(False, "prepare and train on Ray")
    address: Text | None = setting(None, "the cluster; null: RAY_ADDRESS, or this machine")
    restarts: int = setting(3, "restarts after a worker is lost", ge=0)


class RuntimeConfig(Section):
    device: Literal["auto", "cpu", "cuda"] = setting("auto", "auto, cpu or cuda")
    devices: Count | Literal["all"] = setting(
        1, "GPUs or CPU processes that share each batch, or all"
    )
    shard_optimizer: bool = setting(False, "split the optimiser state across devices (ZeRO-1)")
    rank_timeout_minutes: Positive = setting(30.0, "how long to wait for a rank that hangs")
    ray: RayConfig = setting(RayConfig(), "running on a Ray cluster")
    workers: Annotated[int, Field(ge=0)] | None = setting(
        None, "data loader processes; null: by the number of cores"
    )
    resume: ResumeConfig = setting(ResumeConfig(), "checkpoints for resuming")
    streaming: StreamingConfig = setting(StreamingConfig(), "fetching shards from a URL")
    time_limit_minutes: Positive | None = setting(None, "checkpoint and stop after this long")
    log_every: Count = setting(50, "steps between log entries")
    peak_tflops: Positive | None = setting(
        None, "one device's peak, for MFU; null: known for common GPUs"
    )
    validate_every: Count = setting(2000, "steps between validations")
    eval_batch_size: Count = setting(64, "images per batch in evaluation")
    test_batch_size: Count | None = setting(None, "the same for test splits; null: eval_batch_size")
    cache: Literal["mapped", "ram"] = setting(
        "mapped", "read shards from disk (mapped), or load them all (ram)"
    )
    feature_cache_gb: float = setting(20.0, "disk for frozen towers' features; 0: no cache", ge=0)
    experiment: Name = setting("capsight", "name of the MLflow experiment")
