"""An evaluation task: how far down an image's neighbours is the first of its own class?"""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from capsight.extend import Bundle, EvalContext, Metric, Step, Task, TaskConfig, TaskData


class NeighbourRank(Task[Tensor]):
    def __init__(self, config: "NeighbourRankTask", context: EvalContext) -> None:
        self._config, self._context = config, context
        self._part = TaskData(config, context).require("classes").scored

    def steps(self, model: Bundle) -> Iterator[Step[Tensor]]:
        backbone = model.network.place(self._context.hardware.device).backbone
        for _, images in self._context.batches(self._part, model.preprocessing):
            yield Step(backbone.extract_features(images).pooled.cpu())

    def reduce(self, model: Bundle, outputs: list[Tensor], folder: Path | None) -> dict[str, float]:
        features, labels = torch.cat(outputs), torch.tensor(self._part.labels())[:, 0]
        distances = torch.cdist(features, features, self._config.norm).fill_diagonal_(torch.inf)
        is_alike = labels[distances.argsort(dim=1)] == labels[:, None]
        ranks = 1 + is_alike.int().argmax(dim=1)
        return {"median_rank": float(ranks.median())}


class NeighbourRankTask(TaskConfig):
    implementation = NeighbourRank
    metrics = (Metric("median_rank", better="lower", headline="median rank"),)

    kind: Literal["neighbour_rank"] = "neighbour_rank"
    norm: float = Field(default=2.0, ge=1, description="of the distance")
