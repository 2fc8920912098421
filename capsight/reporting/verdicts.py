"""A verdict in plain sentences."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from capsight.config.metrics import Metric, headline_metrics
from capsight.errors import printable

ONE_CAPTION = "one training caption for every image"
"""The baseline of a captioner whose starting weights write no captions."""
_Verdict = Mapping[str, Any]
_NAMED = 3
_OPENINGS = {"better": "Better than", "worse": "Worse than", "cannot tell": "Cannot tell it from"}


def in_units(value: float, metric: Metric, is_signed: bool = True) -> str:
    sign = "+" * is_signed
    return f"{100 * value:{sign}.1f} points" if metric.is_share else f"{value:{sign}.3f}"


def _difference(found: _Verdict, metric: Metric) -> str:
    if found["low"] is None:
        return f"{in_units(found['difference'], metric)} (too few groups to tell)"
    low, high = (in_units(found[end], metric).split()[0] for end in ("low", "high"))
    return f"{in_units(found['difference'], metric)} ({low} to {high})"


def headline(verdict: _Verdict, metric: Metric) -> str:
    opening = f"{_OPENINGS[verdict['outcome']]} {verdict['against']}"
    if not verdict["images"]:
        return f"{opening}: every {verdict['split']} image trained one of the two. Add new images."
    text = (
        f"{opening}: {metric.headline or verdict['metric']} {_difference(verdict, metric)}, on "
        f"{verdict['images']:,} {verdict['split']} images."
    )
    if verdict["trained_on"]:
        text += f" {verdict['trained_on']:,} more are left out, since one of the two has seen them."
    if verdict["images_to_settle"] == verdict["images"]:
        text += " These are enough images: any difference is small."
    elif verdict["images_to_settle"]:
        text += f" About {verdict['images_to_settle']:,} would settle it."
    return text


def described_slices(slices: Sequence[_Verdict], metric: Metric) -> str:
    return printable(
        "; ".join(
            f"{part['column'][:30]} = {part['value'][:40]}: {_difference(part, metric)}"
            for part in slices[:_NAMED]
        )
    )


def verdict_lines(verdict: _Verdict, declared: Sequence[Metric]) -> Iterator[str]:
    metric = headline_metrics(declared, [verdict["metric"]])[verdict["metric"]]
    yield f"{verdict['task']}: {headline(verdict, metric)}"
    if verdict["against"] == ONE_CAPTION:
        yield "  No download is scored, since this model did not start from a published captioner."
    slices, sign = verdict.get("worst_slices", ()), 1 if metric.better == "higher" else -1
    if worse := [part for part in slices if part["outcome"] == "worse"]:
        yield f"  Clearly worse on {described_slices(worse, metric)}"
    elif slices:
        lower = [part for part in slices if sign * part["difference"] < 0]
        yield f"  None of {verdict['slices_tested']} slices is clearly worse."
        yield from (f"  Lower on {described_slices([part], metric)}" for part in lower[:_NAMED])
    if examples := verdict.get("got_worse", ())[:_NAMED]:
        losses = (
            f"{row['id']} ({in_units(row['score'] - row['other_score'], metric)})"
            for row in examples
        )
        yield printable(f"  Lost most: {', '.join(losses)}")
