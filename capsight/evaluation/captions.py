"""Validation loss and caption quality, from one pass of the backbone."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from capsight.bundle import Bundle
from capsight.config.schema import DecodingConfig
from capsight.data.shards import Shards
from capsight.evaluation.cider import cider_d, scoring_words
from capsight.inference import write_captions
from capsight.models.targets import Annotation, make_targets
from capsight.training.image_pass import ImagePass
from capsight.training.validation import ValidationLoss, annotations

_LABELS_SHOWN = 3


class Prediction(NamedTuple):
    image: str
    caption: str
    references: list[str]


@torch.no_grad()
def evaluate_captions(
    bundle: Bundle, shards: Shards, decoding: DecodingConfig, image_pass: ImagePass
) -> tuple[dict[str, float], list[Prediction]]:
    """A model that writes no captions gets its loss, and its predictions in words."""
    network = bundle.network.place(image_pass.device).eval()
    writes_captions = network.architecture.model.writes_captions
    loss, texts = ValidationLoss(bundle, shards), []
    for rows, images in image_pass.batches(shards.image, range(len(shards))):
        feature_map = network.backbone(images)
        loss.add(rows, feature_map)
        if writes_captions:
            decoded = write_captions(bundle, images, feature_map, decoding)
            texts += [bundle.require_tokenizer().decode(tokens) for tokens, _ in decoded]
        else:
            notes = [annotations(bundle, shards, row)[0] for row in rows]
            texts += _other_predictions(bundle, feature_map, notes)
    predictions = [
        Prediction(shards.value(row, "key"), text, shards.value(row, "captions"))
        for row, text in enumerate(texts)
    ]
    return loss.result() | (_scores(bundle, predictions) if writes_captions else {}), predictions


def _scores(bundle: Bundle, predictions: Sequence[Prediction]) -> dict[str, float]:
    normalize = bundle.require_tokenizer().normalize
    candidates = [scoring_words(prediction.caption) for prediction in predictions]
    references = [[scoring_words(normalize(text)) for text in p.references] for p in predictions]
    return {
        "cider_d": cider_d(candidates, references),
        "exact_match": fmean(c in texts for c, texts in zip(candidates, references, strict=True)),
    }


def _other_predictions(
    bundle: Bundle, feature_map: Tensor, notes: Sequence[Annotation]
) -> list[str]:
    """A classifier's likeliest labels, or a masked caption filled in again."""
    architecture = bundle.network.architecture
    targets = make_targets(architecture, notes).to(feature_map.device)
    (logits,) = bundle.network.logits(feature_map, targets).values()
    if architecture.model.classifies:
        name = bundle.classes.__getitem__ if bundle.classes else bundle.require_tokenizer().piece
        likeliest = logits.topk(min(_LABELS_SHOWN, logits.shape[1])).indices.tolist()
        return [", ".join(name(label).strip() for label in labels) for labels in likeliest]
    assert targets.scored is not None
    filled = targets.inputs[0].index_copy(0, targets.scored, logits.argmax(dim=1))
    captions = filled.split([len(note.tokens) for note in notes])
    return [bundle.require_tokenizer().decode(tokens.tolist()) for tokens in captions]
