"""WiSE-FT (Wortsman et al., 2022): weights between the starting and the trained ones."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from capsight.config.metrics import headline_metrics, main_metric
from capsight.config.schema import TrainConfig
from capsight.evaluation.evaluator import Evaluator, Metrics, Task, by_full_name
from capsight.inference.bundle import Bundle
from capsight.models.adaptation import LORA
from capsight.models.weights import changing_weights, on_host
from capsight.training.distributed.world import SINGLE_PROCESS
from capsight.utils.terminal import Report

_OF_THE_LIMIT = 0.5
"""The share of `max_forgetting` that is used up here: the test split will differ by chance."""


def inherited_weights(bundle: Bundle) -> dict[str, Tensor]:
    """A copy of those that training will change, without any that are random."""
    parts = [f"{name}." for name in bundle.network.objective.published_modules()]
    if bundle.start_from and not bundle.start_from.backbone_only:
        parts = [""]
    # LoRA adds B @ A, with B zero at first: B alone moves the merged weights in a straight line.
    return on_host(
        {
            name: weight
            for name, weight in changing_weights(bundle.network).items()
            if name.startswith(tuple(parts))
            and weight.is_floating_point()
            and f"{LORA}A" not in name
        },
        copy=True,
    )


def interpolate(
    bundle: Bundle,
    start: Mapping[str, Tensor],
    tasks: Mapping[str, Task[Any]],
    config: TrainConfig,
    report: Report,
) -> float:
    """Leaves the bundle at the best share that keeps its general knowledge. 1 is fully trained."""
    assert config.checks.keep_best
    metric, better = config.checks.keep_best.metric, config.checks.keep_best.better
    live = changing_weights(bundle.network)
    trained = on_host({name: live[name] for name in start}, copy=True)

    def move_to(share: float) -> None:
        # Fetched anew, since a task may have moved the network to its device.
        for name, weight in changing_weights(bundle.network).items():
            if name in start:
                weight.copy_(start[name].lerp(trained[name], share))

    scores, allowed = dict[float, Metrics](), []
    for share in sorted({0.0, *config.interpolation, 1.0}):
        move_to(share)
        scores[share] = by_full_name(Evaluator(tasks, SINGLE_PROCESS).evaluate(bundle))
        forgotten = _forgotten(config, scores[0], scores[share])
        allowed += [] if forgotten else [share]
        note = f", but it loses on {', '.join(forgotten)}" if forgotten else ""
        report(
            f"{share:.0%} of the way from the starting weights: "
            f"{metric} {scores[share][metric]:.4g}{note}"
        )
    move_to(
        best := (max if better == "higher" else min)(
            allowed, key=lambda share: scores[share][metric]
        )
    )
    return best


def _forgotten(config: TrainConfig, start: Metrics, now: Metrics) -> list[str]:
    found = []
    for name, task in config.checks.tasks.items():
        prefix = f"check/{name}/"
        names = [key.removeprefix(prefix) for key in now if key.startswith(prefix)]
        if task.general_knowledge and (judged := main_metric(task.metrics, names)):
            key, main = judged
            if (
                main.behind(start[prefix + key], now[prefix + key])
                > _OF_THE_LIMIT * task.max_forgetting
            ):
                found.append(name)
        guarded = {
            key: m for key, m in headline_metrics(task.metrics, names).items() if m.is_guarded
        }
        # Nor may a gain on those be paid for with the main metric.
        for key, metric in filter(None, [*guarded.items(), main_metric(task.metrics, names)]):
            if guarded and metric.behind(start[prefix + key], now[prefix + key]) > 0:
                found.append(f"{name}/{key}")
    return found
