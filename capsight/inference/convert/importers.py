"""Makes a bundle from original VirTex, torchvision or timm weights."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from capsight.config.loading import config_from_presets
from capsight.config.preset_files import PUBLISHED_RECIPE
from capsight.config.schema import Config
from capsight.config.sections.towers import BackboneConfig
from capsight.data.text.tokenizer import Tokenizer
from capsight.inference.bundle import Bundle, check_tokenizer_fits
from capsight.inference.convert.checkpoint_files import read_checkpoint
from capsight.inference.convert.original_names import WORDS, check_shared, to_original
from capsight.inference.convert.weight_shapes import (
    name_in_hub_folder,
    recognize_backbone,
    recognize_head,
)
from capsight.models.backbones.base import State
from capsight.models.backbones.catalog import backbone_class, check_backbone
from capsight.models.weights import check_fit, distinct_weights, load_strictly
from capsight.utils.terminal import Report

_BACKBONE, _NAME = "visual.cnn.", "model.backbone.name"
_COUNTER = "num_batches_tracked"


def import_checkpoint(
    path: Path,
    config: dict[str, Any] | None,
    overrides: dict[str, Any],
    tokenizer: Path | None,
    report: Report,
) -> Bundle:
    """`config` holds a config file's settings; without one, the weights' shapes stand in."""
    state = read_checkpoint(path)
    if any(name.startswith("textual.") for name in state):
        return _import_whole(path, state, config, overrides, tokenizer, report)
    if tokenizer:
        report(f"{path} is a backbone alone, so {tokenizer} is not used.")
    state = {name.removeprefix(_BACKBONE): tensor for name, tensor in state.items()}
    return _import_backbone(path, state, (config or {}) | overrides)


def _import_whole(
    path: Path,
    state: State,
    settings: dict[str, Any] | None,
    overrides: dict[str, Any],
    tokenizer: Path | None,
    report: Report,
) -> Bundle:
    presets = [PUBLISHED_RECIPE] if settings is None else []
    if settings is None:
        settings = recognize_head(state, overrides, report) | {"vocabulary.strip_accents": "all"}
        if _NAME not in overrides:
            body = {
                k.removeprefix(_BACKBONE): v for k, v in state.items() if k.startswith(_BACKBONE)
            }
            settings[_NAME] = recognize_backbone(body, path)
    config = config_from_presets(presets, settings, overrides)
    sized = [state[name] for name in (WORDS, "textual.output.weight") if name in state]
    outputs = len(sized[0]) if sized and sized[0].ndim else config.vocabulary.pieces
    bundle = Bundle.blank(config, outputs)

    network = bundle.network.eval()
    check_fit(to_original(network), state, path)
    check_shared(network, state, path)
    load_strictly(network, {name: state[name] for name in distinct_weights(network)}, path)
    return (
        _with_tokenizer(bundle, config, tokenizer, report)
        if config.model.needs_vocabulary
        else bundle
    )


def _with_tokenizer(bundle: Bundle, config: Config, path: Path | None, report: Report) -> Bundle:
    if path is None and config.vocabulary.reuse and Path(config.vocabulary.reuse.path).exists():
        path = Path(config.vocabulary.reuse.path)
    if path is None:
        report("With no --tokenizer, this bundle can embed and be exported, but not caption.")
        return bundle
    tokenizer = Tokenizer.from_model_file(path, config.vocabulary.strip_accents)
    check_tokenizer_fits(tokenizer, bundle.network.architecture, path)
    return replace(bundle, tokenizer=tokenizer)


def _import_backbone(path: Path, state: State, settings: dict[str, Any]) -> Bundle:
    name = str(settings.get(_NAME) or name_in_hub_folder(path) or "")
    if name:
        check_backbone(BackboneConfig(name=name))
    kind = backbone_class(name)
    state = kind.without_classifier(name, state)
    name = name or recognize_backbone(state, path)
    defaults = {"images.resolution": size} if (size := kind.published_size(name)) else {}
    bundle = Bundle.blank(
        config_from_presets([PUBLISHED_RECIPE], defaults, settings, {_NAME: name}),
        0,
        publisher_pooling=kind.library == "timm",
    )
    backbone = bundle.network.eval().backbone
    module = backbone.library_module
    if not any(key.endswith(_COUNTER) for key in state):
        # torchvision's older files date from before batch norm had this counter.
        state |= {k: v for k, v in module.state_dict().items() if k.endswith(_COUNTER)}
    load_strictly(module, state, f"{path}, read as {name}")
    return bundle.normalizing(backbone.published_statistics).viewing(backbone.published_view)
