"""The one evaluator: for the stage, the command, and checks during training."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from capsight.evaluation.best_checkpoint import BestCheckpoint
from capsight.inference.bundle import Bundle
from capsight.models.cuda_settings import cuda_kernels
from capsight.training.distributed.world import World, all_gather, current_world
from capsight.training.faults import explained_faults

Metrics = dict[str, float]
Output = TypeVar("Output")


class Step(NamedTuple, Generic[Output]):
    output: Output
    loss_sums: Mapping[str, float] = {}
    loss_terms: int = 0


class Baseline(NamedTuple):
    """A task's main metric for an answer that ignores the image."""

    name: str
    score: float


class Task(ABC, Generic[Output]):
    """Steps run on each rank's share of the data. A task keeps no state between evaluations."""

    def unsuited(self, bundle: Bundle) -> str:
        """Why this model cannot take the task, if it cannot."""
        return ""

    def baseline(self, bundle: Bundle) -> Baseline | None:
        """What a first champion must beat, if the task has a trivial answer."""
        return None

    def sub_model(self, bundle: Bundle) -> Any:
        """What is scored: the shared model, or one that the task makes of it."""
        return bundle

    @abstractmethod
    def steps(self, model: Any) -> Iterator[Step[Output]]: ...

    def aggregate(self, state: list[Output], output: Output) -> list[Output]:
        """Fold a step's output into this rank's state, which starts empty."""
        state.append(output)
        return state

    def reduce(self, model: Any, outputs: list[Output], folder: Path | None) -> Metrics:
        """Finish all ranks' states, given end to end. Details are written if there is a folder."""
        return {}


class Evaluator:
    def __init__(
        self,
        tasks: Mapping[str, Task[Any]],
        world: World | None = None,
        best_checkpoint: BestCheckpoint | None = None,
    ) -> None:
        self._tasks = tasks
        self._world = world or current_world()
        self._best_checkpoint = best_checkpoint

    def evaluate(
        self, models: Bundle | Mapping[str, Bundle], folder: Path | None = None, step: int = 0
    ) -> dict[str, Metrics]:
        """Metrics and mean loss by task name, alike on every rank. Only the first rank writes."""
        is_first, results = self._world.rank == 0, {}
        bundles = models if isinstance(models, Mapping) else dict.fromkeys(self._tasks, models)
        for name, task in self._tasks.items():
            details = folder / name if folder and is_first else None
            if details:
                details.mkdir(parents=True, exist_ok=True)
            with explained_faults("Lower runtime.eval_batch_size and runtime.test_batch_size."):
                results[name] = self._run(task, bundles[name], details)
        if self._best_checkpoint and is_first:
            scored = bundles[self._best_checkpoint.metric.rpartition("/")[0]]
            self._best_checkpoint.offer(step, by_full_name(results), scored)
        return results

    def _run(self, task: Task[Any], bundle: Bundle, folder: Path | None) -> Metrics:
        bundle.network.eval()
        model, state, sums, terms = task.sub_model(bundle), list[Any](), Counter[str](), 0
        with torch.no_grad(), cuda_kernels():
            for step in task.steps(model):
                state = task.aggregate(state, step.output)
                sums.update(step.loss_sums)
                terms += step.loss_terms
            ranks = all_gather((state, sums, terms), self._world)
            metrics = task.reduce(
                model, [output for rank_outputs, _, _ in ranks for output in rank_outputs], folder
            )
        # Sums and counts, divided once, so that no split into batches or ranks matters.
        terms = max(1, sum(count for _, _, count in ranks))
        names = dict.fromkeys(name for _, rank_sums, _ in ranks for name in rank_sums)
        parts = {
            f"loss_{name}": sum(rank_sums[name] for _, rank_sums, _ in ranks) / terms
            for name in names
        }
        parts |= {name: value for name, value in metrics.items() if name.startswith("loss_")}
        return ({"loss": sum(parts.values()), **parts} if parts else {}) | metrics


def by_full_name(results: Mapping[str, Metrics]) -> Metrics:
    return {
        f"{task}/{name}": value
        for task, metrics in results.items()
        for name, value in metrics.items()
    }
