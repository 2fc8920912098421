"""SmolVLM's language model with its tokenizer: the chat prompt, and captions' likelihoods."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from capsight.config.base import Count, Section, Text, setting
from capsight.config.sections.towers import TowerConfig
from capsight.errors import CapsightError, printable
from capsight.models.adaptation import LORA, adapt
from capsight.models.cpu_kernels.onednn_linear import OneDnnLinear
from capsight.models.hardware import to_device
from capsight.models.published import transformers_models
from capsight.models.published.language_model import LanguageModel
from capsight.models.published.sources import WeightsSource
from capsight.models.published.transformers_models import Repository, library
from capsight.models.smolvlm.published import one_tile_processor, whole_model
from capsight.utils.charsets import valid_text

_ROUND_LENGTH = 4
"""Then a batch of 8 has rows in multiples of 32, which spares each linear layer a padded copy."""


class Settings(Section):
    instruction: Text = setting(
        "Give a very short caption of this photo.", "what the model is asked about each image"
    )
    lora_rank: Count | None = setting(16, "rank of the language model's LoRA; null: none")
    max_tokens: Count = setting(64, "tokens per caption")


class ChatDecoder(LanguageModel):
    settings: Settings

    def __init__(self, model: Any, processor: Any) -> None:
        super().__init__()
        self.model, self.processor, self.tokenizer = model, processor, processor.tokenizer
        self.end: int = self.tokenizer.convert_tokens_to_ids(processor.end_of_utterance_token)
        self.reserved_ids = sorted(set(self.tokenizer.get_added_vocab().values()) - {self.end})

    @classmethod
    def fetched(cls, backbone: WeightsSource, with_weights: bool = True) -> Self:
        whole = whole_model(backbone, with_weights)
        config, text = whole.config.text_config, whole.model.text_model
        config.tie_word_embeddings = whole.lm_head.weight is text.get_input_embeddings().weight
        with library() as transformers, torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config)
        model.model, model.lm_head = text, whole.lm_head
        with backbone.explained():
            return cls(model, one_tile_processor(Repository.of(backbone)))

    @classmethod
    def load(cls, folder: Path) -> Self:
        with transformers_models.stored(folder) as repository:
            options = {"dtype": torch.float32, "use_safetensors": True}
            model = repository.load("AutoModelForCausalLM", **options)
            return cls(model, one_tile_processor(repository))

    def save(self, folder: Path) -> None:
        published = {
            name.replace(".base_layer.", "."): weight
            for name, weight in self.model.state_dict().items()
            if LORA not in name
        }
        with library():
            self.model.save_pretrained(folder, state_dict=published)
        # A tokenizer stores how it was last called, which would change the bundle's digest.
        self.tokenizer("")
        transformers_models.save(folder, self.processor)

    def untrained(self) -> Self:
        return type(self)(transformers_models.with_random_weights(self.model), self.processor)

    def adapted(self, settings: Settings) -> Self:
        """The model of `start_from` comes with its LoRA, which is then trained further."""
        named = self.model.named_parameters()
        rank = next((len(weight) for name, weight in named if f"{LORA}A" in name), None)
        if rank and rank != settings.lora_rank:
            raise CapsightError(
                f"model.settings.lora_rank is {settings.lora_rank}, but the starting model's is "
                f"{rank}. Make them agree."
            )
        for token in self.tokenizer.get_added_vocab():
            if token in settings.instruction:
                raise CapsightError(
                    f"model.settings.instruction has {printable(token)}, which this model reserves "
                    "for its chat format. Leave it out."
                )
        self.settings = settings
        vars(self).pop("_around_the_image", None)
        if not rank:
            adapt(self.model, TowerConfig(name="the language model", lora_rank=settings.lora_rank))
        for name, weight in self.model.named_parameters():
            weight.requires_grad_(LORA in name)
        for layer in self.model.modules():
            if type(layer) is nn.Linear:
                layer.__class__ = OneDnnLinear
        return self

    @property
    def chat(self) -> str:
        """The user's turn, in the model's chat format."""
        content = [{"type": "image"}, {"type": "text", "text": self.settings.instruction}]
        turn = {"role": "user", "content": content}
        return self.processor.apply_chat_template([turn], add_generation_prompt=True)

    @cached_property
    def _around_the_image(self) -> tuple[list[int], list[int]]:
        ids = self.processor(text=self.chat, images=Image.new("RGB", (64, 64)))["input_ids"][0]
        image = self.processor.image_token_id
        start = ids.index(image)
        return ids[:start], ids[start + ids.count(image) :]

    def ids(self, text: str) -> list[int]:
        """A caption's tokens, without the end. Whatever looks like a special token stays text."""
        if not (words := " ".join(valid_text(text).split())):
            return []
        options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
        return self.tokenizer(f" {words}", **options)["input_ids"]

    def embedded(self, ids: Sequence[Sequence[int]]) -> Tensor:
        tokens = to_device(torch.tensor(ids, dtype=torch.long), self.model.device)
        return self.model.get_input_embeddings()(tokens)

    def prompts(self, feature_map: Tensor, first_words: Sequence[int] = ()) -> Tensor:
        """(images, tokens, width): the user's turn with each image, up to the caption."""
        before, after = self._around_the_image
        start, end = (
            self.embedded([ids]).expand(len(feature_map), -1, -1)
            for ids in (before, [*after, *first_words])
        )
        return torch.cat([start, feature_map.flatten(2).mT.to(start.dtype), end], dim=1)

    def caption_losses(
        self, prompts: Tensor, captions: Sequence[Sequence[Sequence[int]]], smoothing: float = 0.0
    ) -> list[Tensor]:
        """Each caption's cross-entropy for each token. `captions` has a list for each image.

        An image's captions follow one copy of its prompt, and are masked from each other. The
        prompt is most of the tokens, so five captions cost less than two apart would.
        """
        length, device = prompts.shape[1], prompts.device
        longest = max(sum(len(ids) - 1 for ids in of_image) for of_image in captions)
        longest += -(length + longest) % _ROUND_LENGTH
        inputs = [[self.end] * longest for _ in captions]
        positions = torch.arange(length + longest).repeat(len(captions), 1)
        owners = torch.zeros_like(positions)  # 0 is the prompt, and the padding at the end.
        predicting: list[int] = []
        for image, of_image in enumerate(captions):
            at, row = length, image * (length + longest)
            for number, ids in enumerate(of_image, start=1):
                end = at + len(ids) - 1
                inputs[image][at - length : end - length] = ids[:-1]
                positions[image, at:end] -= at - length
                owners[image, at:end] = number
                predicting += [row + length - 1, *range(row + at, row + end)]
                at = end
        sees = ((owners[:, :, None] == owners[:, None]) | (owners[:, None] == 0)).tril()
        mask = torch.zeros(sees.shape).masked_fill(~sees, -torch.inf)[:, None]
        hidden = self.model.model(
            inputs_embeds=torch.cat([prompts, self.embedded(inputs)], dim=1),
            attention_mask=to_device(mask, device),
            position_ids=to_device(positions, device),
            use_cache=False,
        ).last_hidden_state
        every = [ids for of_image in captions for ids in of_image]
        tokens = torch.tensor([token for ids in every for token in ids])
        places, tokens = to_device([torch.tensor(predicting), tokens], device)
        logits = self.model.lm_head(hidden.flatten(0, 1)[places]).float()
        losses = cross_entropy(logits, tokens, reduction="none", label_smoothing=smoothing)
        return list(losses.split([len(ids) for ids in every]))
