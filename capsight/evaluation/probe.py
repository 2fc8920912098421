"""A linear probe on frozen features, beside the same backbone untrained."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, linear

from capsight.bundle import Bundle
from capsight.data.images import open_image
from capsight.data.samples import Sample, Source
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
    source: Source,
    l2_grid: Sequence[float],
    image_pass: ImagePass,
    report: Callable[[str], None],
) -> dict[str, float]:
    networks = {
        "": bundle.network,
        "_untrained": build_network(bundle.network.architecture, bundle.seed),
    }
    backbones = [network.place(image_pass.device).eval().backbone for network in networks.values()]
    trains = _features(backbones, source.splits["train"], image_pass, report)
    tests = _features(backbones, source.splits["test"], image_pass, report)
    metrics = {}
    for suffix, train, test in zip(networks, trains, tests, strict=True):
        l2 = choose_l2(train, len(source.classes), l2_grid)
        metrics[f"top1{suffix}"] = (
            LinearClassifier(train, len(source.classes)).fit(l2).accuracy(test)
        )
        metrics[f"l2{suffix}"] = l2
    return metrics


def _image_at(samples: Sequence[Sample], row: int) -> Image.Image:
    return open_image(samples[row].image, samples[row].origin)


@torch.no_grad()
def _features(
    backbones: Sequence[nn.Module],
    samples: Sequence[Sample],
    image_pass: ImagePass,
    report: Callable[[str], None],
) -> list[Labelled]:
    """Each image is decoded once, for all the backbones."""
    pooled = []
    for rows, images in image_pass.batches(partial(_image_at, samples), len(samples)):
        pooled.append([pool(backbone(images)) for backbone in backbones])
        if len(pooled) % 100 == 0 or rows.stop == len(samples):
            report(f"features of {rows.stop} of {len(samples)} images")
    labels = torch.tensor([sample.labels[0] for sample in samples], device=image_pass.device)
    return [Labelled(torch.cat(batches), labels) for batches in zip(*pooled, strict=True)]
