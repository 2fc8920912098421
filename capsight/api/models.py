"""Captions with attention maps, and importing weights."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from capsight.config.loading import file_overrides
from capsight.errors import CapsightError
from capsight.inference.bundle import Bundle
from capsight.inference.model import decoding_config, encode_images, write_captions
from capsight.models.hardware import choose_hardware
from capsight.models.virtex.attention_maps import attention_maps
from capsight.reporting.attention import draw_attention, maps_by_word
from capsight.utils.terminal import report

_BATCH_SIZE = 32


def caption_files(
    bundle: Bundle, paths: Sequence[Path], device: str, attention: Path | None, **options: Any
) -> Iterator[dict[str, Any]]:
    decoding, on = decoding_config(**options), choose_hardware(device).device
    head, tokenizer = bundle.network.place(on).captioner, bundle.require_tokenizer()
    numbered = enumerate(paths, start=1)
    for batch in encode_images(bundle, paths, _BATCH_SIZE, on):
        captions = write_captions(bundle, batch, decoding)
        for crop, one_map, (tokens, log_prob) in zip(
            batch.crops, batch.features.map, captions, strict=True
        ):
            (number, path), text = next(numbered), tokenizer.decode(tokens)
            result = {"image": str(path), "caption": text, "log_prob": log_prob}
            if attention:
                attention.mkdir(parents=True, exist_ok=True)
                # Numbered, because images from two folders may share a name.
                result["attention"] = picture = str(attention / f"{number:04}-{path.stem}.png")
                pieces = [tokenizer.piece(token) for token in tokens]
                words = maps_by_word(pieces, attention_maps(head, one_map, tokens))
                draw_attention(crop, text, words).save(picture)
            yield result


def import_weights(
    checkpoint: Path,
    out: Path,
    config: Path | None,
    overrides: dict[str, Any],
    tokenizer: Path | None,
) -> dict[str, Any]:
    from capsight.inference.convert.importers import import_checkpoint

    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise CapsightError(f"{out} exists and is not an empty folder. Give another --out.")
    settings = file_overrides(config) if config else None
    bundle = import_checkpoint(checkpoint, settings, overrides, tokenizer, report)
    bundle.save(out)
    network = bundle.network
    return {
        "out": str(out),
        "backbone": network.architecture.model.backbone.name,
        "objective": network.architecture.model.objective if network.has_head else None,
        "parameters": sum(parameter.numel() for parameter in network.parameters()),
    }
