import json

import pytest

from capsight.config.loading import config_from_presets
from capsight.config.sections.optimizer import ScheduleConfig
from capsight.training.optim.optimizer import parameter_groups
from capsight.training.optim.schedules import rate_multiplier
from support import FIXTURES

REFERENCE = json.loads((FIXTURES / "reference" / "schedules.json").read_text())


@pytest.mark.parametrize(("name", "expected"), REFERENCE["multiplier_used_by_each_update"].items())
def test_schedules_equal_the_originals(name, expected):
    settings = dict(REFERENCE["settings"], milestones=tuple(REFERENCE["settings"]["milestones"]))
    steps = settings.pop("steps")
    config = ScheduleConfig(name=name, **settings)
    used = [rate_multiplier(config, done, steps) for done in range(steps)]
    assert used == pytest.approx(expected, abs=1e-8)


def test_three_groups_follow_the_published_decay_pattern(corpus):
    network = corpus.bundle().network
    groups = parameter_groups(network, config_from_presets(["virtex"]).optimizer)
    assert len(groups) == 3
    found = {id(p): (g["part"], g["weight_decay"]) for g in groups for p in g["params"]}
    for name, expected in {
        "visual.cnn.bn1.weight": ("backbone", 1e-4),
        "textual.output.bias": ("head", 1e-4),
        "textual.embedding.words.weight": ("head", 1e-4),
        "textual.embedding.layer_norm.weight": ("head", 0),
        "backward_textual.transformer.layers.0.self_attn.in_proj_bias": ("head", 0),
    }.items():
        assert found[id(network.get_parameter(name))] == expected
