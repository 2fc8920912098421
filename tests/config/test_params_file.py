"""params.yaml as `init` writes it, and as earlier releases wrote it."""

import re

import pytest

from capsight.config.documents import read_document
from capsight.config.loading import config_from_presets, file_overrides, load_config
from capsight.config.params_writer import render_params
from capsight.config.preset_files import preset_names, preset_overrides
from capsight.config.schema import Config
from capsight.errors import CapsightError
from support import FIXTURES, params_of_a_run

RELEASED = FIXTURES / "training/1/run/params.yaml.stored"


def written(folder, text):
    (folder / "params.yaml").write_text(text)
    return folder / "params.yaml"


@pytest.mark.parametrize("preset", preset_names())
def test_a_written_file_gives_its_config_and_every_section_that_dvc_tracks(tmp_path, preset):
    config = config_from_presets([preset])
    path = written(tmp_path, render_params(config, preset_overrides(preset)))
    assert load_config(path) == config
    assert config_from_presets([], file_overrides(path)) == config  # As `init --config` reads it.
    assert read_document(path).keys() == {"format_version", *Config.model_fields}


def test_a_file_for_search_is_short_and_says_nothing_of_other_models():
    text = render_params(config_from_presets(["search"]), preset_overrides("search"))
    assert len(text.splitlines()) <= 60
    assert not re.search(r"\bhead:|pieces|masking|max_length", text)


def test_a_file_without_a_version_keeps_the_defaults_of_its_release(tmp_path):
    config = load_config(written(tmp_path, "train: {seed: 3}\n"))
    found = config.train.steps, config.optimizer.name, config.model.head.width, config.train.seed
    assert found == (500_000, "sgd", 2048, 3)
    assert load_config(written(tmp_path, "format_version: 2\n")).train.steps == 2000


def test_a_released_file_keeps_its_renamed_settings_and_takes_overrides_by_either_name(tmp_path):
    text = RELEASED.read_text().replace("cudnn_deterministic: false", "cudnn_deterministic: true")
    path = written(tmp_path, text.replace("pooling: {enabled: false", "pooling: {enabled: true"))
    train = load_config(path).train
    assert (train.deterministic, train.length_bucketing.enabled) == (True, True)
    changes = {"train.deterministic": False, "train.pooling.enabled": False}
    train = load_config(params_of_a_run(tmp_path, changes)).train
    assert (train.deterministic, train.length_bucketing.enabled) == (False, False)


@pytest.mark.parametrize("version", ["3", "two", "[1]"])
def test_an_unknown_version_is_refused(tmp_path, version):
    with pytest.raises(CapsightError, match=r"params\.yaml: format_version is .* Upgrade"):
        load_config(written(tmp_path, f"format_version: {version}\n"))


def test_an_ablation_changes_the_published_recipe_unless_it_follows_another():
    alone, stacked = (config_from_presets(names) for names in (["depth2"], ["small", "depth2"]))
    assert (alone.train.steps, alone.model.backbone.name) == (500_000, "resnet50")
    assert (stacked.train.steps, stacked.model.backbone.name) == (2000, "resnet18")
