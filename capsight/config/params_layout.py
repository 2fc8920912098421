"""The order of params.yaml: what users change most comes first, and the rest in groups."""

from collections.abc import Iterator

from pydantic import BaseModel

HEADER = """\
# This workspace's settings. Most runs change only these, here or with `capsight run --set`:
#
#   data.path                        your dataset
#   train.steps, or train.epochs     how long to train
#   train.batch_size                 images per update
#   optimizer.lr, backbone_lr        learning rates
#   model.backbone.name              the image encoder
#   images.resolution                image size
#   runtime.devices                  how many GPUs
#
# DVC tracks and overrides only the keys that are written here, so keep them all.
# A {...} on one line holds rarely used settings at their defaults.
"""
FOLDED = {
    "pixels",
    "masking",
    "classifier",
    "text_tower",
    "pooling",
    "streaming",
    "ray",
    "decoding",
}
"""Sections that take one line while they are at their defaults."""
_GROUPS = {
    "Config": {
        "": "data train optimizer model images evaluate promotion registry runtime start_from"
    },
    "DataConfig": {
        "": "path validation_share shrink_to",
        "Only if `capsight inspect` reads it wrongly": "format files images encoding image_column "
        "caption_column label_column split_column sheet",
        "Unusable images": "max_skipped_share skip_unreachable",
        "Special data": "labels classes code_captions pixels",
    },
    "TrainConfig": {
        "": "steps epochs batch_size seed",
        "Memory and speed": "micro_batch_size precision recompute loss_chunk_size compile "
        "cuda_graphs cudnn_benchmark",
        "Which weights are kept": "checks interpolation checkpoint_every keep_optimizer",
        "Captions and the order of the data": "captions_per_image single_caption token_term "
        "parallel_share percentage pooling streaming",
        "GPUs": "deterministic cudnn_deterministic sync_batch_norm",
    },
    "OptimizerConfig": {
        "": "name lr backbone_lr weight_decay schedule",
        "Less common": "transformer_lr clip_norm average_decay no_decay double_rate momentum beta2 "
        "nesterov dampening muon_max_side lookahead",
    },
    "ModelConfig": {
        "": "objective backbone head label_smoothing",
        "Other objectives": "contrastive masking classifier",
    },
    "BackboneConfig": {
        "": "name pretrained frozen trained_blocks lora_rank revision folder sha256"
    },
    "ImagesConfig": {
        "": "resolution train_transforms eval_transforms min_crop_area",
        "Less common": "resize_to crop_padding statistics start_resolution rise_share "
        "decode_on_device",
    },
    "RuntimeConfig": {
        "": "device devices workers time_limit_minutes",
        "Logging and evaluation": "experiment log_every validate_every eval_batch_size "
        "test_batch_size peak_tflops",
        "Disk and memory": "cache feature_cache_gb resume",
        "Clusters": "shard_optimizer rank_timeout_minutes ray streaming",
    },
}


def laid_out(section: type[BaseModel]) -> Iterator[tuple[str, str]]:
    """Each key, with the heading that comes before it, if any."""
    groups = {heading: keys.split() for heading, keys in _GROUPS.get(section.__name__, {}).items()}
    listed = {key for keys in groups.values() for key in keys}
    groups.setdefault("", []).extend(key for key in section.model_fields if key not in listed)
    for heading, keys in groups.items():
        for place, key in enumerate(keys):
            yield key, "" if place else heading
