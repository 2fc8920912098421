"""Runs a stage in a fork of this process, so that torch and MLflow are imported once for a run."""

import multiprocessing
import os
import pkgutil
import sys
from collections.abc import Mapping, Sequence

from setproctitle import getproctitle, setproctitle

from capsight.config.schema import Config
from capsight.config.sections.towers import backbone_family
from capsight.config.stage_names import Stage
from capsight.pipeline.stages import STAGES
from capsight.utils.parallel import end_stray_workers
from capsight.utils.process import import_quickly

ASKS_NVML = "PYTORCH_NVML_BASED_CUDA_CHECK"
"""The variable that keeps CUDA fit for a fork when a plug-in asks for a GPU on import."""
# Imported while the first of them runs.
_USED_LATER = (
    *(f"capsight.steps.{stage}" for stage, spec in STAGES.items() if spec.is_forked),
    "capsight.evaluation.tasks.frozen",
    "mlflow.store.tracking.sqlalchemy_store",
    "mlflow.store.model_registry.sqlalchemy_store",
)


getproctitle()  # It finds the title's place only while the environment is as it was.


def can_fork(stage: Stage) -> bool:
    """Other systems' libraries are not safe across a fork, and nor is CUDA."""
    torch = sys.modules.get("torch")
    return (
        STAGES[stage].is_forked
        and sys.platform == "linux"
        and not (torch and torch.cuda.is_initialized())
    )


def import_stages(config: Config) -> None:
    """Imports training early. It must start no CUDA or OpenMP threads, which a fork loses."""
    if can_fork(Stage.PRETRAIN):
        import_quickly(f"capsight.steps.{Stage.PRETRAIN}")
        import_quickly("torchvision")  # Or each stage would, as it builds the backbone.
        if backbone_family(config.model.backbone.name) == "hf":
            import_quickly("transformers.modeling_utils")


def run_forked(stage: Stage, task: str, environment: Mapping[str, str]) -> int:
    """Runs `capsight stage` as a shell would, and returns its exit status."""
    import_quickly(f"capsight.steps.{stage}")
    command = ["capsight", "stage", str(stage), *filter(None, [task])]
    child = multiprocessing.get_context("fork").Process(
        target=_run_command, args=(command, environment)
    )
    child.start()
    try:
        for name in _USED_LATER:
            import_quickly(name)
        child.join()
    except KeyboardInterrupt:
        child.terminate()  # It saves a checkpoint first.
        child.join()
        raise
    return child.exitcode or 0


def _run_command(command: Sequence[str], environment: Mapping[str, str]) -> None:
    os.environ.update(environment)
    os.environ.pop(ASKS_NVML, None)
    setproctitle(" ".join(command))
    sys.argv[:] = command
    try:
        sys.exit(pkgutil.resolve_name("capsight.cli.main:main")())
    finally:
        # A fork runs no exit handlers, and would wait for ever for a failed run's loader.
        end_stray_workers()
