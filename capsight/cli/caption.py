"""`capsight caption`."""

import json
from argparse import Namespace
from pathlib import Path

from capsight.cli.image_arguments import image_paths
from capsight.inference.model import decoding_config, see, write_captions
from capsight.models.hardware import choose_hardware
from capsight.models.text.attention_maps import attention_maps
from capsight.reporting.attention import draw_attention, maps_by_word
from capsight.tracking.model_uri import open_bundle

_BATCH_SIZE = 32


def run(arguments: Namespace) -> None:
    paths = image_paths(arguments.images)
    options = ("beam_size", "nucleus_size", "seed", "prompt", "max_steps")
    decoding = decoding_config(**{name: getattr(arguments, name) for name in options})
    bundle, device = open_bundle(arguments.model), choose_hardware(arguments.device).device
    head, tokenizer = bundle.network.place(device).captioner, bundle.require_tokenizer()

    results: list[dict[str, str | float]] = []
    for crops, images, feature_maps in see(bundle, paths, _BATCH_SIZE, device):
        decoded = write_captions(bundle, images, feature_maps, decoding)
        for crop, feature_map, (tokens, log_prob) in zip(crops, feature_maps, decoded, strict=True):
            path, text = paths[len(results)], tokenizer.decode(tokens)
            results.append({"image": str(path), "caption": text, "log_prob": log_prob})
            if arguments.attention:
                # Numbered, because images from two folders may share a name.
                picture = Path(arguments.attention) / f"{len(results):04}-{path.stem}.png"
                picture.parent.mkdir(parents=True, exist_ok=True)
                pieces = [tokenizer.piece(token) for token in tokens]
                words = maps_by_word(pieces, attention_maps(head, feature_map, tokens))
                draw_attention(crop, text, words).save(picture)
                results[-1]["attention"] = str(picture)
            if not arguments.json:
                print(f"{path}\t{text}", flush=True)
    if arguments.json:
        print(json.dumps(results, indent=2))
