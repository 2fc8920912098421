"""Judges a model's metrics against floors, the champion's, and its starting model's."""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from capsight.config.metrics import (
    START_SUFFIX,
    Metric,
    declared,
    headline_metrics,
    starting_metrics,
)
from capsight.config.sections.promotion import Gate, PromotionConfig
from capsight.config.sections.tasks import Declared, TaskConfig
from capsight.errors import suggestion
from capsight.evaluation.evaluator import Baseline
from capsight.evaluation.verdict import Verdict
from capsight.reporting.verdicts import described_slices, headline, in_units

Scores = Mapping[str, Mapping[str, float]]
"""Scores by task, then by metric."""


class GateResult(NamedTuple):
    gate: str
    passed: bool
    finding: str


def judge(
    config: PromotionConfig,
    tasks: Declared,
    scores: Scores,
    champion: Scores | None,
    same_vocabulary: bool,
    paired: Collection[str] = (),
) -> list[GateResult]:
    """Applies the gates on scores. Whatever cannot be shown to hold, fails.

    The `paired` tasks get no default gate here, since `no_worse` judges them.
    """
    gates = dict(config.gates)
    for task, metrics in scores.items() if config.regression is not None else ():
        # The champion's main metric, so that a model cannot pass by lacking it.
        theirs = (champion or {}).get(task, {})
        headlines = headline_metrics(tasks[task], theirs or metrics)
        main = [*headlines, *(m.pattern for m in tasks[task] if m.headline), "headline"][0]
        guarded = [key for key, known in headlines.items() if known.is_guarded]
        for metric in [main] * (task not in paired) + guarded:
            if has_tolerance(config, task, metric):
                continue
            gate = gates.get(f"eval/{task}/{metric}")
            allowed = (config.regression or 0) * abs(theirs.get(metric, 0))
            allowed = allowed if math.isfinite(allowed) else 0.0
            bounds = gate.model_dump() if gate else {}
            gates[f"eval/{task}/{metric}"] = Gate.model_validate(bounds | {"tolerance": allowed})
    return [
        v
        for name, gate in gates.items()
        for v in _judge(name, gate, tasks, scores, champion, same_vocabulary)
    ]


def has_tolerance(config: PromotionConfig, task: str, metric: str) -> bool:
    """Whether the user's gate takes the place of the default ones."""
    gate = config.gates.get(f"eval/{task}/{metric}")
    return gate is not None and gate.tolerance is not None


def no_worse(
    verdict: Verdict, metric: Metric, share: float, suffix: str = ""
) -> Iterator[GateResult]:
    """The whole interval must be within a share of the other's score, and no slice be worse."""
    gate, finding = f"eval/{verdict['task']}/{verdict['metric']}{suffix}", headline(verdict, metric)
    worst = verdict["low" if metric.better == "higher" else "high"]
    margin = share * abs(verdict.get("other_score", 0))
    passed = worst is not None and round(metric.behind(0, worst) - margin, 9) <= 0
    yield GateResult(
        gate,
        passed,
        f"{finding} It must be shown to trail by at most {in_units(margin, metric, False)}.",
    )
    slices = (part for part in verdict.get("worst_slices", ()) if part["outcome"] == "worse")
    if worse := [part for part in slices if metric.behind(0, part["difference"]) > margin]:
        yield GateResult(f"{gate}_slices", False, f"worse on {described_slices(worse, metric)}")


def against_start(
    config: PromotionConfig, name: str, task: TaskConfig, metrics: Mapping[str, float]
) -> Iterator[GateResult]:
    """Compares with the start on the task's main and guarded metrics, if it has those."""
    start = starting_metrics(metrics)
    for place, (key, main) in enumerate(headline_metrics(task.metrics, start).items()):
        if place and not main.is_guarded:
            continue
        gate, value = f"eval/{name}/{key}", metrics.get(key, math.nan)
        usual = (config.regression or 0) * abs(start[key]) * main.is_guarded
        tolerance = (config.gates[gate].tolerance or 0) if gate in config.gates else usual
        if task.general_knowledge:
            tolerance = task.max_forgetting
        finding = (
            f"{value:.6g} against the starting model's {start[key]:.6g}; tolerance {tolerance:.3g}"
        )
        yield GateResult(
            gate + START_SUFFIX, round(main.behind(start[key], value) - tolerance, 9) <= 0, finding
        )


def against_baseline(
    task: str, key: str, metric: Metric, scores: Mapping[str, float], baseline: Baseline
) -> GateResult:
    """The gate against a blind guess. It judges the interval's worse end, to rule out luck."""
    end = f"{key}_low" if metric.better == "higher" else f"{key}_high"
    value, bound = scores[key], scores.get(end, scores[key])
    interval = f" ({bound:.3g} at worst)" if end in scores else ""
    finding = f"{value:.6g}{interval} against {baseline.score:.6g} for {baseline.name}"
    passed = round(metric.behind(baseline.score, bound), 6) < 0
    if not passed and metric.behind(baseline.score, value) < 0:
        finding += ". That may be luck; more held-out images would tell"
    return GateResult(f"eval/{task}/{key}_baseline", passed, finding)


def _judge(
    name: str,
    gate: Gate,
    tasks: Declared,
    scores: Scores,
    champion: Scores | None,
    same_vocabulary: bool,
) -> Iterator[GateResult]:
    _, task, metric = name.split("/")
    value = scores.get(task, {}).get(metric)
    if value is None or not math.isfinite(value):
        names = [f"eval/{t}/{m}" for t, metrics in scores.items() for m in metrics]
        hint = f" {suggestion(name, names)}" if value is None and scores.get(task) else ""
        yield GateResult(name, False, f"it is {'missing' if value is None else value}.{hint}")
        return
    if gate.at_least is not None:
        yield GateResult(
            name, value >= gate.at_least, f"{value:.6g}, and needs at least {gate.at_least:g}"
        )
    if gate.at_most is not None:
        yield GateResult(
            name, value <= gate.at_most, f"{value:.6g}, and may be at most {gate.at_most:g}"
        )
    if gate.tolerance is None:
        return
    known = declared(tasks[task], metric)
    if not (better := gate.better or (known and known.better)):
        unsaid = "its task does not say whether higher or lower is better. Give the gate `better`."
        yield GateResult(name, False, unsaid)
    elif champion is None:
        yield GateResult(name, True, f"{value:.6g}, and there is no champion yet")
    elif not math.isfinite(theirs := champion.get(task, {}).get(metric, math.nan)):
        yield GateResult(name, False, "the champion has no such score to compare with")
    elif known and known.is_loss and not same_vocabulary:
        yield GateResult(
            name, False, "losses under different vocabularies or objectives do not compare"
        )
    else:
        behind = Metric(metric, better).behind(theirs, value)
        finding = f"{value:.6g} against the champion's {theirs:.6g}; tolerance {gate.tolerance:.3g}"
        yield GateResult(name, round(behind - gate.tolerance, 9) <= 0, finding)
