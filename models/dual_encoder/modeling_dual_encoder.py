"""An image tower and a text tower, with the projections that bring them into one space.

This file is copied into an exported model, where it needs only torch, transformers and timm.
"""

import math
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn.functional import gelu, linear, normalize, pad
from transformers.utils import ModelOutput

_PROJECTIONS = "projections.safetensors"


class DualEncoderConfig(transformers.PreTrainedConfig):  # type: ignore[misc]
    model_type = "capsight_dual_encoder"


@dataclass
class DualEncoderOutput(ModelOutput):  # type: ignore[misc]
    logits_per_image: Tensor | None = None
    logits_per_text: Tensor | None = None
    image_embeds: Tensor | None = None
    text_embeds: Tensor | None = None


class DualEncoderModel(transformers.PreTrainedModel):  # type: ignore[misc]
    """Each tower lies in a folder of its own, so that only its own class reads its weights."""

    config_class = DualEncoderConfig

    @classmethod
    def from_pretrained(cls, place: str | Path, *_: Any, **options: Any) -> "DualEncoderModel":
        on_hub: dict[str, Any] = {
            key: options.get(key) for key in ("revision", "token", "cache_dir")
        }
        folder = Path(place if Path(place).is_dir() else snapshot_download(str(place), **on_hub))
        model = cls(config := DualEncoderConfig.from_pretrained(folder))
        for name, tower in config.towers.items():
            kind = getattr(transformers, tower["class"])
            model.add_module(name, kind.from_pretrained(folder / name, **tower["options"]))
        weights = load_file(folder / _PROJECTIONS)
        model.projections = nn.ParameterDict(
            {name.replace(".", "_"): weight for name, weight in weights.items()}
        )
        dtype = options.get("dtype")
        dtype = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
        return (model.to(dtype) if dtype else model).eval()

    def save_pretrained(self, place: str | Path, *_: Any, **__: Any) -> None:
        (folder := Path(place)).mkdir(parents=True, exist_ok=True)
        for name in self.config.towers:
            getattr(self, name).save_pretrained(folder / name)
        save_file(self.projections.state_dict(), folder / _PROJECTIONS)
        self.config.to_json_file(folder / "config.json")
        shutil.copyfile(__file__, folder / Path(__file__).name)

    def get_image_features(self, pixel_values: Tensor) -> Tensor:
        """Unit vectors."""
        output = self.image_tower(pixel_values, **self.config.image_arguments)
        pooled = output.get("image_embeds", output.get("pooler_output"))
        hidden = output.last_hidden_state
        if pooled is None:
            pooled = hidden.mean(dim=(2, 3)) if hidden.ndim == 4 else hidden[:, 0]
        return self._projected("image", pooled.flatten(1))

    def get_text_features(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, **_: Any
    ) -> Tensor:
        """Unit vectors. Call the tokenizer with `config.tokenizer_arguments`."""
        arguments = self.config.tokenizer_arguments
        if arguments["padding"] == "max_length":
            # SigLIP pools its last position, whatever padding a pipeline has chosen.
            missing, attention_mask = arguments["max_length"] - input_ids.shape[1], None
            input_ids = pad(input_ids, (0, missing), value=self.config.text_padding_id)
        output = self.text_tower(input_ids=input_ids, attention_mask=attention_mask)
        if self.config.text_pooling == "own":
            pooled = output.get("text_embeds", output.get("pooler_output"))
        elif self.config.text_pooling == "cls":
            pooled = output.last_hidden_state[:, 0]
        else:
            is_real = (torch.ones_like(input_ids) if attention_mask is None else attention_mask)[
                :, :, None
            ]
            pooled = (output.last_hidden_state * is_real).sum(dim=1) / is_real.sum(dim=1)
        return self._projected("text", pooled)

    def forward(self, pixel_values: Tensor, **tokens: Tensor) -> DualEncoderOutput:
        images, texts = self.get_image_features(pixel_values), self.get_text_features(**tokens)
        scale, bias = self.projections["log_scale"].exp(), self.projections.get("bias", 0)
        logits = images @ texts.T * scale + bias
        return DualEncoderOutput(logits, logits.T, images, texts)

    def _projected(self, side: str, features: Tensor) -> Tensor:
        weights = {k.removeprefix(f"{side}_"): weight for k, weight in self.projections.items()}
        features = normalize(features) * math.sqrt(features.shape[1])
        projected = linear(features, weights["linear_weight"], weights["linear_bias"])
        if "mlp_0_weight" in weights:
            hidden = gelu(linear(features, weights["mlp_0_weight"], weights["mlp_0_bias"]))
            projected = projected + linear(hidden, weights["mlp_3_weight"])
        return normalize(features + projected if self.config.is_residual else projected)
