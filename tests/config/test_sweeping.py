import pytest

from capsight.config.loading import config_from_presets
from capsight.config.params_writer import render_params
from capsight.config.sweep_file import Trial, load_sweep, shipped_sweeps
from capsight.errors import CapsightError
from capsight.workspace.sweep_trials import best_trial, checked_trials, summary, trial_key
from support import write_image


@pytest.fixture
def trials(tmp_path):
    (tmp_path / "params.yaml").write_text(render_params(config_from_presets(["coco"])))

    def of(text):
        (tmp_path / "mine.yaml").write_text(text)
        return checked_trials(tmp_path, load_sweep(str(tmp_path / "mine.yaml")))

    return of


def test_presets_by_grid_by_seeds(trials):
    found = trials(
        "presets: [[], [blind, captioning]]\ngrid:\n  optimizer: {lr: [1e-3, 0.5]}\n"
        "seeds: [0, 7]\nset: {train.steps: 9}"
    )
    assert len({trial.name for trial in found}) == 8
    assert found[-1].name == "blind captioning optimizer.lr=0.5 seed=7"
    assert found[0].overrides == {"train.steps": 9, "optimizer.lr": 0.001, "train.seed": 0}
    assert found[-1].overrides["model.objective"] == "captioning"


def test_a_variant_changes_several_keys_together(trials):
    found = trials("set: {train.steps: 9}\nvariants:\n  a: {}\n  b: {train: {steps: 5, seed: 2}}")
    assert {trial.name: trial.overrides for trial in found} == {
        "a": {"train.steps": 9},
        "b": {"train.steps": 5, "train.seed": 2},
    }


@pytest.mark.parametrize("name", shipped_sweeps())
def test_each_published_ablation_gives_different_models(trials, tmp_path, name):
    found = checked_trials(tmp_path, load_sweep(name))
    assert (
        len({config_from_presets(["coco"], t.overrides).model_dump_json() for t in found})
        == len(found)
        > 2
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seeds: [1]\ngird: {}", "line 2: unknown parameter gird. Did you mean grid"),
        ("grid: {train.stpes: [1]}", "trial train.stpes=1.*Did you mean steps"),
        ("grid: {train.steps: []}", "is empty"),
        ("presets: [blnid]", "Did you mean blind"),
        ("metric: val/loss", "no trials"),
        ("seeds: [1]\nmetric: eval/captoins/loss", "Did you mean eval/captions/"),
        ("search: {trials: 2, space: {optimizer.lr: [1]}}", "needs a metric"),
    ],
)
def test_a_mistake_stops_a_sweep_before_it_starts(trials, text, message):
    with pytest.raises(CapsightError, match=message):
        trials(text)


def test_a_trial_is_new_when_its_settings_or_its_data_are(trials, tmp_path):
    def key(**overrides):
        return trial_key(
            tmp_path, Trial("", "", {"data.path": str(tmp_path / "data"), **overrides})
        )

    write_image(tmp_path / "data/a.png")
    first = key()
    assert key(runtime={"workers": 3}) == first != key(train={"seed": 1})
    write_image(tmp_path / "data/b.png")
    assert key() != first


def test_the_best_setting_wins_by_its_mean_not_by_its_luckiest_seed():
    values = [
        ("lucky", 1.0),
        ("lucky", 5.0),
        ("steady", 2.0),
        ("steady", 2.2),
        ("broken", float("nan")),
    ]
    found = [{"setting": s, "value": v, "version": n} for n, (s, v) in enumerate(values)]
    found.append({"setting": "failed", "value": None})
    assert [best_trial(found, metric)["version"] for metric in ("val/loss", "val/top1")] == [2, 0]
    assert "2.1 ± 0.14" in summary({"metric": "val/loss", "trials": found, "best": None})
