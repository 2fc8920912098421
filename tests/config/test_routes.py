"""The same overrides give the same config, by whichever route they come."""

import random

import pytest

import capsight
from capsight.config.loading import (
    config_from_presets,
    load_config,
    merged,
)
from capsight.config.params_writer import render_params
from capsight.config.sweep_file import Sweep, listed_trials
from capsight.errors import CapsightError
from capsight.pipeline.paths import WorkspacePaths
from support import params_of_a_run

CHANGES = [
    {"train.steps": 9},
    {"train": {"epochs": 2}},
    {"train.single_caption": True},
    *({"optimizer.name": name} for name in ("sgd", "adamw", "muon")),
    *({"optimizer.schedule.name": name} for name in ("cosine", "multistep")),
    *({"model.objective": name} for name in ("masked_lm", "captioning")),
    {"optimizer.schedule.warmup_steps": 3},
    {"model.backbone.name": "resnet18"},
    {"images.resolution": 32},
    {"evaluate.captions": None, "evaluate.near": {"kind": "knn", "data": "a"}},
]


def outcome(make):
    try:
        return make()
    except CapsightError:
        return "refused"


def by_every_route(folder, preset, first, second):
    paths, base = WorkspacePaths(folder), config_from_presets([preset])

    def as_a_stage_reads_it(start, overrides):
        paths.params.write_text(render_params(start))
        return load_config(params_of_a_run(folder, overrides))

    def in_a_sweep(start, **sweep):
        (trial,) = listed_trials(Sweep(name="a", set=first, variants={"a": second}, **sweep))
        return as_a_stage_reads_it(start, merged(start, *trial.layers))

    routes = [
        lambda: config_from_presets([preset], first, second),
        lambda: as_a_stage_reads_it(base, merged(base, first, second)),
        lambda: in_a_sweep(base),
        lambda: in_a_sweep(config_from_presets([]), presets=[preset]),
    ]
    return list(map(outcome, routes))


@pytest.mark.parametrize("seed", range(12))
def test_every_route_agrees(tmp_path, seed):
    dice = random.Random(seed)
    preset = dice.choice(["fast", "resnet20", "vgg", "resnet50_imagenet", "scenes"])
    first, *others = by_every_route(tmp_path, preset, *dice.sample(CHANGES, 2))
    assert others == [first] * 3 != ["refused"] * 3


@pytest.mark.parametrize(
    ("preset", "change", "read", "expected"),
    [
        ("resnet20", {"train.steps": 9}, lambda c: (c.train.steps, c.train.epochs), (9, None)),
        ("fast", {"optimizer.name": "adamw"}, lambda c: c.optimizer.muon_max_side, None),
        ("resnet20", {"optimizer.name": "muon"}, lambda c: c.optimizer.nesterov, False),
        ("fast", {"model.objective": "masked_lm"}, lambda c: c.train.token_term, 0),
        ("fast", {"model.objective": "captioning"}, lambda c: c.train.token_term, 1),
    ],
)
def test_an_override_resets_only_what_it_rules_out(tmp_path, preset, change, read, expected):
    assert list(map(read, by_every_route(tmp_path, preset, change, {}))) == [expected] * 4


def test_an_override_of_a_key_that_the_file_leaves_at_its_default(tmp_path):
    (params := tmp_path / "params.yaml").write_text("train: {seed: 1}")
    change = {"train.epochs": 2}
    assert load_config(params_of_a_run(tmp_path, change)) == load_config(params, change)


def test_a_probe_can_be_the_only_task_and_take_settings(tmp_path, corpus):
    changes = {"evaluate.captions": None, "evaluate.probe.untrained": False}
    made = capsight.Workspace.create(tmp_path, probe=corpus.folder / "labelled", overrides=changes)
    tasks = load_config(made.root / "params.yaml").evaluate
    assert (list(tasks), tasks["probe"].untrained) == (["probe"], False)
