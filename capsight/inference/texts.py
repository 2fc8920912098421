"""Texts and class names: their checks, and their embeddings."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from capsight.errors import CapsightError, printable
from capsight.inference.bundle import Bundle
from capsight.inference.feature_cache import FeatureCache
from capsight.inference.features import text_features
from capsight.utils.batching import batched
from capsight.utils.charsets import valid_text
from capsight.utils.limits import MAX_CAPTION_CHARACTERS

_TEXTS_AT_A_TIME = 256


def checked_texts(given: str | Iterable[str], what: str = "text") -> list[str]:
    texts = (
        [given]
        if isinstance(given, str | bytes) or not isinstance(given, Iterable)
        else list(given)
    )
    for number, text in enumerate(texts, start=1):
        if not isinstance(text, str):
            raise CapsightError(f"{what} {number} is a {type(text).__name__}. Give strings.")
        if not text.strip():
            raise CapsightError(f"{what} {number} is empty. Give it some words, or leave it out.")
    # No tower reads this far, and tokenizing the rest could take minutes.
    return [valid_text(text[:MAX_CAPTION_CHARACTERS]).strip() for text in texts]


def cut_texts(bundle: Bundle, texts: Sequence[str], what: str = "texts") -> str:
    """A warning that counts those that are too long for the model, if any are."""
    lengths, limit = bundle.family.token_counts(texts)
    if count := sum(length > limit for length in lengths):
        return (
            f"{count:,} of {len(texts):,} {what} exceeded the model's limit of {limit} tokens. "
            "The rest of each is not read."
        )
    return ""


@torch.no_grad()
def text_embeddings(bundle: Bundle, texts: Sequence[str], cache: FeatureCache) -> Tensor:
    """Equal texts get equal rows. The network is on its device, and in evaluation mode."""
    family, tower = bundle.family, bundle.network.towers.text
    family.require("encode_text")
    places = {text: place for place, text in enumerate(dict.fromkeys(texts))}
    cached = text_features(cache, bundle.network, places) if tower else None
    rows = [torch.empty(0, family.embedding_size)]
    for chunk in batched(places, _TEXTS_AT_A_TIME):
        rows.append(family.encode_text(chunk, cached.of(chunk) if cached else None).cpu())
    return torch.cat(rows)[[places[text] for text in texts]]


def prompts(labels: Sequence[str], templates: Sequence[str]) -> list[str]:
    """Each label in each template."""
    if not templates or (odd := [template for template in templates if "{}" not in template]):
        cause = (
            f"{printable(odd[0])!r} has no place for the label" if templates else "none is given"
        )
        raise CapsightError(f"Templates: {cause}. Give one such as 'a photo of a {{}}.'")
    return [
        template.replace("{}", label.replace("_", " "))
        for label in labels
        for template in templates
    ]


def class_embeddings(prompt_embeddings: Tensor, labels: int) -> Tensor:
    """Each label's mean over its templates, as CLIP takes it."""
    return normalize(prompt_embeddings.unflatten(0, (labels, -1)).mean(dim=1))
