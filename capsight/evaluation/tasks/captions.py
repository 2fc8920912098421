"""Validation loss and caption quality, from one pass of the backbone."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from torch import Tensor

from capsight.config.sections.tasks import DecodingConfig
from capsight.evaluation.caption_samples import Prediction, write_samples
from capsight.evaluation.context import EvalContext, Part
from capsight.evaluation.evaluator import Metrics
from capsight.evaluation.metrics.bootstrap import mean_with_interval
from capsight.evaluation.metrics.text import bleu, cider_d, rouge_l
from capsight.evaluation.metrics.words import scoring_words
from capsight.evaluation.tasks.loss import Loss, annotations
from capsight.inference.bundle import Bundle
from capsight.inference.model import write_captions
from capsight.models.targets import Annotation, make_targets
from capsight.utils.files import write_json

_LABELS_SHOWN = 3


class Captions(Loss):
    """A model that writes no captions gets its loss, and its predictions in words."""

    def __init__(self, part: Part, context: EvalContext, decoding: DecodingConfig) -> None:
        super().__init__(part, context)
        self._decoding = decoding

    def unsuited(self, bundle: Bundle) -> str:
        shards = self._part.shards
        if bundle.network.textual and bundle.network.architecture.model.uses_labels:
            return "" if bundle.classes == tuple(shards.classes) else "it predicts other labels"
        if bundle.tokenizer is None:
            return "it has no text head, or no tokenizer"
        return "" if shards.kind == "captions" else "the data has no captions"

    def _predict(
        self, model: Bundle, rows: Sequence[int], images: Tensor, feature_map: Tensor
    ) -> list[str]:
        if model.network.architecture.model.writes_captions:
            decoded = write_captions(model, images, feature_map, self._decoding)
            return [model.require_tokenizer().decode(tokens) for tokens, _ in decoded]
        notes = [annotations(model, self._part.shards, row)[0] for row in rows]
        return _other_predictions(model, feature_map, notes)

    def reduce(self, model: Bundle, outputs: list[list[str]], folder: Path | None) -> Metrics:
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
            write_samples(zip(map(shards.image, rows), predictions, strict=True), folder)
        return (
            _scores(model, predictions) if model.network.architecture.model.writes_captions else {}
        )

    def _references(self, row: int) -> list[str]:
        shards = self._part.shards
        labels = [shards.classes[label] for label in shards.value(row, "labels")]
        return shards.value(row, "captions") or labels


def _scores(bundle: Bundle, predictions: Sequence[Prediction]) -> Metrics:
    normalize = bundle.require_tokenizer().normalize
    candidates = [scoring_words(prediction.caption) for prediction in predictions]
    references = [[scoring_words(normalize(text)) for text in p.references] for p in predictions]
    return {
        **mean_with_interval("cider_d", cider_d(candidates, references)),
        **{f"bleu{n}": value for n, value in enumerate(bleu(candidates, references), start=1)},
        **mean_with_interval("rouge_l", list(map(rouge_l, candidates, references))),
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
