"""A dual encoder's part of the ONNX and Hugging Face exports."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from capsight.config.sections.towers import PAIRED
from capsight.config.tokens import END, START
from capsight.errors import CapsightError
from capsight.models.family import ImageTowerExport
from capsight.models.network import Network
from capsight.models.published import transformers_models
from capsight.models.weights import distinct_weights, write_safetensors
from capsight.utils.files import write_json

_CODE = Path(__file__).with_name("modeling_dual_encoder.py")
_WITH_BOTH_TOWERS = """\
from PIL import Image
from transformers import AutoImageProcessor, AutoModel, AutoTokenizer

model = AutoModel.from_pretrained(FOLDER, trust_remote_code=True)
processor = AutoImageProcessor.from_pretrained(FOLDER, trust_remote_code=True)
tokenizer = AutoTokenizer.from_pretrained(FOLDER, trust_remote_code=True)
pixels = processor(Image.open(IMAGE).convert("RGB"), return_tensors="pt")
embedding = model.get_image_features(**pixels)
texts = ["a photo of a dog", "a red square"]
tokens = tokenizer(texts, **model.config.tokenizer_arguments, return_tensors="pt")
cosines = embedding @ model.get_text_features(**tokens).T"""


class PublishedTextGraph(nn.Module):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.tower, self.projection = network.text_tower, network.contrastive.text
        self._names = list(self.inputs(["a"]))

    def inputs(self, texts: Sequence[str]) -> dict[str, Tensor]:
        return {k: v for k, v in self.tower.tokenized(texts).items() if k != "token_type_ids"}

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.projection(self.tower.encode(**dict(zip(self._names, inputs, strict=True))))

    def save_tokenizer(self, folder: Path) -> dict[str, Any]:
        self.tower.save_tokenizer(folder)
        arguments = self.tower.tokenizing | {"return_token_type_ids": False}
        return {"library": "transformers", "arguments": arguments}


class TrainedTextGraph(nn.Module):
    def __init__(self, network: Network, tokenizer: Any) -> None:
        super().__init__()
        self.encoder, self.projection = network.text_encoder, network.contrastive.text
        self._tokenizer, self._limit = tokenizer, network.architecture.max_length

    def inputs(self, texts: Sequence[str]) -> dict[str, Tensor]:
        ids = [torch.tensor(self._tokenizer.encode(text, self._limit)) for text in texts]
        padded = pad_sequence(ids, True, -1)
        return {"input_ids": padded.clamp(min=0), "attention_mask": (padded >= 0).long()}

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.projection(self.encoder(inputs[0], inputs[1] > 0))

    def save_tokenizer(self, folder: Path) -> dict[str, Any]:
        self._tokenizer.save(folder)
        tokens = {"start": START, "end": END, "max_length": self._limit}
        return {"library": "sentencepiece", "lower_case": True, **tokens}


def write_for_hub(network: Network, folder: Path, image_tower: ImageTowerExport) -> str:
    """Returns a usage example. transformers lacks these projections, so the folder brings code."""
    import transformers

    if not (text := network.towers.text):
        raise CapsightError("This model's text tower is capsight's own. Use --format onnx.")
    towers = {
        "image_tower": image_tower.save(folder / "image_tower"),
        "text_tower": transformers_models.loading_options(text.model),
    }
    text.save(folder / "text_tower")
    write_safetensors(distinct_weights(network.contrastive), folder / "projections.safetensors")
    shutil.copyfile(_CODE, folder / _CODE.name)
    # A pipeline looks for these two at the top.
    text.save_tokenizer(folder)
    transformers_models.save(folder, transformers.BitImageProcessor(**image_tower.processor))
    classes = {"AutoConfig": "DualEncoderConfig", "AutoModel": "DualEncoderModel"}
    classes["AutoModelForZeroShotImageClassification"] = "DualEncoderModel"
    config = {
        "model_type": "capsight_dual_encoder",
        "auto_map": {auto: f"{_CODE.stem}.{name}" for auto, name in classes.items()},
        "towers": towers,
        "image_arguments": image_tower.arguments,
        "text_pooling": text.reading.pooling,
        "text_padding_id": text.pad_token_id,
        "tokenizer_arguments": text.tokenizing,
        "is_residual": network.architecture.model.contrastive.text_tower.name == PAIRED,
    }
    write_json(folder / "config.json", config)
    return _WITH_BOTH_TOWERS
