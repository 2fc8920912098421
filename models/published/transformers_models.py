"""Loads and stores the models of `transformers`, which is slow to import and so imported late.

A bundle keeps them in that library's own format: it renames its modules between releases, and only
its loader follows that. No code from the hub is run.
"""

import copy
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch

from capsight.errors import CapsightError, error_line
from capsight.models.published.sources import WeightsSource
from capsight.utils.process import without_logging

PAIRS = ("clip", "siglip")
_TOWER_CLASSES = {
    "clip_vision_model": "CLIPVisionModelWithProjection",
    "clip_text_model": "CLIPTextModelWithProjection",
    "siglip_vision_model": "SiglipVisionModel",
    "siglip_text_model": "SiglipTextModel",
}


class Repository(NamedTuple):
    """The arguments of `from_pretrained`."""

    place: str
    options: dict[str, Any]

    @classmethod
    def of(cls, source: WeightsSource) -> "Repository":
        if source.folder:
            return cls(str(source.folder), {})
        return cls(str(source.repository), {"revision": source.tower.revision})

    def load(self, kind: str, **options: Any) -> Any:
        with library() as transformers:
            return getattr(transformers, kind).from_pretrained(
                self.place, trust_remote_code=False, **self.options, **options
            )

    def tower(
        self, side: Literal["vision", "text"], with_weights: bool = True, **options: Any
    ) -> Any:
        """The model, or that side of an image-text pair. In fp32, whatever it is stored in."""
        config = whole = self.load("AutoConfig")
        if whole.model_type in PAIRS:
            config = getattr(whole, f"{side}_config")
            if hasattr(whole, "projection_dim"):
                config.projection_dim = whole.projection_dim
        kind = _TOWER_CLASSES.get(config.model_type, "AutoModel")
        if not with_weights:
            with library() as transformers:
                model_class = getattr(transformers, kind)
                return getattr(model_class, "from_config", model_class)(config)
        model, outcome = self.load(
            kind, config=config, dtype=torch.float32, output_loading_info=True, **options
        )
        missing = sorted(outcome["missing_keys"])
        if others := [name for name in missing if not name.startswith("pooler.")]:
            raise CapsightError(f"{self.place} has no weights for {others[0]}. Give another model.")
        if missing:
            model.pooler = None  # A classifier's checkpoint has none, and it would stay random.
        return model


@contextmanager
def stored(folder: Path) -> Iterator[Repository]:
    """A tower in a bundle."""
    try:
        if not folder.is_dir():  # Its name would be looked for on the hub.
            raise FileNotFoundError("it is missing")
        yield Repository(str(folder), {"local_files_only": True})
    except CapsightError:
        raise
    except Exception as error:  # The library lets its readers' exceptions through.
        cause = error_line(error)
        raise CapsightError(f"{folder}: unreadable tower ({cause}). Fetch it again.") from error


def save(folder: Path, *parts: Any) -> None:
    with library():
        for part in parts:
            part.save_pretrained(folder)


def preprocessing(tokenizer: Any, prompt: str, lower_case: bool) -> Any:
    """A tokenizer that first puts the prompt before a text, and lower-cases the whole.

    It has the generic class: a model's own class would drop these steps when it is loaded again.
    """
    from tokenizers import normalizers

    if not hasattr(tokenizer, "backend_tokenizer"):
        raise CapsightError(
            f"{tokenizer.name_or_path} needs a prompt or lower case, which its "
            f"{type(tokenizer).__name__} cannot store. Give a model that has a tokenizer.json."
        )
    backend = copy.deepcopy(tokenizer.backend_tokenizer)
    steps = [normalizers.Prepend(prompt)] * bool(prompt) + [normalizers.Lowercase()] * lower_case
    if backend.normalizer is not None:
        steps.append(backend.normalizer)
    backend.normalizer = normalizers.Sequence(steps)
    kept = ("model_max_length", "model_input_names", "padding_side", "truncation_side")
    with library() as transformers:
        return transformers.PreTrainedTokenizerFast(
            tokenizer_object=backend,
            **tokenizer.special_tokens_map,
            **{name: getattr(tokenizer, name) for name in kept},
        )


def with_random_weights(model: Any) -> Any:
    with library():
        fresh = type(model)(copy.deepcopy(model.config))
    if getattr(model, "pooler", True) is None:
        fresh.pooler = None
    return fresh


@contextmanager
def library() -> Iterator[Any]:
    """Yields transformers, silenced, and keeps the caller's random state."""
    import transformers

    had_bars = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        with without_logging(), torch.random.fork_rng(devices=[]):
            yield transformers
    finally:
        if had_bars:
            transformers.logging.enable_progress_bar()


def loading_options(model: Any) -> dict[str, Any]:
    """The class of transformers that loads this model again, and that class's options."""
    can_pool = "add_pooling_layer" in inspect.signature(type(model).__init__).parameters
    # Else a random pooler would be added to a model that has none.
    options = (
        {"add_pooling_layer": False} if can_pool and getattr(model, "pooler", None) is None else {}
    )
    return {"class": type(model).__name__, "options": options}
