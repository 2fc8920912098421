"""Images, texts and class names as unit vectors in one space."""

import operator
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import normalize

from capsight.data.text.normalization import valid_text
from capsight.errors import CapsightError, printable
from capsight.inference.bundle import Bundle
from capsight.inference.feature_cache import FeatureCache
from capsight.inference.features import text_features
from capsight.models.dual_encoder.objectives import Contrastive, Texts
from capsight.models.hardware import to_device
from capsight.models.objective import Annotation
from capsight.utils.limits import MAX_CAPTION_CHARACTERS
from capsight.utils.terminal import report

_TEXTS_AT_A_TIME, _PROMPTS_AT_A_TIME = 256, 32
_NO_CACHE = FeatureCache(None, 0, report)


class Classified(NamedTuple):
    label: str
    scores: dict[str, float]
    """Each label's probability, among those given."""


def check_readable(bundle: Bundle, texts: Sequence[str], warn: Callable[[str], None]) -> None:
    network = bundle.network
    if not network.embeds_text:
        objective = network.architecture.model.objective
        kind = f"was trained by {objective}" if network.has_head else "is a backbone alone"
        raise CapsightError(
            f"This model {kind}, so it cannot compare images with text. Train one that can with "
            "`capsight init --preset search`, or search by image."
        )
    if texts and (warning := cut_texts(bundle, texts)):
        warn(warning)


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
    if tower := bundle.network.towers.text:
        lengths, limit = tower.lengths(texts), tower.reading.max_length
    else:
        encode, limit = bundle.require_tokenizer().encode, bundle.network.architecture.max_length
        lengths = [len(encode(text, sys.maxsize)) for text in texts]
    if count := sum(length > limit for length in lengths):
        return (
            f"{count:,} of {len(texts):,} {what} exceeded the model's limit of {limit} tokens. "
            "The rest of each is not read."
        )
    return ""


@torch.no_grad()
def image_embeddings(bundle: Bundle, pooled: Tensor) -> Tensor:
    """From pooled features, which a model with no text tower leaves as they are."""
    if not bundle.network.embeds_text:
        return pooled
    head = bundle.network.contrastive
    return head.image(pooled.to(head.log_scale.device)).cpu()


@torch.no_grad()
def text_embeddings(
    bundle: Bundle, texts: Sequence[str], cache: FeatureCache = _NO_CACHE
) -> Tensor:
    """Equal texts get equal rows. The network is on its device, and in evaluation mode."""
    network, objective = bundle.network, cast(Contrastive, bundle.network.objective)
    places = {text: place for place, text in enumerate(dict.fromkeys(texts))}
    distinct, rows = list(places), [torch.empty(0, network.contrastive.width)]
    published = network.towers.text and text_features(cache, network.towers.text, distinct)
    for start in range(0, len(distinct), _TEXTS_AT_A_TIME):
        own = distinct[start : start + _TEXTS_AT_A_TIME]
        if published:
            inputs = Texts(features=published.of(own))
        else:
            encode, limit = bundle.require_tokenizer().encode, network.architecture.max_length
            inputs = objective.texts([Annotation(encode(text, limit), [], ()) for text in own])
        inputs = to_device(inputs, network.contrastive.log_scale.device)
        rows.append(objective.embed_texts(network, inputs).cpu())
    return torch.cat(rows)[[places[text] for text in texts]]


def prompts(labels: Sequence[str], templates: Sequence[str]) -> list[str]:
    """Each label in each template."""
    if not templates or (odd := [own for own in templates if "{}" not in own]):
        cause = (
            f"{printable(odd[0])!r} has no place for the label" if templates else "none is given"
        )
        raise CapsightError(f"Templates: {cause}. Give one such as 'a photo of a {{}}.'")
    return [own.replace("{}", label.replace("_", " ")) for label in labels for own in templates]


def class_embeddings(
    bundle: Bundle, labels: Sequence[str], templates: Sequence[str], cache: FeatureCache = _NO_CACHE
) -> Tensor:
    return _mean_of_templates(
        text_embeddings(bundle, prompts(labels, templates), cache), len(labels)
    )


def _mean_of_templates(rows: Tensor, labels: int) -> Tensor:
    """As CLIP takes it."""
    return normalize(rows.unflatten(0, (labels, -1)).mean(dim=1))


def classifier(
    bundle: Bundle,
    labels: Iterable[str],
    templates: str | Sequence[str],
    warn: Callable[[str], None],
    in_turn: Callable[..., Any] = operator.call,
) -> Callable[[NDArray[np.float32]], list[Classified]]:
    """From images' embeddings to their labels. A server passes each use of the model `in_turn`."""
    templates = checked_texts(templates, "template")
    if len(names := list(dict.fromkeys(checked_texts(labels, "label")))) < 2:
        raise CapsightError(
            "There is nothing to choose between. Give two or more labels, as in cat,dog."
        )
    texts = prompts(names, templates)
    in_turn(check_readable, bundle, texts, warn)
    starts = range(0, len(texts), _PROMPTS_AT_A_TIME)
    rows = [in_turn(text_embeddings, bundle, texts[at : at + _PROMPTS_AT_A_TIME]) for at in starts]
    scale = bundle.network.contrastive.log_scale.exp().item()
    classes = _mean_of_templates(torch.cat(rows), len(names)) * scale

    def classify(embeddings: NDArray[np.float32]) -> list[Classified]:
        logits = torch.from_numpy(embeddings).reshape(-1, classes.shape[1]) @ classes.T
        return [
            Classified(names[int(own.argmax())], dict(zip(names, own.tolist(), strict=True)))
            for own in logits.softmax(dim=1)
        ]

    return classify
