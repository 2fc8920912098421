"""The methods of a published captioner."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from capsight.config.sections.tasks import DecodingConfig
from capsight.errors import CapsightError
from capsight.models.backbones.base import Features
from capsight.models.cuda_settings import cuda_kernels
from capsight.models.family import (
    Annotations,
    Family,
    Generated,
    ImageTowerExport,
    checked_prompt,
    sampling_seed,
)
from capsight.models.published.transformers_models import library
from capsight.models.smolvlm.decoder import ChatDecoder
from capsight.models.smolvlm.export import write_for_hub


class PublishedCaptioner(Family):
    @property
    def decoder(self) -> ChatDecoder:
        return cast(ChatDecoder, self.network.language_model)

    @torch.no_grad()
    @cuda_kernels()
    def generate(
        self, feature_map: Tensor, images: Tensor, decoding: DecodingConfig
    ) -> list[Generated]:
        first_words, written = (
            self._first_words(decoding),
            self._write(feature_map, images, decoding),
        )
        prompts = self.decoder.prompts(feature_map, first_words)
        losses = self.decoder.caption_losses(prompts, [[ids] for ids in written])
        captions = ([*first_words, *(n for n in ids if n != self.decoder.end)] for ids in written)
        return [
            Generated(self._text(ids), -loss.sum().item(), ids)
            for ids, loss in zip(captions, losses, strict=True)
        ]

    @torch.no_grad()
    def describe(
        self, features: Features, images: Tensor, annotations: Annotations, decoding: DecodingConfig
    ) -> list[str]:
        """The captions of `generate`, without the pass that finds their log-probabilities."""
        first_words = self._first_words(decoding)
        return [
            self._text(first_words + ids) for ids in self._write(features.map, images, decoding)
        ]

    def check_decoding(self, decoding: DecodingConfig) -> None:
        self._first_words(decoding)

    def attention(self, feature_map: Tensor, caption: Generated) -> list[tuple[str, Tensor]]:
        raise CapsightError(
            "SmolVLM has no cross-attention to show. Leave out --attention, or use a model of the "
            "preset caption."
        )

    def token_counts(self, texts: Sequence[str]) -> tuple[list[int], int]:
        return [len(self.decoder.ids(text)) + 1 for text in texts], self.decoder.settings.max_tokens

    def export_to_hub(self, folder: Path, image_tower: ImageTowerExport) -> tuple[str, str]:
        return "image-text-to-text", write_for_hub(self.network, folder)

    def _first_words(self, decoding: DecodingConfig) -> list[int]:
        room = self.decoder.settings.max_tokens - 1
        return checked_prompt(self.decoder.ids(decoding.prompt), room)

    def _text(self, ids: Sequence[int]) -> str:
        return " ".join(self.decoder.tokenizer.decode(ids, skip_special_tokens=True).split())

    def _write(
        self, feature_map: Tensor, images: Tensor, decoding: DecodingConfig
    ) -> list[list[int]]:
        """The tokens that follow the first words, with the end token if it was reached."""
        first_words = self._first_words(decoding)
        prompts = self.decoder.prompts(feature_map, first_words)
        room = self.decoder.settings.max_tokens - len(first_words)
        limits = {"max_new_tokens": min(room, decoding.max_steps or room)}
        limits["min_new_tokens"] = int(not first_words)
        if decoding.name == "beam_search":
            # No length penalty: the best caption is the likeliest, as for every captioner here.
            return self._continued(prompts, decoding.beam_size, length_penalty=0.0, **limits)
        sampling = {"do_sample": True, "top_p": decoding.nucleus_size, "top_k": 0}
        written, device = [], prompts.device
        for prompt, image in zip(prompts, images, strict=True):
            seed = sampling_seed(image, decoding)
            with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
                (torch.cuda if device.type == "cuda" else torch.default_generator).manual_seed(seed)
                written += self._continued(prompt[None], 1, **limits, **sampling)
        return written

    def _continued(self, prompts: Tensor, beams: int, **options: Any) -> list[list[int]]:
        decoder, (count, length, _) = self.decoder, prompts.shape
        # transformers would read each prompt once for every beam.
        cache = decoder.model.model(inputs_embeds=prompts[:, :-1], use_cache=True).cache
        cache.batch_repeat_interleave(beams)
        with library():
            found = decoder.model.generate(
                inputs_embeds=prompts,
                attention_mask=prompts.new_ones(count, length, dtype=torch.long),
                cache=cache,
                num_beams=beams,
                eos_token_id=decoder.end,
                pad_token_id=decoder.end,
                suppress_tokens=decoder.reserved_ids,
                **options,
            ).tolist()
        return [ids[: ids.index(decoder.end) + 1] if decoder.end in ids else ids for ids in found]
