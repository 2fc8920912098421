"""Tiny random models, stored as their publishers store real ones."""

import json

import tokenizers
import torch
import transformers as hf
from tokenizers import models, pre_tokenizers, processors

from capsight.config.loading import config_from_presets, resolve
from capsight.data.text.tokenizer import Tokenizer
from support import TINY

WORDS = [
    "[pad]",
    "[unk]",
    "a",
    "of",
    "photo",
    ".",
    "the",
    "and",
    "to",
    "is",
    "left",
    "right",
    "above",
    "below",
    "small",
    "large",
    "red",
    "green",
    "blue",
    "yellow",
    "purple",
    "white",
    "orange",
    "circle",
    "square",
    "triangle",
    "cross",
    "diamond",
    "ring",
    "[end]",
]
TEXT_LIMIT = 16
_LAYERS = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
}
_VISION = _LAYERS | {"image_size": 32, "patch_size": 8}
_TEXT = _LAYERS | {"vocab_size": len(WORDS), "max_position_embeddings": TEXT_LIMIT}
_TEXT |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": len(WORDS) - 1}
_CROPPED = {"size": {"shortest_edge": 37}, "crop_size": {"height": 32, "width": 32}}
_SQUASHED = {"size": {"height": 32, "width": 32}}


def _tokenizer(**options):
    found = tokenizers.Tokenizer(
        models.WordLevel({word: n for n, word in enumerate(WORDS)}, "[unk]")
    )
    found.pre_tokenizer = pre_tokenizers.Whitespace()
    found.post_processor = processors.TemplateProcessing(
        "$A [end]", special_tokens=[("[end]", len(WORDS) - 1)]
    )
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=found, pad_token="[pad]", model_max_length=TEXT_LIMIT, **options
    )


def _smolvlm():
    special = ["<|im_start|>", "<fake_token_around_image>", "<global-img>", "<image>"]
    special.append("<end_of_utterance>")
    words = tokenizers.Tokenizer(models.WordLevel({w: n for n, w in enumerate(WORDS)}, "[unk]"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[pad]")
    tokenizer.add_special_tokens({"extra_special_tokens": special})
    sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 32}}
    template = "<|im_start|><image>{{ messages[0]['content'][1]['text'] }}<end_of_utterance> is"
    processor = hf.Idefics3Processor(
        hf.Idefics3ImageProcessor(**sizes), tokenizer, image_seq_len=4, chat_template=template
    )
    text = _LAYERS | {"model_type": "llama", "vocab_size": len(tokenizer), "pad_token_id": 0}
    config = hf.Idefics3Config(
        vision_config=_VISION | {"initializer_range": 0.2},
        text_config=text | {"initializer_range": 0.2},
        image_token_id=processor.image_token_id,
        pad_token_id=0,
    )
    return hf.Idefics3ForConditionalGeneration(config), processor


def _parts():
    pair = {"text_config": _TEXT, "vision_config": _VISION}
    siglip = hf.SiglipModel(hf.SiglipConfig(**pair))
    siglip.logit_scale.data.fill_(3.0)
    siglip.logit_bias.data.fill_(-4.0)
    resnet = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 2])
    convnext = hf.ConvNextConfig(num_stages=2, hidden_sizes=[8, 16], depths=[1, 1])
    swin = hf.SwinConfig(image_size=32, embed_dim=8, depths=[1, 1], num_heads=[1, 1], window_size=4)
    registers = hf.Dinov2WithRegistersConfig(**_VISION)
    return {
        "siglip": (
            siglip,
            hf.SiglipImageProcessor(**_SQUASHED),
            _tokenizer(model_input_names=["input_ids"]),
        ),
        "clip": (
            hf.CLIPModel(hf.CLIPConfig(projection_dim=12, **pair)),
            hf.CLIPImageProcessor(**_CROPPED),
            _tokenizer(),
        ),
        "dinov2": (hf.Dinov2Model(hf.Dinov2Config(**_VISION)), hf.BitImageProcessor(**_CROPPED)),
        "registers": (hf.Dinov2WithRegistersModel(registers), hf.BitImageProcessor(**_CROPPED)),
        "vit": (
            hf.ViTForImageClassification(hf.ViTConfig(**_VISION)),
            hf.ViTImageProcessor(**_SQUASHED),
        ),
        "swin": (hf.SwinModel(swin), hf.ViTImageProcessor(**_SQUASHED)),
        "resnet": (
            hf.ResNetForImageClassification(resnet),
            hf.ConvNextImageProcessor(size={"shortest_edge": 32}),
        ),
        "convnext": (
            hf.ConvNextModel(convnext),
            hf.ConvNextImageProcessor(size={"shortest_edge": 32}),
        ),
        "bert": (hf.BertModel(hf.BertConfig(**_TEXT)), _tokenizer()),
        "smolvlm": _smolvlm(),
    }


def publish(folder):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        for name, parts in _parts().items():
            for part in parts:
                part.save_pretrained(folder / name)
    return folder


def as_sentence_encoder(folder, pooling, *others):
    modules = [
        {"type": f"sentence_transformers.models.{item}", "path": item}
        for item in ("Pooling", *others)
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "Pooling").mkdir(exist_ok=True)
    (folder / "Pooling/config.json").write_text(
        json.dumps({"pooling_mode_mean_tokens": False} | pooling)
    )


def settings(hub, backbone, text_tower=None):
    """What makes a preset run on those models, and on a few scenes, in a moment."""
    found = {
        key: value
        for key, value in TINY.items()
        if key.startswith(("vocabulary", "train", "optimizer"))
    }
    found |= {"model.backbone.name": f"hf/{backbone}", "model.backbone.folder": str(hub / backbone)}
    found |= {"images.resolution": 32, "runtime.device": "cpu", "train.precision": "fp32"}
    found |= {"model.head": {"width": 16, "heads": 2, "feedforward": 32}, "runtime.log_every": 1}
    if text_tower in ("own", "paired"):
        found["model.contrastive.text_tower.name"] = text_tower
    elif text_tower:
        found["model.contrastive.text_tower"] = {
            "name": f"hf/{text_tower}",
            "folder": str(hub / text_tower),
        }
    return found


def config_for(hub, backbone="siglip", text_tower=None, overrides=None, preset="search"):
    return config_from_presets([preset], settings(hub, backbone, text_tower), overrides or {})


def contrastive(hub, backbone):
    """The same for the preset `scenes`: a run on SigLIP, whose backbone has those settings."""
    backbone = {"name": "hf/siglip", "folder": str(hub / "siglip"), "pretrained": True} | backbone
    text_tower = {"name": "paired", "frozen": True}
    return {
        "model": {
            "objective": "contrastive",
            "backbone": backbone,
            "contrastive.text_tower": text_tower,
        },
        "images": {
            "resolution": 32,
            "train_transforms": ["smallest_resize", "center_crop", "normalize"],
        },
        "train": {"captions_per_image": "all", "keep_optimizer": False},
    }


def started(corpus, config):
    from capsight.training.initial_weights import starting_bundle

    return starting_bundle(config, Tokenizer.load(corpus.folder / "vocabulary"))


def trained(corpus, config, cache):
    """The bundle, its curves, and how many images went through its backbone."""
    from capsight.evaluation.factory import training_callbacks
    from capsight.training.loading.frozen_features import frozen_features
    from capsight.training.trainer import Job, train
    from support import Curves, context

    for name in config.train.checks.tasks:
        config = resolve(
            config, {f"train.checks.tasks.{name}.data": str(corpus.folder / "prepared")}
        )
    bundle, curves, value, seen = started(corpus, config), Curves(), context(cache, config), []
    hook = bundle.network.backbone.register_forward_hook(
        lambda _, images, __: seen.append(len(images[0]))
    )
    stream, checks = corpus.stream(config), config.train.checks.in_steps(3)
    callbacks = training_callbacks(bundle, corpus.folder / "prepared", checks, value)
    frozen = frozen_features(
        bundle, stream, value.features, config.runtime, value.hardware.device, value.world
    )
    job = Job.of(bundle, stream, config.train, config.optimizer, value.world, frozen)
    train(job, config.runtime, value.hardware, [curves], callbacks)
    hook.remove()
    return bundle, curves, sum(seen)


TINY_DETECTOR = {"shorter_side": 64, "longest_side": 96, "channels": 16, "regions": 16}
QUICKLY = {"kind": "detection", "optimizer": "adamw", "lr": 0.003, "batch_size": 1, **TINY_DETECTOR}
