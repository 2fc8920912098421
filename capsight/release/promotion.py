"""Moves the alias `champion`: forwards through the gates, or back."""

import json
from collections.abc import Mapping
from typing import Any

from mlflow import MlflowClient

from capsight.config.sections.promotion import PromotionConfig
from capsight.config.sections.tasks import TaskConfig
from capsight.errors import CapsightError, printable, suggestion
from capsight.evaluation.context import EvalContext
from capsight.evaluation.starting_scores import OpenStart
from capsight.release.champions import audit, audit_entry, locked_champions
from capsight.release.judgement import BEST_CHAMPIONS_TAG, Judgement
from capsight.release.versions import VersionScores, champion_of, open_checked
from capsight.tracking.registry import (
    CHAMPION,
    address_of,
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
    champion = champion_of(client, version.name)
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
    versions = VersionScores(client, tasks, context)
    bundle, artifact = versions.opened(version)
    judgement = Judgement(versions, config, version, champion)
    gates = [artifact, *(judgement.gates(bundle, open_start) if bundle else ())]
    passed = all(gate.passed for gate in gates)
    decision = "promoted" if passed else "forced" if forced_because and bundle else "refused"
    outcome |= {"gates": [gate._asdict() for gate in gates], "verdicts": judgement.verdicts}
    if dry_run:
        return outcome | {"decision": f"would be {decision}"}

    number = str(version.version)
    details = {"reason": forced_because, "previous": outcome["previous"], "gates": gates}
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
        # A forced promotion accepts its loss, so later ones are held to no earlier champion.
        best = json.dumps(judgement.best if passed else {})
        client.set_model_version_tag(version.name, number, BEST_CHAMPIONS_TAG, best)
        champions.move(
            number,
            audit_entry(decision, **details),
            audit_entry("replaced", by=address_of(version)),
        )
    if forced_because and not passed:
        failed = list(dict.fromkeys(gate.gate for gate in gates if not gate.passed))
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
    if not (artifact := open_checked(client, earlier)[1]).passed:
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
