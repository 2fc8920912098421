import pytest

from capsight.config.loading import config_from_presets, merged, resolve
from capsight.config.sweep_file import load_sweep, shipped_sweeps
from capsight.errors import CapsightError
from capsight.pipeline.sweeps.trials import (
    best_trial,
    checked_trials,
    direction,
    summary,
    trial_key,
)
from support import write_image

COCO = config_from_presets(["coco"])


def overrides(trial):
    return merged(COCO, *trial.layers)


@pytest.fixture
def trials(tmp_path):
    def of(text):
        (tmp_path / "mine.yaml").write_text(text)
        return checked_trials(COCO, load_sweep("mine.yaml", tmp_path))

    return of


def test_presets_by_grid_by_seeds(trials):
    found = trials(
        "presets: [[], [blind, captioning]]\ngrid:\n  optimizer: {lr: [1e-3, 0.5]}\n"
        "seeds: [0, 7]\nset: {train.steps: 9}"
    )
    assert len({trial.name for trial in found}) == 8
    assert found[-1].name == "blind captioning optimizer.lr=0.5 seed=7"
    assert overrides(found[0]) == {"train.steps": 9, "optimizer.lr": 0.001, "train.seed": 0}
    assert overrides(found[-1])["model.objective"] == "captioning"


def test_a_variant_changes_several_keys_together(trials):
    found = trials("set: {train.steps: 9}\nvariants:\n  a: {}\n  b: {train: {steps: 5, seed: 2}}")
    assert {trial.name: overrides(trial) for trial in found} == {
        "a": {"train.steps": 9},
        "b": {"train.steps": 5, "train.seed": 2},
    }


@pytest.mark.parametrize("preset", ["coco", "fast"])
@pytest.mark.parametrize("name", shipped_sweeps())
def test_each_published_ablation_gives_different_models(tmp_path, name, preset):
    base = config_from_presets([preset])
    found = checked_trials(base, load_sweep(name, tmp_path))
    assert (
        len({resolve(base, *trial.layers).model_dump_json() for trial in found}) == len(found) > 2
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
        ("seeds: [1]\nmetric: eval/captions/rank", "whether a higher or a lower"),
        ("search: {trials: 2, space: {optimizer.lr: [1]}}", "needs a metric"),
    ],
)
def test_a_mistake_stops_a_sweep_before_it_starts(trials, text, message):
    with pytest.raises(CapsightError, match=message):
        trials(text)


def test_a_trial_is_new_when_its_settings_or_its_data_are(trials, tmp_path):
    def key(**overrides):
        return trial_key(tmp_path, resolve(COCO, {"data.path": "data", **overrides}))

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
    assert [best_trial(found, metric)["version"] for metric in ("lower", "higher")] == [2, 0]
    assert "2.1 ± 0.14" in summary(found, "val/loss", None)


@pytest.mark.parametrize(
    ("text", "better"),
    [
        ("metric: eval/captions/cider_d", "higher"),
        ("metric: eval/captions/loss_captioning_forward", "lower"),
        ("metric: train/gradient_norm", "lower"),
        ("metric: eval/captions/rank\nbetter: lower", "lower"),
    ],
)
def test_a_sweeps_direction_is_declared(tmp_path, text, better):
    (tmp_path / "mine.yaml").write_text(f"seeds: [1]\n{text}")
    assert direction(load_sweep("mine.yaml", tmp_path), COCO) == better


@pytest.mark.parametrize(
    ("file", "name"), [("lr sweep.yaml", "lr-sweep"), ("2 (b).yaml", "sweep-2-b")]
)
def test_a_sweeps_name_is_derived_from_any_file_name(tmp_path, file, name):
    (tmp_path / file).write_text("grid: {optimizer.lr: [0.1, 0.2]}")
    assert load_sweep(file, tmp_path).name == name


@pytest.mark.parametrize(
    "text", ["grid:\n  optimizer.lr:\u00a0[0.1]", "grid:\n\u00a0 optimizer.lr: [0.1]"]
)
def test_a_no_break_space_is_named(tmp_path, text):
    (tmp_path / "a.yaml").write_text(text, "utf-8")
    with pytest.raises(CapsightError, match="line 2: it has a no-break space"):
        load_sweep("a.yaml", tmp_path)
