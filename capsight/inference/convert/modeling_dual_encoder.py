"""An image tower and a text tower, with the projections that bring them into one space.

This file is copied into an exported model, where it needs only torch, transformers and timm.
"""

import math
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import gelu, linear, normalize


class DualEncoderConfig(transformers.PreTrainedConfig):  # type: ignore[misc]
    model_type = "capsight_dual_encoder"


class DualEncoder(transformers.PreTrainedModel):  # type: ignore[misc]
    config_class = DualEncoderConfig

    @classmethod
    def from_pretrained(cls, place: str | Path, *_: Any, **options: Any) -> "DualEncoder":
        on_hub: dict[str, Any] = {
            key: options.get(key) for key in ("revision", "token", "cache_dir")
        }
        folder = Path(place if Path(place).is_dir() else snapshot_download(str(place), **on_hub))
        model = cls(config := DualEncoderConfig.from_pretrained(folder))
        for name, tower in config.towers.items():
            kind = getattr(transformers, tower["class"])
            model.add_module(name, kind.from_pretrained(folder / name, **tower["options"]))
        weights = load_file(folder / "projections.safetensors")
        model.projections = nn.ParameterDict(
            {k.replace(".", "_"): own for k, own in weights.items()}
        )
        return model.eval()

    def get_image_features(self, pixel_values: Tensor) -> Tensor:
        """Unit vectors."""
        output = self.image_tower(pixel_values, **self.config.image_arguments)
        pooled, hidden = (
            output.get("image_embeds", output.get("pooler_output")),
            output.last_hidden_state,
        )
        if pooled is None:
            pooled = hidden.mean(dim=(2, 3)) if hidden.ndim == 4 else hidden[:, 0]
        return self._projected("image", pooled.flatten(1))

    def get_text_features(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, **_: Any
    ) -> Tensor:
        """Unit vectors. Call the tokenizer with `config.tokenizer_arguments`."""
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

    def forward(self, pixel_values: Tensor, **texts: Tensor) -> Tensor:
        """Logits: a row for each image, and a column for each text."""
        cosines = self.get_image_features(pixel_values) @ self.get_text_features(**texts).T
        return cosines * self.projections["log_scale"].exp() + self.projections.get("bias", 0)

    def _projected(self, side: str, features: Tensor) -> Tensor:
        own = {k.removeprefix(f"{side}_"): weight for k, weight in self.projections.items()}
        features = normalize(features) * math.sqrt(features.shape[1])
        projected = linear(features, own["linear_weight"], own["linear_bias"])
        if "mlp_0_weight" in own:
            hidden = gelu(linear(features, own["mlp_0_weight"], own["mlp_0_bias"]))
            projected = projected + linear(hidden, own["mlp_3_weight"])
        return normalize(features + projected if self.config.is_residual else projected)
