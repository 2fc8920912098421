"""A linear probe on frozen features, beside the same backbone untrained."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, linear

from capsight.bundle import Bundle
from capsight.data.shards import Shards
from capsight.models.backbones import pool
from capsight.models.network import build_network
from capsight.training.image_pass import ImagePass

_HELD_OUT_ONE_IN = 5
_MAX_ITERATIONS = 200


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

        solver.step(objective)
        self._weight = scaled.detach() * scale
        return self

    @torch.no_grad()
    def accuracy(self, data: Labelled) -> float:
        standard = (data.features - self._mean) / self._std
        logits = linear(standard, self._weight @ self._axes.T, self._bias)
        return (logits.argmax(dim=1) == data.labels).sum().item() / len(data.labels)


def choose_l2(train: Labelled, classes: int, grid: Sequence[float]) -> float:
    """On a held-out fifth of the training split; a tie goes to the stronger penalty."""
    rows = torch.arange(len(train.labels), device=train.labels.device)
    held_out = rows % _HELD_OUT_ONE_IN == 0
    classifier, check = LinearClassifier(train.rows(~held_out), classes), train.rows(held_out)
    return max(sorted(grid, reverse=True), key=lambda l2: classifier.fit(l2).accuracy(check))


def evaluate_probe(
    bundle: Bundle,
    prepared: Path,
    l2_grid: Sequence[float],
    image_pass: ImagePass,
    report: Callable[[str], None],
) -> dict[str, float]:
    networks = {
        "": bundle.network,
        "_untrained": build_network(bundle.network.architecture, bundle.seed),
    }
    backbones = [network.place(image_pass.device).eval().backbone for network in networks.values()]
    trains = _features(
        backbones, [Shards(prepared, "train"), Shards(prepared, "val")], image_pass, report
    )
    tests = _features(backbones, [Shards(prepared, "test")], image_pass, report)
    metrics, classes = {}, len(Shards(prepared, "test").classes)
    for suffix, train, test in zip(networks, trains, tests, strict=True):
        l2 = choose_l2(train, classes, l2_grid)
        metrics[f"top1{suffix}"] = LinearClassifier(train, classes).fit(l2).accuracy(test)
        metrics[f"l2{suffix}"] = l2
    return metrics


@torch.no_grad()
def _features(
    backbones: Sequence[nn.Module],
    splits: Sequence[Shards],
    image_pass: ImagePass,
    report: Callable[[str], None],
) -> list[Labelled]:
    """Each image is decoded once, for all the backbones."""
    pooled, labels = [], []
    for shards in splits:
        for rows, images in image_pass.batches(shards.image, range(len(shards))):
            pooled.append([pool(backbone(images)) for backbone in backbones])
            labels += [shards.value(row, "labels")[0] for row in rows]
            if len(pooled) % 100 == 0:
                report(f"features of {len(labels)} images")
    classes = torch.tensor(labels, device=image_pass.device)
    return [Labelled(torch.cat(batches), classes) for batches in zip(*pooled, strict=True)]
