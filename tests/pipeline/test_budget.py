"""`capsight run --budget`, on a real DVC and MLflow, with tiny towers."""

import json

import pytest
from mlflow import MlflowClient

import capsight
from capsight.api import budget
from capsight.config.loading import config_from_presets
from capsight.errors import CapsightError
from capsight.pipeline.sweeps.budget import budget_seconds, recipes
from shop import write_shop
from support import sh
from tiny_models import settings


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("30m", 1800), ("1h30m", 5400), (" 1.5 H ", 5400), ("90s", 90), ("2 hours 5 min", 7500)],
)
def test_a_budget_is_read_as_it_is_typed(text, seconds):
    assert budget_seconds(text) == seconds


@pytest.mark.parametrize("text", ["30", "", "0m", "-5m", "5ms", "1d", "1,5h", "1h30", 30])
def test_any_other_budget_is_refused(text):
    with pytest.raises(CapsightError, match="such as 30m"):
        budget_seconds(text)


def test_a_preset_without_dearer_recipes_is_refused():
    with pytest.raises(CapsightError, match="time_limit_minutes"):
        recipes(config_from_presets(["small"]), {})


@pytest.mark.pipeline
def test_the_best_recipe_that_fits_is_chosen_on_validation_and_judged_on_test(
    hub, tmp_path, monkeypatch
):
    found = settings(hub, "siglip") | {"data.find_similar": False, "runtime.workers": 0}
    workspace = capsight.Workspace.create(
        tmp_path / "shop", data=write_shop(tmp_path / "data"), presets="search", overrides=found
    )
    said, estimated = [], budget._seconds_for
    monkeypatch.setattr(  # As if on a machine that is too slow for the third recipe.
        budget,
        "_seconds_for",
        lambda paths, config: (
            estimated(paths, config) if config.model.backbone.trained_blocks == 1 else 7200
        ),
    )
    result = capsight.Workspace(workspace.root, report=said.append).run(budget="1h")
    assert any("`last 4 blocks` is not tried: it needs about 2:00:00" in line for line in said)

    client = MlflowClient(f"sqlite:///{workspace.root / 'mlflow.db'}")
    (parent,) = client.search_runs([result.experiment_id], "tags.`sweep.parent` = 'budget'")
    trials = [json.loads(v) for k, v in parent.data.tags.items() if k.startswith("trial.")]
    table = next(line for line in said if line.startswith("On the validation split"))
    rows = [[cell.strip() for cell in line.split("|")[1:3]] for line in table.splitlines()[3:]]
    assert [name for name, _ in rows] == ["frozen", "last block"]
    chosen = client.get_run(result.run_id)
    assert chosen.data.tags["sweep.setting"] == max(rows, key=lambda row: float(row[1]))[0]
    assert (len(trials), result.run_id in [trial["run_id"] for trial in trials]) == (2, True)
    assert [verdict["split"] for verdict in result.verdicts] == ["test"]

    again = sh("capsight", "run", "--budget", "1s", "--json", cwd=workspace.root)
    assert json.loads(again.stdout)["version"] == result.version
    assert "last block is finished already" in again.stderr
    assert "The budget is spent" in again.stderr
