"""Classifiers on frozen features. Each gives scores, a row per image and a column per class."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, linear, normalize, one_hot

_HELD_OUT_ONE_IN = 5
_MAX_ITERATIONS = 200
_SGD_BATCH_SIZE, _SGD_MOMENTUM, _FEWEST_SGD_STEPS = 256, 0.9, 200
_QUERIES_AT_A_TIME = 256

Choice = TypeVar("Choice")


class Labelled(NamedTuple):
    features: Tensor
    labels: Tensor

    def rows(self, chosen: Tensor) -> "Labelled":
        return Labelled(self.features[chosen], self.labels[chosen])


class LinearClassifier:
    """Multinomial logistic regression on standardised features."""

    def __init__(self, train: Labelled, classes: int) -> None:
        self._mean = train.features.mean(dim=0)
        self._std = train.features.std(dim=0, correction=0).clamp(min=1e-6)
        standard = (train.features - self._mean) / self._std
        variances, axes = torch.linalg.eigh((standard.T @ standard).double() / len(standard))
        self._variances, self._axes = variances.clamp(min=0).float(), axes.float()
        self._train = Labelled(standard @ self._axes, train.labels)
        self._weight = standard.new_zeros(classes, len(self._mean))
        self._bias = standard.new_zeros(classes, requires_grad=True)

    def fit(self, l2: float) -> "LinearClassifier":
        """Minimise mean cross-entropy + l2 / 2 * |weight|^2, starting from the last fit."""
        # Pooled features are so correlated that L-BFGS stalls. Scaling each principal axis by
        # its curvature leaves the optimum where it is, and brings it within reach.
        scale = (self._variances / len(self._bias) + l2).rsqrt()
        scaled = (self._weight / scale).requires_grad_()
        solver = torch.optim.LBFGS(
            [scaled, self._bias],
            max_iter=_MAX_ITERATIONS,
            history_size=20,
            tolerance_change=1e-7,
            line_search_fn="strong_wolfe",
        )

        def objective() -> Tensor:
            solver.zero_grad()
            weight = scaled * scale
            logits = linear(self._train.features, weight, self._bias)
            loss = cross_entropy(logits, self._train.labels) + l2 / 2 * weight.square().sum()
            loss.backward()
            return loss.detach()

        with torch.enable_grad():
            solver.step(objective)
        self._weight = scaled.detach() * scale
        return self

    @torch.no_grad()
    def scores(self, features: Tensor) -> Tensor:
        return linear((features - self._mean) / self._std, self._weight @ self._axes.T, self._bias)


def choose(
    train: Labelled,
    grid: Sequence[Choice],
    score_all: Callable[[Labelled, Tensor, Sequence[Choice]], Sequence[Tensor]],
) -> Choice:
    """Chooses from a grid by accuracy on a held-out fifth. A tie goes to the earlier value."""
    if len(grid) == 1:
        return grid[0]
    # Drawn, not every fifth row, since five classes may well take turns.
    order = torch.randperm(len(train.labels), generator=torch.Generator().manual_seed(0))
    count = math.ceil(len(order) / _HELD_OUT_ONE_IN)
    check = train.rows(order[:count])
    scores = score_all(train.rows(order[count:]), check.features, grid)
    right = [(score.argmax(dim=1) == check.labels).sum().item() for score in scores]
    return grid[right.index(max(right))]


def by_l2(train: Labelled, queries: Tensor, grid: Sequence[float], classes: int) -> list[Tensor]:
    classifier = LinearClassifier(train, classes)
    return [classifier.fit(l2).scores(queries) for l2 in grid]


def by_rate(
    train: Labelled, queries: Tensor, rates: Sequence[float], classes: int, epochs: int
) -> list[Tensor]:
    """A linear head for each rate, all trained at once: SGD, cosine schedule, no decay."""
    mean, std = train.features.mean(dim=0), train.features.std(dim=0, correction=0).clamp(min=1e-6)

    def standard(features: Tensor) -> Tensor:
        return torch.cat([(features - mean) / std, torch.ones_like(features[:, :1])], dim=1)

    features, random = standard(train.features), torch.Generator().manual_seed(0)
    weights = features.new_zeros(len(rates), features.shape[1], classes)
    velocity, rate = torch.zeros_like(weights), features.new_tensor(rates)[:, None, None]
    per_epoch = math.ceil(len(features) / _SGD_BATCH_SIZE)
    epochs = max(epochs, math.ceil(_FEWEST_SGD_STEPS / per_epoch))
    for epoch in range(epochs):
        order = torch.randperm(len(features), generator=random)
        for step, rows in enumerate(order.tensor_split(per_epoch), start=epoch * per_epoch):
            error = (features[rows] @ weights).softmax(dim=2) - one_hot(train.labels[rows], classes)
            velocity.mul_(_SGD_MOMENTUM).add_(features[rows].T @ error / len(rows))
            weights -= rate * (1 + math.cos(math.pi * step / (epochs * per_epoch))) / 2 * velocity
    return list(standard(queries) @ weights)


def by_neighbours(
    train: Labelled, queries: Tensor, counts: Sequence[int], classes: int, temperature: float
) -> list[Tensor]:
    """The nearest by cosine vote, each with the weight exp(similarity / temperature)."""
    known, most = normalize(train.features), min(max(counts), len(train.labels))
    found = [(part @ known.T).topk(most) for part in normalize(queries).split(_QUERIES_AT_A_TIME)]
    similarity = torch.cat([values for values, _ in found])
    labels = train.labels[torch.cat([rows for _, rows in found])]
    votes = ((similarity - similarity[:, :1]) / temperature).exp()
    blank = votes.new_zeros(len(queries), classes)
    return [blank.scatter_add(1, labels[:, :k], votes[:, :k]) for k in counts]


def few_shots(train: Labelled, shots: int, seed: int) -> Labelled:
    """Draws that many images of each class, or all that it has. Fewer shots are among more."""
    order = torch.randperm(len(train.labels), generator=torch.Generator().manual_seed(seed))
    labels = train.labels.cpu()[order]
    return train.rows(torch.cat([order[labels == label][:shots] for label in labels.unique()]))
