"""What a run takes from outside the pipeline: a model to start from, or a tokenizer."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from capsight.config.schema import Config, Pinned
from capsight.data.text.tokenizer import Tokenizer, train_tokenizer
from capsight.errors import CapsightError
from capsight.utils.files import file_digest

if TYPE_CHECKING:
    from capsight.inference.bundle import Bundle


def open_start(start: Pinned) -> Bundle:
    # Only here, so that the early stages seldom wait for torch.
    from capsight.tracking.model_uri import open_with_digest

    bundle, digest = open_with_digest(start.path)
    _check_pin("start_from", start, digest)
    return bundle


def choose_tokenizer(config: Config, captions: Iterable[str]) -> Tokenizer:
    if config.start_from:
        start = open_start(config.start_from)
        if start.tokenizer and not config.start_from.backbone_only:
            return start.tokenizer
    if reuse := config.vocabulary.reuse:
        _check_pin("vocabulary.reuse", reuse, file_digest(Path(reuse.path)))
        return Tokenizer.from_model_file(Path(reuse.path), config.vocabulary.strip_accents)
    return train_tokenizer(captions, config.vocabulary)


def _check_pin(key: str, pinned: Pinned, digest: str) -> None:
    if pinned.sha256 != digest:
        raise CapsightError(
            f"params.yaml: {key}.sha256 is not the digest of {pinned.path}. "
            f"If that is the one you mean, set {key}.sha256 to {digest}."
        )
