import pytest
from dvc_data.hashfile.meta import Meta

from capsight.config.documents import parse_assignments
from capsight.config.loading import config_from_presets, load_config
from capsight.config.params_writer import render_params
from capsight.config.preset_files import preset_names
from capsight.config.schema import Config
from capsight.errors import CapsightError


def load(tmp_path, text, overrides=None, encoding="utf-8"):
    (tmp_path / "params.yaml").write_text(text, encoding=encoding)
    return load_config(tmp_path / "params.yaml", overrides)


@pytest.mark.parametrize("preset", preset_names())
def test_a_written_config_reads_back_equal(tmp_path, preset):
    config = config_from_presets([preset])
    assert load(tmp_path, render_params(config)) == config


def test_later_layers_win_and_leave_siblings_alone(tmp_path):
    config = load(tmp_path, "train: {steps: 7, seed: 3}", {"train.steps": 9})
    assert (config.train.steps, config.train.seed, config.train.batch_size) == (9, 3, 256)
    assert load(tmp_path, "train: {seed: 3}", {"train": {"steps": 9}}) == config


def test_the_coco_preset_is_the_published_recipe():
    config = config_from_presets(["coco"])
    head, optimizer = config.model.head, config.optimizer
    assert (head.layers, head.width, head.heads, head.feedforward) == (1, 2048, 32, 8192)
    assert (optimizer.name, optimizer.backbone_lr, optimizer.lr) == ("sgd", 0.2, 0.001)
    assert (optimizer.schedule.name, optimizer.schedule.warmup_steps) == ("cosine", 10000)
    assert (config.train.steps, config.train.batch_size) == (500000, 256)
    assert (config.vocabulary.pieces, config.images.resolution) == (10000, 224)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_exponent_notation_is_a_number(tmp_path, encoding):
    assert load(tmp_path, "optimizer:\r\n  lr: 1e-4\r\n", encoding=encoding).optimizer.lr == 1e-4
    assert parse_assignments(["optimizer.lr=1e-4"]) == {"optimizer.lr": 1e-4}


def test_values_mean_what_people_mean_by_them(tmp_path):
    typed = """
train: {steps: 5e5, seed: '7', batch_size: 1_024, single_caption: yes, cudnn_benchmark: Off}
optimizer: {lr: "1e-4", clip_norm: None, no_decay: "no", schedule: {milestones: [1e3, 2000.0]}}
"""
    clean = """
train: {steps: 500000, seed: 7, batch_size: 1024, single_caption: true, cudnn_benchmark: false}
optimizer: {lr: 0.0001, clip_norm: null, no_decay: "no", schedule: {milestones: [1000, 2000]}}
"""
    assert load(tmp_path, typed) == load(tmp_path, clean)


ALIASES = "n0: &n0 [1]\n" + "".join(f"n{i + 1}: &n{i + 1} [{f'*n{i}, ' * 9}]\n" for i in range(12))


@pytest.mark.parametrize(
    ("text", "mentions"),
    [
        ("train:\n  seed: 1\n  stpes: 5", ["line 3", "train.stpes", "Did you mean steps?"]),
        ("trian: {}", ["line 1", "Did you mean train?"]),
        ("train:\n  steps: many", ["line 2", "train.steps", '"many"', "integer"]),
        ("train: {steps: 5.5}", ["train.steps", "integer"]),
        ("optimizer:\n  lr: 0,01", ["line 2", "optimizer.lr", '"0,01"', "number"]),
        ("data: {path: 2024}", ["data.path", "quotes"]),
        ("data: {encoding: rot13}", ["data.encoding", "no encoding rot13"]),
        ("data: {path: 'ftp://me:secret@host/a'}", ["data.path", "password"]),
        ("data: " + "[" * 70 + "]" * 70, ["nested deeper"]),
        ("data: " + "[" * 100_000, ["nested deeper"]),
        (ALIASES, ["100,000 values"]),
        ("train: {steps: true}", ["train.steps", "integer"]),
        ("train: {steps: 0}", ["train.steps", "greater than or equal to 1"]),
        ("optimizer: {lr: .nan}", ["optimizer.lr", "finite"]),
        ("optimizer: {no_decay: '('}", ["optimizer.no_decay", "regular expression"]),
        ("model: {head: {heads: 7}}", ["model.head", "must divide"]),
        ("train: 5", ["train cannot be 5", "section"]),
        ("evaluate: {a: {kind: captions, dta: x}}", ["evaluate.a.dta", "Did you mean data?"]),
        ("evaluate: {a: {kind: linear_probe}}", ["evaluate.a.data is required"]),
        ("evaluate: {a: {data: x}}", ["evaluate.a needs a kind"]),
        ("evaluate: {'a; b': {kind: captions}}", ["a; b", "pattern"]),
        ("images: {train_transforms: [horizontal_flip]}", ["square"]),
        ("train:\n\tsteps: 5", ["line 2", "invalid YAML"]),
        ("train: {steps: 1, steps: 2}", ["duplicate key"]),
        ("", ["key: value"]),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_mistake_gets_one_line_with_its_place_and_cause(tmp_path, text, mentions):
    with pytest.raises(CapsightError) as error:
        load(tmp_path, text)
    message = str(error.value)
    assert "\n" not in message
    for mention in ["params.yaml", *mentions]:
        assert mention in message


def test_a_wrong_override_or_preset_is_explained(tmp_path):
    with pytest.raises(CapsightError, match=r"Override: unknown parameter optimizer\.lrr.*mean lr"):
        load(tmp_path, "train: {}", {"optimizer.lrr": 1})
    with pytest.raises(CapsightError, match="expected KEY=VALUE"):
        parse_assignments(["train.steps"])
    with pytest.raises(CapsightError, match="Did you mean flickr8k"):
        config_from_presets(["flicker8k"])


def test_no_key_has_a_name_that_dvcs_run_cache_ignores():
    sections = Config.model_json_schema()["$defs"].values()
    keys = {key for section in sections for key in section.get("properties", {})}
    assert "pieces" in keys
    assert not keys & {Meta.PARAM_SIZE, Meta.PARAM_NFILES}


def test_a_config_is_frozen():
    with pytest.raises(ValueError, match="frozen"):
        Config().train.steps = 1
