"""Checkpoints of a task that trains, so that it goes on as pretraining does."""

import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor, nn

from capsight.config.fingerprint import fingerprint
from capsight.config.sections.tasks import TaskConfig
from capsight.config.sections.towers import backbone_family
from capsight.evaluation.context import EvalContext, TaskData
from capsight.evaluation.signature import signature
from capsight.inference.bundle import Bundle
from capsight.models.weights import (
    changing_weights,
    copy_strictly,
    read_safetensors,
    weights_digest,
    write_safetensors,
)
from capsight.plugins import BACKBONES
from capsight.utils.files import facts_digest, read_json, write_json
from capsight.utils.locks import waiting_for

_WEIGHTS, _OPTIMIZER, _HISTORY = "weights.safetensors", "optimizer.safetensors", "history.json"


@contextmanager
def task_folder(task: TaskConfig, bundle: Bundle, context: EvalContext) -> Iterator[Path]:
    """Yields a folder for this task on these weights. It is kept unless the block ends well."""
    cache = context.shared or context.cache
    if cache is None or context.world.world_size > 1:
        # Each rank trains a copy of its own.
        with tempfile.TemporaryDirectory() as scratch:
            yield Path(scratch)
        return
    backbone, shape = bundle.network.backbone, bundle.network.architecture
    facts = (
        signature(task, context),
        TaskData(task, context).fitted(limited=False).shards.content_digest(),
        weights_digest(backbone),
        fingerprint(shape),
        fingerprint(bundle.preprocessing),
        BACKBONES.code_of(backbone_family(shape.model.backbone.name)),
    )
    folder = cache / "tasks" / facts_digest(facts, 20)
    with waiting_for(folder.with_suffix(".lock"), context.report, "another run of this very task"):
        yield folder
        shutil.rmtree(folder, ignore_errors=True)


@dataclass(frozen=True)
class TaskProgress:
    network: nn.Module
    history: list[dict[str, float]]
    optimizer_state: dict[str, Tensor] | None = None

    def progress(self) -> dict[str, Tensor]:
        return changing_weights(self.network)

    def with_optimizer(self, state: dict[str, Tensor]) -> "TaskProgress":
        """This progress with a copy of the history, since it is written while training goes on."""
        return replace(self, history=list(map(dict, self.history)), optimizer_state=state)

    def save_progress(self, folder: Path, weights: Mapping[str, Tensor]) -> None:
        folder.mkdir(parents=True)
        write_safetensors(weights, folder / _WEIGHTS)
        write_safetensors(self.optimizer_state or {}, folder / _OPTIMIZER)
        write_json(folder / _HISTORY, self.history)

    def restore(self, checkpoint: Path) -> dict[str, Tensor]:
        """Restores the weights and history in place, and returns the optimiser's state."""
        copy_strictly(self.progress(), read_safetensors(checkpoint / _WEIGHTS), checkpoint)
        self.history[:] = read_json(checkpoint / _HISTORY)
        return read_safetensors(checkpoint / _OPTIMIZER)
