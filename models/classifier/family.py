"""A classifier's head and its methods."""

from torch import Tensor, nn

from capsight.config.sections.model import ClassifierConfig
from capsight.models.family import Family


class LinearHead(nn.Module):
    def __init__(self, config: ClassifierConfig, feature_size: int, outputs: int) -> None:
        super().__init__()
        self.dropout = nn.Dropout(config.dropout)
        self.dense = nn.Linear(feature_size, config.hidden) if config.hidden else None
        self.norm = nn.BatchNorm1d(config.hidden) if config.hidden else nn.Identity()
        self.output = nn.Linear(config.hidden or feature_size, outputs)

    def forward(self, pooled: Tensor) -> Tensor:
        if self.dense:
            pooled = self.norm(self.dense(self.dropout(pooled))).relu()
        return self.output(self.dropout(pooled))


class Classifier(Family):
    def classify(self, pooled: Tensor) -> Tensor:
        return self.network.textual(pooled)
