"""The cosine below which an image is taken to be unrelated to a text, from validation data.

A single word is the hardest real query: it scores far below a whole caption. So the cutoff is set
by the captions' commonest words, each with the best of the images that it describes.
"""

import re
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch

from capsight.evaluation.context import EvalContext, Part
from capsight.evaluation.features import embedding_batches
from capsight.inference.bundle import Bundle
from capsight.inference.sample_texts import SHORT_TEXTS
from capsight.inference.texts import text_embeddings

_FEWEST_IMAGES, _STEP_LIMIT, _WORDS = 20, 16, 100
_WORDS_WITHOUT_A_SUBJECT = 0.4
"""The share of common words, such as "with" and brand names, that may fall below the cutoff."""
_CAPTIONS_LOST = 0.05
"""The most captions that may fall below it with their own image."""
_UNRELATED = 0.75
"""The share of some texts on all subjects that are taken to describe none of the images."""


@torch.no_grad()
def text_cutoff(bundle: Bundle, prepared: Path, context: EvalContext) -> float | None:
    """The cutoff, or None for a model that reads no text, or with too few images."""
    part = Part.of(prepared, ["val"], _STEP_LIMIT)
    if bundle.family.lacks("encode_text") or len(part.rows) < _FEWEST_IMAGES:
        return None
    captions = [part.shards.value(row, "captions") for row in part.rows]
    described = defaultdict[str, list[int]](list)
    for place, texts in enumerate(captions):
        for word in dict.fromkeys(re.findall(r"\w{3,}", " ".join(texts).lower())):
            described[word].append(place)
    words = sorted(described, key=lambda word: -len(described[word]))[:_WORDS]
    images = torch.cat(list(embedding_batches(bundle, part, context)))
    firsts = text_embeddings(bundle, [texts[0] for texts in captions], context.features)
    bounds = [np.quantile((firsts * images).sum(dim=1), _CAPTIONS_LOST)]
    if words:
        scores = text_embeddings(bundle, words, context.features) @ images.T
        best = [row[described[word]].max() for word, row in zip(words, scores, strict=True)]
        bounds.append(np.quantile(best, _WORDS_WITHOUT_A_SUBJECT))
    general = text_embeddings(bundle, SHORT_TEXTS, context.features) @ images.T
    unrelated = np.quantile(general.amax(dim=1), _UNRELATED)
    # Training has raised those words' scores, but not those of the words that it never saw.
    return round(float(min(*bounds, (min(bounds) + unrelated) / 2)), 3)
