"""What a run takes from outside the pipeline: a model to start from, or a tokenizer."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from capsight.config.schema import Pinned, StartConfig, VocabularyConfig
from capsight.data.text.tokenizer import Tokenizer, train_tokenizer
from capsight.errors import CapsightError
from capsight.pipeline.paths import WorkspacePaths
from capsight.utils.files import file_digest, folder_digest

if TYPE_CHECKING:
    from capsight.inference.bundle import Bundle


def open_start(paths: WorkspacePaths, start: Pinned) -> Bundle:
    # Only here, so that the early stages seldom wait for torch.
    from capsight.inference.bundle import Bundle
    from capsight.tracking.model_uri import bundle_folder

    bundle = Bundle.load(folder := bundle_folder(start.path, paths.store, paths.root))
    _check_pin("start_from", start, folder_digest(folder))
    return bundle


def choose_tokenizer(
    paths: WorkspacePaths,
    config: VocabularyConfig,
    start: StartConfig | None,
    captions: Iterable[str],
) -> Tokenizer:
    if start and (tokenizer := open_start(paths, start).tokenizer) and not start.backbone_only:
        return tokenizer
    if reuse := config.reuse:
        _check_pin("vocabulary.reuse", reuse, file_digest(paths.root / reuse.path))
        return Tokenizer.from_model_file(paths.root / reuse.path, config.strip_accents)
    return train_tokenizer(captions, config)


def _check_pin(key: str, pinned: Pinned, digest: str) -> None:
    if pinned.sha256 != digest:
        raise CapsightError(
            f"params.yaml: {key}.sha256 is not the digest of {pinned.path}. "
            f"If that is the one you mean, set {key}.sha256 to {digest}."
        )
