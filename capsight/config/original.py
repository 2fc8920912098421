"""The config files of the original VirTex, to our keys and back. Nothing in them is evaluated."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from capsight.config.documents import apply_overrides, flatten, parse_yaml, read_document
from capsight.config.schema import Config
from capsight.config.sections.model import ModelConfig
from capsight.config.tokens import END, MASK, START, UNKNOWN
from capsight.errors import CapsightError, suggestion
from capsight.plugins import OBJECTIVES

_DECODING = "evaluate.captions.decoding"
_RENAMED = {
    "RANDOM_SEED": "train.seed",
    "CUDNN_DETERMINISTIC": "train.deterministic",
    "CUDNN_BENCHMARK": "train.cudnn_benchmark",
    "DATA.ROOT": "data.path",
    "DATA.VOCAB_SIZE": "vocabulary.pieces",
    "DATA.IMAGE_CROP_SIZE": "images.resolution",
    "DATA.MAX_CAPTION_LENGTH": "tokenize.max_length",
    "DATA.USE_SINGLE_CAPTION": "train.single_caption",
    "DATA.USE_PERCENTAGE": "train.percentage",
    "DATA.IMAGE_TRANSFORM_TRAIN": "images.train_transforms",
    "DATA.IMAGE_TRANSFORM_VAL": "images.eval_transforms",
    "DATA.MASKED_LM.MASK_PROPORTION": "model.masking.proportion",
    "DATA.MASKED_LM.MASK_PROBABILITY": "model.masking.mask_probability",
    "DATA.MASKED_LM.REPLACE_PROBABILITY": "model.masking.replace_probability",
    "MODEL.VISUAL.PRETRAINED": "model.backbone.pretrained",
    "MODEL.VISUAL.FROZEN": "model.backbone.frozen",
    "MODEL.TEXTUAL.DROPOUT": "model.head.dropout",
    "MODEL.LABEL_SMOOTHING": "model.label_smoothing",
    "MODEL.DECODER.NAME": f"{_DECODING}.name",
    "MODEL.DECODER.BEAM_SIZE": f"{_DECODING}.beam_size",
    "MODEL.DECODER.NUCLEUS_SIZE": f"{_DECODING}.nucleus_size",
    "MODEL.DECODER.MAX_DECODING_STEPS": f"{_DECODING}.max_steps",
    "OPTIM.OPTIMIZER_NAME": "optimizer.name",
    "OPTIM.SGD_MOMENTUM": "optimizer.momentum",
    "OPTIM.WEIGHT_DECAY": "optimizer.weight_decay",
    "OPTIM.NO_DECAY": "optimizer.no_decay",
    "OPTIM.CLIP_GRAD_NORM": "optimizer.clip_norm",
    "OPTIM.LOOKAHEAD.USE": "optimizer.lookahead.enabled",
    "OPTIM.LOOKAHEAD.ALPHA": "optimizer.lookahead.alpha",
    "OPTIM.LOOKAHEAD.STEPS": "optimizer.lookahead.steps",
    "OPTIM.BATCH_SIZE": "train.batch_size",
    "OPTIM.CNN_LR": "optimizer.backbone_lr",
    "OPTIM.LR": "optimizer.lr",
    "OPTIM.NUM_ITERATIONS": "train.steps",
    "OPTIM.WARMUP_STEPS": "optimizer.schedule.warmup_steps",
    "OPTIM.LR_DECAY_NAME": "optimizer.schedule.name",
    "OPTIM.LR_STEPS": "optimizer.schedule.milestones",
    "OPTIM.LR_GAMMA": "optimizer.schedule.gamma",
}
_FIXED = {
    "DATA.UNK_INDEX": UNKNOWN,
    "DATA.SOS_INDEX": START,
    "DATA.EOS_INDEX": END,
    "DATA.MASK_INDEX": MASK,
}
_TRANSLATED = (
    "AMP",
    "DATA.TOKENIZER_MODEL",
    "MODEL.NAME",
    "MODEL.VISUAL.NAME",
    "MODEL.VISUAL.FEATURE_SIZE",
    "MODEL.TEXTUAL.NAME",
)
_KEYS = (*_RENAMED, *_FIXED, *_TRANSLATED)
_OTHER_NAMES = {"virtex": "bicaptioning"}
_BASE = "_BASE_"
_TORCHVISION = "torchvision::"
_HEAD = re.compile(r"transdec_(post|pre)norm::L(\d+)_H(\d+)_A(\d+)_F(\d+)")
_HEAD_SIZES = ("layers", "width", "heads", "feedforward")


def is_original(document: Mapping[str, Any]) -> bool:
    return bool(
        {_BASE, *(key.split(".")[0] for key in _KEYS)} & {str(k).split(".")[0] for k in document}
    )


def from_original_file(path: Path) -> dict[str, Any]:
    """The file and its bases, as overrides of the published recipe."""
    given = _read_with_bases(path, ())
    overrides: dict[str, Any] = {"vocabulary.strip_accents": "all"}
    for key, (value, source) in given.items():
        try:
            overrides |= _translate(key, value)
        except ValueError as error:
            raise CapsightError(f"{source}: {key} cannot be {value!r}. {error}") from error
        except KeyError as error:
            raise CapsightError(f"{source}: unknown key {key}. {suggestion(key, _KEYS)}") from error

    objective = str(overrides.get("model.objective", "bicaptioning"))
    head, source = given.get("MODEL.TEXTUAL.NAME", (None, path))
    kind = OBJECTIVES.load(objective)
    if head == "none" and kind.original_head == "transformer":
        raise CapsightError(f"{source}: MODEL.TEXTUAL.NAME is none, but {objective} needs a head.")
    if not kind.needs_vocabulary(ModelConfig()):
        # There it counts categories, which we find in the data.
        overrides.pop("vocabulary.pieces", None)
        overrides |= {"data.labels": True, "vocabulary.pad": True}
    if overrides.get("optimizer.name") == "adamw":
        # The original's AdamW never sees SGD_MOMENTUM.
        overrides.pop("optimizer.momentum", None)
    return overrides


def _read_with_bases(path: Path, heirs: tuple[Path, ...]) -> dict[str, tuple[Any, Path]]:
    if path.resolve() in heirs:
        raise CapsightError(f"{path}: its {_BASE} leads back to itself. Remove that cycle.")
    document = read_document(path)
    inherited = {}
    if (base := document.pop(_BASE, None)) is not None:
        base_path = path.parent / str(base).replace("\\", "/")
        if not base_path.is_file():
            raise CapsightError(f"{path}: its {_BASE}, {base_path}, does not exist. Correct it.")
        inherited = _read_with_bases(base_path, (*heirs, path.resolve()))
    return inherited | {key: (value, path) for key, value in flatten(document).items()}


def _translate(key: str, value: Any) -> dict[str, Any]:
    match key:
        case "AMP":
            if not isinstance(value, bool):
                raise ValueError("Write true or false.")
            return {"train.precision": "auto" if value else "fp32"}
        case "DATA.TOKENIZER_MODEL":
            return {"vocabulary.reuse.path": value}
        case "MODEL.NAME":
            if (name := _OTHER_NAMES.get(str(value), str(value))) not in OBJECTIVES:
                raise ValueError(suggestion(name, OBJECTIVES.names()))
            return {"model.objective": name}
        case "MODEL.VISUAL.NAME":
            return {"model.backbone.name": str(value).removeprefix(_TORCHVISION)}
        case "MODEL.VISUAL.FEATURE_SIZE":
            return {}  # Found from the backbone.
        case "MODEL.TEXTUAL.NAME":
            return {} if value == "none" else _head_settings(str(value))
        case _ if key in _FIXED:
            if value != _FIXED[key]:
                raise ValueError(f"Its id is always {_FIXED[key]}.")
            return {}
    # The original also reads numbers that are written in quotes.
    is_quoted_number = isinstance(value, str) and re.fullmatch(r"[\d.]+(e[-+]?\d+)?", value)
    wants_text = key in ("DATA.ROOT", "OPTIM.NO_DECAY")
    return {_RENAMED[key]: parse_yaml(value, key) if is_quoted_number and not wants_text else value}


def _head_settings(name: str) -> dict[str, Any]:
    match = _HEAD.fullmatch(name)
    if not match:
        raise ValueError("Write it like transdec_postnorm::L1_H2048_A32_F8192, or none.")
    norm, *sizes = match.groups()
    settings = {
        f"model.head.{key}": int(size) for key, size in zip(_HEAD_SIZES, sizes, strict=True)
    }
    return {"model.head.norm": norm, **settings}


def to_original_document(config: Config, feature_size: int) -> dict[str, Any]:
    """The keys that describe the model, which is what the original needs to load its weights."""
    ours, model, head = flatten(config.model_dump(mode="json")), config.model, config.model.head
    wanted = [
        k for k, v in _RENAMED.items() if v.startswith(("model.", "tokenize.", "images.resolution"))
    ]
    sizes = f"L{head.layers}_H{head.width}_A{head.heads}_F{head.feedforward}"
    text_head, document = f"transdec_{head.norm}norm::{sizes}", dict[str, Any]()
    apply_overrides(
        document,
        {
            "MODEL.NAME": model.objective,
            "MODEL.VISUAL.NAME": _TORCHVISION + model.backbone.name,
            "MODEL.VISUAL.FEATURE_SIZE": feature_size,
            "MODEL.TEXTUAL.NAME": text_head
            if OBJECTIVES.load(model.objective).original_head == "transformer"
            else "none",
            # Label smoothing is a matter of training, not of the weights.
            **{k: ours[_RENAMED[k]] for k in wanted if k != "MODEL.LABEL_SMOOTHING"},
        },
    )
    return document
