"""Validation loss and caption quality, from one pass of the backbone."""

from statistics import fmean
from typing import NamedTuple

import torch

from capsight.bundle import Bundle
from capsight.config.schema import DecodingConfig
from capsight.data.shards import Shards
from capsight.evaluation.cider import cider_d, scoring_words
from capsight.models.decoding import beam_search
from capsight.training.image_pass import ImagePass
from capsight.training.validation import ValidationLoss


class Prediction(NamedTuple):
    image: str
    caption: str
    references: list[str]


@torch.no_grad()
def evaluate_captions(
    bundle: Bundle, shards: Shards, decoding: DecodingConfig, image_pass: ImagePass
) -> tuple[dict[str, float], list[Prediction]]:
    network, tokenizer = bundle.network.place(image_pass.device).eval(), bundle.tokenizer
    loss, predictions = ValidationLoss(bundle, shards), []
    for rows, images in image_pass.batches(shards.image, len(shards)):
        feature_map = network.backbone(images)
        loss.add(rows, feature_map)
        decoded = beam_search(
            network.textual, feature_map, decoding.beam_size, network.architecture.max_length
        )
        predictions += [
            Prediction(
                shards.value(row, "key"), tokenizer.decode(tokens), shards.value(row, "captions")
            )
            for row, (tokens, _) in zip(rows, decoded, strict=True)
        ]

    candidates = [scoring_words(prediction.caption) for prediction in predictions]
    references = [
        [scoring_words(tokenizer.normalize(text)) for text in prediction.references]
        for prediction in predictions
    ]
    scores = {
        "cider_d": cider_d(candidates, references),
        "exact_match": fmean(c in texts for c, texts in zip(candidates, references, strict=True)),
    }
    return loss.result() | scores, predictions
