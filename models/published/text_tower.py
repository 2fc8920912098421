"""A published text tower: a sentence encoder, or the text half of a CLIP or a SigLIP."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from torch import Tensor, nn

from capsight.config.base import Section
from capsight.errors import CapsightError
from capsight.models.hardware import to_device
from capsight.models.published import transformers_models
from capsight.models.published.sources import TEXT_TOWER, WeightsSource
from capsight.models.published.transformers_models import PAIRS, Repository
from capsight.utils.files import read_json, write_json

_SETTINGS = "reading.json"
_KNOWN_MODULES = ("Transformer", "Pooling", "Normalize")
_POOLINGS = {"pooling_mode_mean_tokens": "mean", "pooling_mode_cls_token": "cls"}


class Reading(Section):
    """How a text becomes one vector."""

    pooling: Literal["own", "mean", "cls"]
    max_length: int
    lower_case: bool = False
    prompt: str = ""
    """Put before every text. The tokenizer applies both settings, so exports have them too."""


class Logits(NamedTuple):
    """What a pair has learnt to make of a cosine."""

    log_scale: float
    bias: float | None


class TextTower(nn.Module):
    """A text encoder that reads plain text, with its publisher's tokenizer."""

    logits: Logits | None = None

    def __init__(self, model: Any, tokenizer: Any, reading: Reading) -> None:
        super().__init__()
        self.model, self._tokenizer, self.reading = model, tokenizer, reading
        if reading.pooling != "own" and hasattr(model, "pooler"):
            model.pooler = None

    @classmethod
    def sentence_encoder(cls, source: WeightsSource, with_weights: bool = True) -> Self:
        repository = Repository.of(source)
        with source.explained():
            model = repository.tower("text", with_weights)
            config = model.config
            if model.main_input_name != "input_ids" or config.is_encoder_decoder:
                raise CapsightError(
                    f"{source.key}.name: {source.tower.name} is a {config.model_type} model, which "
                    "is not a text encoder. Try sentence-transformers/all-MiniLM-L6-v2."
                )
            tokenizer = repository.load("AutoTokenizer")
            longest = min(tokenizer.model_max_length, config.max_position_embeddings)
            if config.model_type.startswith(PAIRS):
                # SigLIP 2 was trained on lower case, which its published tokenizer does not apply.
                pooling: Any = "own"
                prompt, lower_case = "", config.model_type.startswith("siglip")
            else:
                settings = _settings(source, "sentence_bert_config.json")
                longest = settings.get("max_seq_length") or longest
                prompt, lower_case = _prompt(source), bool(settings.get("do_lower_case"))
                pooling = _pooling(source, bool(prompt))
            is_cased = tokenizer.tokenize("A Photo") != tokenizer.tokenize("a photo")
            reading = Reading(
                pooling=pooling,
                max_length=longest,
                lower_case=lower_case and is_cased,
                prompt=prompt,
            )
            if reading.lower_case or prompt:
                tokenizer = transformers_models.preprocessing(tokenizer, prompt, reading.lower_case)
            return cls(model, tokenizer, reading)

    @classmethod
    def partner(cls, backbone: WeightsSource, with_weights: bool = True) -> Self:
        repository = Repository.of(backbone)
        with backbone.explained():
            if not is_pair(backbone):
                raise CapsightError(
                    f"{TEXT_TOWER}.name is paired, but {backbone.tower.name} is no CLIP or SigLIP "
                    "of transformers. Name a sentence encoder there, as search_small does."
                )
            tower = cls.sentence_encoder(backbone, with_weights)
            if with_weights:
                pair = repository.load("AutoModel")
                bias = pair.logit_bias.item() if hasattr(pair, "logit_bias") else None
                tower.logits = Logits(pair.logit_scale.item(), bias)
        return tower

    @classmethod
    def load(cls, folder: Path) -> Self:
        with transformers_models.stored(folder) as repository:
            model = repository.tower("text", use_safetensors=True)
        return cls(model, stored_tokenizer(folder), stored_reading(folder))

    def save(self, folder: Path) -> None:
        # A tokenizer stores how it was last called, which would change the bundle's digest.
        self._tokenizer("")
        transformers_models.save(folder, self.model, self._tokenizer)
        write_json(folder / _SETTINGS, self.reading.model_dump(exclude_defaults=True))

    def untrained(self) -> Self:
        model = transformers_models.with_random_weights(self.model)
        return type(self)(model, self._tokenizer, self.reading)

    @property
    def width(self) -> int:
        config = self.model.config
        projected = getattr(config, "projection_dim", None) or getattr(
            config, "projection_size", None
        )
        return projected if self.reading.pooling == "own" and projected else config.hidden_size

    def lengths(self, texts: Sequence[str]) -> list[int]:
        """The texts' lengths in tokens, before any is cut."""
        return list(map(len, self._tokenizer(list(texts), verbose=False)["input_ids"]))

    def forward(self, texts: Sequence[str]) -> Tensor:
        return self.encode(**self.tokenized(texts))

    @property
    def has_fixed_length(self) -> bool:
        """SigLIP pools its last position, and was trained on unmasked padding up to it."""
        return self.model.config.model_type.startswith("siglip")

    @property
    def tokenizing(self) -> dict[str, Any]:
        """The arguments that its tokenizer takes."""
        is_padded = self.has_fixed_length
        return {
            "padding": "max_length" if is_padded else True,
            "truncation": True,
            "max_length": self.reading.max_length,
            "return_attention_mask": not is_padded,
        }

    def tokenized(self, texts: Sequence[str]) -> dict[str, Tensor]:
        return dict(self._tokenizer(list(texts), **self.tokenizing, return_tensors="pt"))

    @property
    def pad_token_id(self) -> int:
        return self._tokenizer.pad_token_id

    def save_tokenizer(self, folder: Path) -> None:
        transformers_models.save(folder, self._tokenizer)

    def encode(self, **inputs: Tensor) -> Tensor:
        inputs = to_device(inputs, self.model.device)
        output = self.model(**inputs)
        if self.reading.pooling == "own":
            return output.get("text_embeds", output.get("pooler_output")).float()
        hidden = output.last_hidden_state.float()
        if self.reading.pooling == "cls":
            return hidden[:, 0]
        is_real = inputs["attention_mask"][:, :, None]
        return (hidden * is_real).sum(dim=1) / is_real.sum(dim=1)


def is_pair(backbone: WeightsSource) -> bool:
    """Whether the backbone is half of a CLIP or a SigLIP of transformers."""
    if backbone.tower.name.startswith("timm/") or not backbone.repository:
        return False
    with backbone.explained():
        return Repository.of(backbone).load("AutoConfig").model_type in PAIRS


def stored_reading(folder: Path) -> Reading:
    with transformers_models.stored(folder):
        return Reading(**read_json(folder / _SETTINGS))


def stored_tokenizer(folder: Path) -> Any:
    with transformers_models.stored(folder) as repository:
        return repository.load("AutoTokenizer")


def _settings(source: WeightsSource, name: str) -> dict[str, Any]:
    return read_json(file) if (file := source.file(name)) else {}


def _prompt(source: WeightsSource) -> str:
    """The model's default prompt, or else its prompt for queries, which is what texts are here."""
    settings = _settings(source, "config_sentence_transformers.json")
    return (settings.get("prompts") or {}).get(settings.get("default_prompt_name") or "query") or ""


def _pooling(source: WeightsSource, has_prompt: bool) -> Any:
    """The pooling as in sentence-transformers: the mean, unless the model names another."""
    listing = source.file("modules.json")
    modules = (
        {module["type"].rpartition(".")[2]: module["path"] for module in read_json(listing)}
        if listing
        else {}
    )
    settings = source.file(f"{modules['Pooling']}/config.json") if "Pooling" in modules else None
    given = read_json(settings) if settings else {"pooling_mode": "mean"}
    modes = [
        _POOLINGS.get(key, value if key == "pooling_mode" else key)
        for key, value in given.items()
        if key.startswith("pooling_mode") and value
    ]
    others = [*(name for name in modules if name not in _KNOWN_MODULES), *modes[1:]]
    if has_prompt and given.get("include_prompt") is False and modes[:1] != ["cls"]:
        others.append("a mean that leaves out its prompt")
    if unknown := others + [mode for mode in modes[:1] if mode not in _POOLINGS.values()]:
        raise CapsightError(
            f"{source.key}.name: {source.tower.name} uses {unknown[0]}. Give a sentence encoder "
            "that ends in the mean of its tokens, or in its class token."
        )
    return modes[0]
