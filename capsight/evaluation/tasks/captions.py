"""Validation loss and caption quality, from one pass of the backbone."""

from collections import Counter
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from statistics import fmean

from capsight.config.sections.tasks import CaptionsTask
from capsight.evaluation.caption_samples import Prediction, spread, write_samples
from capsight.evaluation.context import EvalContext
from capsight.evaluation.evaluator import Baseline, Metrics
from capsight.evaluation.metrics.bootstrap import SampleMean, mean_with_interval
from capsight.evaluation.metrics.text import bleu, cider_d, rouge_l
from capsight.evaluation.metrics.words import scoring_words
from capsight.evaluation.tasks.loss import Batch, Loss
from capsight.inference.bundle import Bundle
from capsight.models.family import Annotations
from capsight.reporting.verdicts import ONE_CAPTION
from capsight.utils.files import write_json

_CAPTIONS_COUNTED, _CAPTIONS_TRIED = 100_000, 8


class Captions(Loss):
    """A model that writes no captions gets its loss, and its predictions in words."""

    def __init__(self, config: CaptionsTask, context: EvalContext) -> None:
        super().__init__(config, context)
        self._decoding = config.decoding
        self._needs_pixels = config.decoding.name == "nucleus_sampling"  # They are its seed.

    def unsuited(self, bundle: Bundle) -> str:
        return bundle.family.head_mismatch(self._part.shards.kind, self._part.shards.classes)

    def baseline(self, bundle: Bundle) -> Baseline:
        if bundle.family.lacks("generate"):
            return super().baseline(bundle)
        normalize, part = bundle.family.normalized, self._part
        references = [
            [scoring_words(normalize(text)) for text in self._references(row)] for row in part.rows
        ]
        seen = islice(self._data.fitted().shards.captions(), _CAPTIONS_COUNTED)
        scores = (
            SampleMean.of(cider_d([scoring_words(text)] * len(references), references))
            for text, _ in Counter(map(normalize, seen)).most_common(_CAPTIONS_TRIED)
        )
        return Baseline(ONE_CAPTION, max(scores, default=0.0))

    def _predict(self, model: Bundle, batch: Batch, annotations: Annotations) -> list[str]:
        return model.family.describe(batch.features, batch.images, annotations, self._decoding)

    def _score(self, model: Bundle, outputs: Sequence[list[str]], folder: Path | None) -> Metrics:
        shards, rows = self._part.shards, self._part.rows
        texts = [text for batch in outputs for text in batch]
        predictions = [
            Prediction(shards.value(row, "key"), text, self._references(row))
            for row, text in zip(rows, texts, strict=True)
        ]
        if folder:
            write_json(folder / "predictions.json", [entry._asdict() for entry in predictions])
            results = [
                {"image_id": shards.id(row), "caption": t}
                for row, t in zip(rows, texts, strict=True)
            ]
            write_json(folder / "coco_results.json", results)
            write_samples(
                [(shards.image(rows[at]), predictions[at]) for at in spread(len(rows))], folder
            )
        return _scores(model, predictions) if model.family.offers("generate") else {}

    def _references(self, row: int) -> list[str]:
        shards = self._part.shards
        labels = [shards.classes[label] for label in shards.value(row, "labels")]
        return shards.value(row, "captions") or labels


def _scores(bundle: Bundle, predictions: Sequence[Prediction]) -> Metrics:
    normalize = bundle.family.normalized
    candidates = [scoring_words(prediction.caption) for prediction in predictions]
    references = [[scoring_words(normalize(text)) for text in p.references] for p in predictions]
    return {
        **mean_with_interval("cider_d", cider_d(candidates, references)),
        **{f"bleu{n}": value for n, value in enumerate(bleu(candidates, references), start=1)},
        **mean_with_interval("rouge_l", list(map(rouge_l, candidates, references))),
        "exact_match": fmean(c in texts for c, texts in zip(candidates, references, strict=True)),
    }
