"""Moves the alias `champion`: forwards through the gates, or back."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

from mlflow import MlflowClient
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException

from capsight.config.metrics import main_metric, starting_metrics
from capsight.config.sections.promotion import PromotionConfig
from capsight.config.sections.tasks import TaskConfig, declared_by
from capsight.errors import CapsightError, printable, suggestion
from capsight.evaluation.context import EvalContext
from capsight.evaluation.evaluator import Evaluator
from capsight.evaluation.factory import build_task
from capsight.evaluation.signature import signature
from capsight.evaluation.starting_scores import OpenStart, starting_scores
from capsight.inference.bundle import Bundle
from capsight.inference.golden_outputs import agrees, golden_outputs
from capsight.release.champions import audit, audit_entry, locked_champions
from capsight.release.gates import Scores, Verdict, against_baseline, against_start, judge
from capsight.tracking.faults import is_outage
from capsight.tracking.registry import (
    CHAMPION,
    GOLDEN_OUTPUTS_TAG,
    SIGNATURE_TAG,
    address_of,
    fetched_bundle,
    find_version,
    note_forced_promotion,
    whole_version,
)


def promote(
    client: MlflowClient,
    address: str,
    config: PromotionConfig,
    evaluate: Mapping[str, TaskConfig],
    context: EvalContext,
    open_start: OpenStart,
    dry_run: bool = False,
    forced_because: str | None = None,
) -> dict[str, Any]:
    """Force overrules the metrics, but never promotes an artifact that does not work."""
    if forced_because is not None and not forced_because.strip():
        raise CapsightError("A forced promotion needs a reason. Say why, for the audit trail.")
    version = whole_version(client, address)
    champion = _champion(client, version.name)
    outcome: dict[str, Any] = {
        "model": address_of(version),
        "previous": champion and address_of(champion),
        "run_id": version.run_id,
        "experiment_id": version.run_id and client.get_run(version.run_id).info.experiment_id,
    }
    if champion and str(champion.version) == str(version.version):
        if not dry_run:
            with locked_champions(client, version.name):
                pass  # A promotion that was killed is recorded by that.
        return outcome | {"decision": "champion already", "gates": []}

    tasks = _gated_tasks(config, evaluate, is_first=champion is None)
    bundle, artifact = _open_checked(client, version)
    verdicts = [artifact]
    if bundle:
        verdicts += _judged(client, version, bundle, champion, tasks, config, context, open_start)
    passed = all(verdict.passed for verdict in verdicts)
    decision = "promoted" if passed else "forced" if forced_because and bundle else "refused"
    outcome |= {"gates": [verdict._asdict() for verdict in verdicts]}
    if dry_run:
        return outcome | {"decision": f"would be {decision}"}

    number = str(version.version)
    details = {"reason": forced_because, "previous": outcome["previous"], "gates": verdicts}
    if decision == "refused":
        audit(client, version.name, number, audit_entry(decision, **details))
        return outcome | {"decision": decision}
    with locked_champions(client, version.name) as champions:
        # Evaluation can take hours, in which somebody else may have promoted.
        if champions.current == number:
            return outcome | {"decision": "champion already"}
        if champions.current != (champion and str(champion.version)):
            audit(client, version.name, number, audit_entry("overtaken", **details))
            raise CapsightError(
                "The champion changed while this model was judged. Promote it again."
            )
        champions.move(
            number,
            audit_entry(decision, **details),
            audit_entry("replaced", by=address_of(version)),
        )
    if forced_because and not passed:
        failed = list(dict.fromkeys(verdict.gate for verdict in verdicts if not verdict.passed))
        note_forced_promotion(client, version, forced_because, failed)
    return outcome | {"decision": decision}


def rollback(client: MlflowClient, name: str, reason: str | None = None) -> dict[str, Any]:
    """Moves the alias to the champion before this one. Called again, it goes further back."""
    if not client.search_registered_models(f"name = {name!r}"):
        raise CapsightError(f"There is no registered model {printable(name)}. Check the name.")
    with locked_champions(client, name) as champions:
        current, number = champions.current, champions.before()
    previous = current and f"models:/{name}/{current}"
    if number is None:
        find_version(client, f"models:/{name}@{CHAMPION}")
        raise CapsightError(f"{previous} has no earlier champion to roll back to.")
    earlier = find_version(client, f"models:/{name}/{number}")
    if not (artifact := _open_checked(client, earlier)[1]).passed:
        raise CapsightError(
            f"{address_of(earlier)} cannot be the champion again: {artifact.finding} "
            "Delete that version to go further back."
        )
    with locked_champions(client, name) as champions:
        if (champions.current, champions.before()) != (current, number):
            raise CapsightError(
                "The champion changed meanwhile. Look at it, and roll back again if need be."
            )
        champions.move(
            number,
            audit_entry("restored", reason=reason, previous=previous),
            audit_entry("rolled back", reason=reason, to=address_of(earlier)),
        )
    return {"model": address_of(earlier), "previous": previous, "decision": "restored"}


def _champion(client: MlflowClient, name: str) -> ModelVersion | None:
    number = client.get_registered_model(name).aliases.get(CHAMPION)
    return client.get_model_version(name, str(number)) if number else None


def _open_checked(client: MlflowClient, version: ModelVersion) -> tuple[Bundle | None, Verdict]:
    try:
        with fetched_bundle(client, version) as folder:
            bundle = Bundle.load(folder)
    except (CapsightError, MlflowException, OSError) as error:
        if is_outage(error):
            raise
        return None, Verdict("artifact", False, f"it does not load. {error}")
    found, recorded = golden_outputs(bundle), version.tags.get(GOLDEN_OUTPUTS_TAG)
    if not all(map(math.isfinite, found)):
        return None, Verdict("artifact", False, "its outputs are not numbers.")
    if recorded and not agrees(found, json.loads(recorded)):
        return None, Verdict("artifact", False, "its outputs are not those that were recorded.")
    proof = (
        "reproduces its recorded outputs" if recorded else "is whole; it has no recorded outputs"
    )
    return bundle, Verdict("artifact", True, f"it loads, and {proof}")


def _gated_tasks(
    config: PromotionConfig, evaluate: Mapping[str, TaskConfig], is_first: bool
) -> dict[str, TaskConfig]:
    named = [gate.split("/")[1] for gate in config.gates]
    for task in named:
        if task not in evaluate:
            hint = suggestion(task, evaluate)
            raise CapsightError(
                f"params.yaml: promotion.gates names no task of evaluate: {task}. {hint}"
            )
    are_all = config.regression is not None or (is_first and config.beat_baseline)
    return {
        name: task
        for name, task in evaluate.items()
        if are_all or name in named or task.general_knowledge
    }


def _judged(
    client: MlflowClient,
    version: ModelVersion,
    bundle: Bundle,
    champion: ModelVersion | None,
    tasks: Mapping[str, TaskConfig],
    config: PromotionConfig,
    context: EvalContext,
    open_start: OpenStart,
) -> list[Verdict]:
    signatures = {name: signature(task, context) for name, task in tasks.items()}

    def scores(scored: ModelVersion, opened: Bundle | None) -> Scores:
        """A version's scores: as recorded if data and settings are today's, or measured now."""
        found: dict[str, dict[str, float]] = {}
        for name, settings in tasks.items():
            prefix, found[name] = f"eval/{name}/", {}
            if scored.tags.get(SIGNATURE_TAG + name) == signatures[name]:
                tags = {k: v for k, v in scored.tags.items() if k.startswith(prefix)}
                found[name] = {
                    key.removeprefix(prefix): float(value) for key, value in tags.items()
                }
            elif opened and not (task := build_task(settings, context)).unsuited(opened):
                context.report(f"Evaluating {address_of(scored)} on {name}, as it stands today")
                metrics = Evaluator({name: task}).evaluate(opened)[name]
                found[name] = _as_recorded(metrics)
        return found

    def start_gates() -> Iterator[Verdict]:
        """Later models answer to the champion, but for what they must not forget."""
        for name, task in tasks.items():
            if task.general_knowledge or (champion is None and config.regression is not None):
                try:
                    known = starting_metrics(candidate_scores[name])
                    start = {} if known else starting_scores(bundle, task, context, open_start)
                    yield from against_start(
                        config, name, task, {**candidate_scores[name], **_as_recorded(start)}
                    )
                except CapsightError as error:
                    yield Verdict(
                        f"eval/{name}", False, f"its starting model cannot be scored. {error}"
                    )

    def baseline_gates() -> Iterator[Verdict]:
        """A first champion has no model to beat, so it must at least beat a blind guess."""
        for name, task in tasks.items() if champion is None and config.beat_baseline else ():
            found = main_metric(task.metrics, candidate_scores[name])
            if found and (baseline := build_task(task, context).baseline(bundle)):
                yield against_baseline(name, *found, candidate_scores[name], baseline)

    candidate_scores = scores(version, bundle)
    theirs = _open_checked(client, champion)[0] if champion else None
    alike = not champion or bool(theirs and _loss_means(theirs) == _loss_means(bundle))
    to_beat = scores(champion, theirs) if champion else None
    verdicts = judge(config, declared_by(tasks), candidate_scores, to_beat, alike)
    return [*verdicts, *start_gates(), *baseline_gates()]


def _as_recorded(metrics: Mapping[str, float]) -> dict[str, float]:
    """Rounded as the tags are, or equal models would differ."""
    return {key: float(f"{value:.6g}") for key, value in metrics.items()}


def _loss_means(bundle: Bundle) -> tuple[Any, ...]:
    architecture, tokenizer = bundle.network.architecture, bundle.tokenizer
    model = architecture.model
    return (
        model.objective,
        model.masking,
        model.settings,
        (model.contrastive.loss, model.contrastive.weight),
        model.needs_vocabulary and (architecture.max_length, tokenizer and tokenizer.files()),
    )
