import pytest

from capsight.cli.main import main
from capsight.config.documents import apply_overrides, dump_yaml, flatten
from capsight.config.loading import config_from_presets, file_overrides, load_config
from capsight.errors import CapsightError

# Each key of the original, a value that is not its default, and where that must arrive.
KEYS = [
    ("RANDOM_SEED", 5, {"train.seed": 5}),
    ("AMP", False, {"train.precision": "fp32"}),
    ("CUDNN_DETERMINISTIC", True, {"train.deterministic": True}),
    ("CUDNN_BENCHMARK", False, {"train.cudnn_benchmark": False}),
    ("DATA.ROOT", "2017", {"data.path": "2017"}),
    ("DATA.VOCAB_SIZE", 99, {"vocabulary.pieces": 99}),
    ("DATA.MASK_INDEX", 3, {}),
    ("DATA.IMAGE_CROP_SIZE", 96, {"images.resolution": 96}),
    ("DATA.MAX_CAPTION_LENGTH", 9, {"tokenize.max_length": 9}),
    ("DATA.USE_SINGLE_CAPTION", True, {"train.single_caption": True}),
    ("DATA.USE_PERCENTAGE", 20, {"train.percentage": 20}),
    (
        "DATA.IMAGE_TRANSFORM_TRAIN",
        ["center_crop", "normalize"],
        {"images.train_transforms": ["center_crop", "normalize"]},
    ),
    (
        "DATA.IMAGE_TRANSFORM_VAL",
        ["global_resize", "normalize"],
        {"images.eval_transforms": ["global_resize", "normalize"]},
    ),
    ("DATA.MASKED_LM.MASK_PROPORTION", 0.3, {"model.masking.proportion": 0.3}),
    ("DATA.MASKED_LM.MASK_PROBABILITY", 0.5, {"model.masking.mask_probability": 0.5}),
    ("DATA.MASKED_LM.REPLACE_PROBABILITY", 0.05, {"model.masking.replace_probability": 0.05}),
    ("MODEL.NAME", "virtex", {}),
    ("MODEL.NAME", "masked_lm", {"model.objective": "masked_lm"}),
    ("MODEL.VISUAL.NAME", "torchvision::resnet101", {"model.backbone.name": "resnet101"}),
    ("MODEL.VISUAL.NAME", "blind", {"model.backbone.name": "blind"}),
    ("MODEL.VISUAL.FEATURE_SIZE", 512, {}),
    ("MODEL.VISUAL.PRETRAINED", True, {"model.backbone.pretrained": True}),
    ("MODEL.VISUAL.FROZEN", True, {"model.backbone.frozen": True}),
    (
        "MODEL.TEXTUAL.NAME",
        "transdec_prenorm::L2_H64_A4_F8192",
        {
            "model.head.norm": "pre",
            "model.head.layers": 2,
            "model.head.width": 64,
            "model.head.heads": 4,
        },
    ),
    ("MODEL.TEXTUAL.DROPOUT", 0.3, {"model.head.dropout": 0.3}),
    ("MODEL.LABEL_SMOOTHING", 0.1, {"model.label_smoothing": 0.1}),
    (
        "MODEL.DECODER.NAME",
        "nucleus_sampling",
        {"evaluate.captions.decoding.name": "nucleus_sampling"},
    ),
    ("MODEL.DECODER.BEAM_SIZE", 2, {"evaluate.captions.decoding.beam_size": 2}),
    ("MODEL.DECODER.NUCLEUS_SIZE", 0.5, {"evaluate.captions.decoding.nucleus_size": 0.5}),
    ("MODEL.DECODER.MAX_DECODING_STEPS", 9, {"evaluate.captions.decoding.max_steps": 9}),
    ("OPTIM.OPTIMIZER_NAME", "adamw", {"optimizer.name": "adamw"}),
    ("OPTIM.SGD_MOMENTUM", 0.5, {"optimizer.momentum": 0.5}),
    ("OPTIM.WEIGHT_DECAY", "1e-5", {"optimizer.weight_decay": 1e-5}),
    ("OPTIM.NO_DECAY", "none", {"optimizer.no_decay": "none"}),
    ("OPTIM.CLIP_GRAD_NORM", 1, {"optimizer.clip_norm": 1}),
    ("OPTIM.LOOKAHEAD.USE", False, {"optimizer.lookahead.enabled": False}),
    ("OPTIM.LOOKAHEAD.ALPHA", 0.8, {"optimizer.lookahead.alpha": 0.8}),
    ("OPTIM.LOOKAHEAD.STEPS", 7, {"optimizer.lookahead.steps": 7}),
    ("OPTIM.BATCH_SIZE", 8, {"train.batch_size": 8}),
    ("OPTIM.CNN_LR", 0.5, {"optimizer.backbone_lr": 0.5}),
    ("OPTIM.LR", 0.5, {"optimizer.lr": 0.5}),
    ("OPTIM.NUM_ITERATIONS", 9, {"train.steps": 9}),
    ("OPTIM.WARMUP_STEPS", 9, {"optimizer.schedule.warmup_steps": 9}),
    ("OPTIM.LR_DECAY_NAME", "linear", {"optimizer.schedule.name": "linear"}),
    ("OPTIM.LR_STEPS", [3, 4], {"optimizer.schedule.milestones": [3, 4]}),
    ("OPTIM.LR_GAMMA", 0.5, {"optimizer.schedule.gamma": 0.5}),
]


def differences(config):
    ours, defaults = (
        flatten(c.model_dump(mode="json")) for c in (config, config_from_presets(["virtex"]))
    )
    return {key: value for key, value in ours.items() if value != defaults.get(key)}


@pytest.mark.parametrize(("key", "value", "expected"), KEYS, ids=[row[0] for row in KEYS])
def test_each_original_key_arrives(tmp_path, key, value, expected):
    document = {}
    apply_overrides(document, {key: value})
    (tmp_path / "in.yaml").write_text(dump_yaml(document))
    config = config_from_presets(["virtex"], file_overrides(tmp_path / "in.yaml"))
    assert differences(config) == expected | {"vocabulary.strip_accents": "all"}


def test_a_chain_of_bases_makes_a_workspace_whose_config_reads_back_equal(tmp_path, corpus):
    (tmp_path / "more").mkdir()
    tokenizer = corpus.folder / "vocabulary" / "tokenizer.model"
    (tmp_path / "base.yaml").write_text(
        f"OPTIM: {{LR: 0.5, CNN_LR: 0.6}}\nDATA: {{TOKENIZER_MODEL: '{tokenizer}'}}"
    )
    (tmp_path / "more/middle.yaml").write_text("_BASE_: ../base.yaml\nOPTIM: {LR: 0.25}")
    (tmp_path / "more/leaf.yaml").write_text("_BASE_: middle.yaml\nRANDOM_SEED: 4")
    assert main(["init", str(tmp_path / "ws"), "--config", str(tmp_path / "more/leaf.yaml")]) == 0
    config = load_config(tmp_path / "ws/params.yaml")
    assert (config.optimizer.lr, config.optimizer.backbone_lr, config.train.seed) == (0.25, 0.6, 4)
    assert (config.vocabulary.reuse.path, len(config.vocabulary.reuse.sha256)) == (
        str(tokenizer),
        64,
    )
    assert config_from_presets([], file_overrides(tmp_path / "ws/params.yaml")) == config
    with pytest.raises(CapsightError, match="capsight init DIR --config"):
        load_config(tmp_path / "base.yaml")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("OPTIM: {CNN_RL: 1}", r"unknown key OPTIM\.CNN_RL\. Did you mean OPTIM\.CNN_LR"),
        ("_BASE_: in.yaml", "leads back to itself"),
        ("_BASE_: gone.yaml", r"gone\.yaml, does not exist"),
        ("DATA: {SOS_INDEX: 5}", "always 1"),
        ("MODEL: {TEXTUAL: {NAME: none}}", "needs a head"),
        ("MODEL: {TEXTUAL: {NAME: L1_H5}}", "Write it like"),
        ("OPTIM: {LR: '1 / 1000'}", r"optimizer\.lr cannot be"),
        ("OPTIM: {LR: !!python/object/apply:eval ['1']}", "invalid YAML"),
        ('DATA: {IMAGE_TRANSFORM_VAL: ["center_crop::dict(p=1)"]}', "cannot be"),
    ],
)
def test_faults_are_explained_and_nothing_is_evaluated(tmp_path, text, message):
    (tmp_path / "in.yaml").write_text(text)
    with pytest.raises(CapsightError, match=rf"in\.yaml.*{message}"):
        file_overrides(tmp_path / "in.yaml")


def test_ablations_state_only_their_differences_and_stack():
    assert differences(config_from_presets(["depth3"])) == {
        "model.head.layers": 3,
        "model.head.width": 1024,
        "model.head.heads": 16,
        "model.head.feedforward": 4096,
    }
    scenes, stacked = (
        differences(config_from_presets(["scenes", *more])) for more in ([], ["masked_lm"])
    )
    assert stacked == scenes | {"model.objective": "masked_lm"}
