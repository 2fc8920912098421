"""A model family: what a trained model can do for its users."""

from __future__ import annotations

import sys
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from torch import Tensor

from capsight.errors import CapsightError

if TYPE_CHECKING:
    from capsight.config.sections.tasks import DecodingConfig
    from capsight.data.text.tokenizer import Tokenizer
    from capsight.models.backbones.base import Features
    from capsight.models.network import Network
    from capsight.models.tagging import TagHead

Method = Literal["encode_text", "generate", "classify"]
_MISSING: dict[Method, tuple[str, str]] = {
    "generate": ("it writes no captions", "It can embed images."),
    "encode_text": (
        "it cannot compare images with text",
        "Train one that can with `capsight init --preset search`, or search by image.",
    ),
    "classify": ("it was not trained on classes", "Name some, as in --labels cat,dog."),
}


class MissingMethodError(CapsightError):
    """The model's family lacks this method. Work that is optional passes over it."""


class Annotation(NamedTuple):
    """One caption of an image, or its labels."""

    tokens: Sequence[int]
    """The caption's token ids. Empty for a model without a vocabulary."""
    labels: Sequence[int]
    seed: Sequence[int]
    """The seed for whatever the objective draws: `numpy.random.default_rng(seed)`."""
    text: str = ""
    """The caption as it was written."""
    text_features: Tensor | None = None
    """A frozen text tower's output for the caption, if that is cached."""
    is_short_query: bool = False
    """Whether it is a word or a column's value, which `train.short_queries` adds."""


Annotations = Sequence[Sequence[Annotation]]
"""Annotations for a batch, one list per image."""


class Generated(NamedTuple):
    """A caption that a model wrote."""

    text: str
    log_prob: float
    tokens: list[int]


class ImageTowerExport(NamedTuple):
    """The image side of a Hugging Face export, which is the same for every family."""

    save: Callable[[Path], dict[str, Any]]
    """Writes the tower into a folder, and returns the class and options that load it."""
    arguments: dict[str, bool]
    """Arguments that the tower needs at this model's resolution."""
    processor: dict[str, Any]
    """Arguments of its image processor."""


class TextGraph(Protocol):
    """A text encoder as a torch module that takes only tensors, so that ONNX can trace it."""

    def inputs(self, texts: Sequence[str]) -> dict[str, Tensor]: ...

    def save_tokenizer(self, folder: Path) -> dict[str, Any]:
        """Returns a description of how to call the tokenizer."""


class Family:
    """A trained model's methods. This base is a backbone, which only embeds images.

    A family overrides whichever of `encode_text`, `generate` and `classify` it has. Its
    objectives name it in `Objective.family`.
    """

    def __init__(
        self, network: Network, tokenizer: Tokenizer | None, classes: Sequence[str]
    ) -> None:
        self.network, self._tokenizer, self.classes = network, tokenizer, classes

    @property
    def embedding_size(self) -> int:
        return self.network.pooled_size

    @property
    def logit_scale(self) -> float:
        """The factor from an image's cosine with a text to a logit."""
        return 1.0

    def encode_image(self, pooled: Tensor) -> Tensor:
        """Embeddings, from the backbone's pooled features."""
        return pooled

    def encode_text(self, texts: Sequence[str], cached: Tensor | None = None) -> Tensor:
        """Unit vectors in the space of `encode_image`. `cached` is a text tower's output."""
        raise self._missing("encode_text")

    def generate(
        self, feature_map: Tensor, images: Tensor, decoding: DecodingConfig
    ) -> list[Generated]:
        """A caption for each image."""
        raise self._missing("generate")

    def classify(self, pooled: Tensor) -> Tensor:
        """Logits, a column for each of `classes`."""
        raise self._missing("classify")

    def label_columns(self, pooled: Tensor) -> dict[str, Any]:
        """Each image's `label`, its `score`, and the `scores` of all classes."""
        return likeliest_labels(self.classify(pooled).cpu(), self.classes)

    def tag_head(self) -> TagHead | None:
        """The head that the task `tags` scores, if the family has one."""
        return None

    def calibrate(self, validation: Callable[[], tuple[Tensor, Sequence[Sequence[int]]]]) -> None:
        """Runs after training. `validation` gives that split's pooled features and labels."""

    def attention(self, feature_map: Tensor, caption: Generated) -> list[tuple[str, Tensor]]:
        """Each word of a generated caption, with a map of where the model looked."""
        raise self._missing("generate")

    def likelihood_scorer(self, captions: Sequence[Annotation]) -> Callable[[Tensor], Tensor]:
        """A function from one image's feature map to the log-likelihood of each caption."""
        raise self._missing("generate")

    def check_decoding(self, decoding: DecodingConfig) -> None:
        """Raises what `generate` would, before any image is read."""
        self.require("generate")

    def describe(
        self, features: Features, images: Tensor, annotations: Annotations, decoding: DecodingConfig
    ) -> list[str]:
        """The model's prediction for each image in words, for the page of samples."""

        def as_text(ids: Sequence[int]) -> str:
            return self._tokenizer.decode(ids) if self._tokenizer else self.classes[ids[0]]

        return self.network.objective.describe(self.network, features, annotations, as_text)

    def text_graph(self) -> TextGraph | None:
        """The text side of an ONNX export, if the family has one."""
        return None

    def export_to_hub(self, folder: Path, image_tower: ImageTowerExport) -> tuple[str, str] | None:
        """Writes more than the backbone, if it can. Returns the hub's task and a usage example."""
        return None

    @classmethod
    def offers(cls, method: Method) -> bool:
        return getattr(cls, method) is not getattr(Family, method)

    def lacks(self, method: Method) -> str:
        """Why the method cannot be called, or an empty string if it can."""
        return "" if self.offers(method) else _MISSING[method][0]

    def require(self, method: Method) -> None:
        if not self.offers(method):
            raise self._missing(method)

    def _missing(self, method: Method) -> CapsightError:
        objective, (lack, remedy) = self.network.architecture.model.objective, _MISSING[method]
        kind = f"was trained by {objective}" if self.network.has_head else "is a backbone alone"
        return MissingMethodError(f"This model {kind}, so {lack}. {remedy}")

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise CapsightError(
                "This model has no tokenizer. Import its checkpoint again, with --tokenizer."
            )
        return self._tokenizer

    def normalized(self, caption: str) -> str:
        """A reference caption as this model would write it, so that spelling costs no score."""
        return self._tokenizer.normalize(caption) if self._tokenizer else caption

    def token_counts(self, texts: Sequence[str]) -> tuple[list[int], int]:
        """Each text's length in tokens before it is cut, and the length that it is cut to."""
        if not self._tokenizer:
            return [], 0
        counts = [len(self._tokenizer.encode(text, sys.maxsize)) for text in texts]
        return counts, self.network.architecture.max_length

    def annotations(
        self, captions: Sequence[str], labels: Sequence[int], row: int
    ) -> list[Annotation]:
        """The annotations that an image is scored on, seeded so that any two runs compare."""
        if self.network.objective.uses_labels:
            return [Annotation([], labels, (row,))]
        return [Annotation(self._ids(text), [], (row, n), text) for n, text in enumerate(captions)]

    def _ids(self, text: str) -> list[int]:
        architecture = self.network.architecture
        if not self.network.objective.needs_vocabulary(architecture.model):
            return []
        return self.tokenizer.encode(text, architecture.max_length)

    def head_mismatch(self, kind: str, classes: Sequence[str]) -> str:
        """Why the head has no loss on data of this kind and these classes, if it has none."""
        network, objective = self.network, self.network.objective
        if network.has_head and objective.uses_labels:
            return "" if tuple(self.classes) == tuple(classes) else "it predicts other labels"
        has_words = self._tokenizer or not objective.needs_vocabulary(network.architecture.model)
        if not (network.has_head and has_words):
            return "it has no text head, or no tokenizer"
        return "" if kind == "captions" else "the data has no captions"


def sampling_seed(image: Tensor, decoding: DecodingConfig) -> int:
    """A seed from the pixels, so that an image gets the same sample in any batch."""
    return zlib.crc32(image.cpu().numpy().tobytes(), decoding.seed)


def checked_prompt(tokens: list[int], room: int) -> list[int]:
    if len(tokens) > room:
        raise CapsightError(
            f"The prompt has {len(tokens)} tokens, and a caption holds {room}. Shorten it."
        )
    return tokens


def likeliest_labels(logits: Tensor, names: Sequence[str]) -> dict[str, Any]:
    probabilities = logits.softmax(dim=1)
    best, classes = probabilities.max(dim=1)
    return {
        "label": [names[number] for number in classes.tolist()],
        "score": best.tolist(),
        "scores": [dict(zip(names, row, strict=True)) for row in probabilities.tolist()],
    }
