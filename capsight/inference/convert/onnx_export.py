"""A bundle's towers as ONNX, with what it takes to feed them."""

import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from capsight.config.tokens import END, START
from capsight.errors import CapsightError
from capsight.inference.bundle import Bundle
from capsight.models.backbones.base import PoolingBackbone
from capsight.models.dual_encoder.objectives import Contrastive
from capsight.models.network import Network
from capsight.models.objective import Annotation
from capsight.utils.extras import install_command
from capsight.utils.files import write_json
from capsight.utils.process import without_logging

LARGEST_FILE = 1_500_000_000
"""Bytes of weights. Protocol buffers end at 2 GiB, and the graph needs room too."""
_EXAMPLES = ("a", "a photo of a dog")


class _ImageTower(nn.Module):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        network = self.network
        feature_map, pooled = network.backbone.extract_features(images)
        return feature_map, network.contrastive.image(pooled) if network.embeds_text else pooled


class _TextTower(nn.Module):
    def __init__(self, network: Network, names: list[str]) -> None:
        super().__init__()
        self.network, self._names = network, names

    def forward(self, *inputs: Tensor) -> Tensor:
        if tower := self.network.towers.text:
            features = tower.encode(**dict(zip(self._names, inputs, strict=True)))
        else:
            features = self.network.text_encoder(inputs[0], inputs[1] > 0)
        return self.network.contrastive.text(features)


def text_inputs(bundle: Bundle, texts: list[str]) -> dict[str, Tensor]:
    if tower := bundle.network.towers.text:
        return {key: own for key, own in tower.tokenized(texts).items() if key != "token_type_ids"}
    objective, limit = bundle.network.objective, bundle.network.architecture.max_length
    assert isinstance(objective, Contrastive)
    encode = bundle.require_tokenizer().encode
    _, _, tokens, is_real = objective.texts(
        [Annotation(encode(own, limit), [], ()) for own in texts]
    )
    assert tokens is not None
    assert is_real is not None
    return {"input_ids": tokens, "attention_mask": is_real.long()}


def beside(path: Path, ending: str) -> Path:
    return path.with_name(f"{path.name.removesuffix('.onnx')}.{ending}")


def weights_file(path: Path) -> Path:
    """Where a model that is too large for one file keeps its weights."""
    return path.with_name(f"{path.name}.data")


@contextmanager
def replacing_model(path: Path) -> Iterator[Path]:
    """A draft of the same name, since a model names its weights' file. Once whole, both move."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        yield (draft := Path(scratch, path.name))
        if weights_file(draft).exists():
            weights_file(draft).replace(weights_file(path))
        else:
            weights_file(path).unlink(missing_ok=True)  # An earlier export's.
        draft.replace(path)


def export_onnx(bundle: Bundle, path: Path) -> dict[str, Path]:
    """By what each file is. `path` gets the image tower."""
    if not (find_spec("onnx") and find_spec("onnxscript")):
        raise CapsightError(f"ONNX is not installed. Run {install_command('onnx')}.")
    network, view, batch = (
        bundle.network.cpu().eval(),
        bundle.preprocessing,
        torch.export.Dim("batch"),
    )
    backbone, images = network.backbone, (torch.zeros(2, 3, view.size, view.size),)
    # Where the embedding is only the map's mean, there is one output, as there always was.
    is_plain = not (
        network.embeds_text or (isinstance(backbone, PoolingBackbone) and backbone.pools_itself)
    )
    # No output is called `embedding`: torch gives that name to a value inside the graph.
    tower, outputs = (
        (backbone, ["feature_map"])
        if is_plain
        else (_ImageTower(network), ["feature_map", "image_embedding"])
    )
    program = _traced(bundle, tower, images, ["images"], outputs, ({0: batch},))
    program.model.metadata_props["preprocessing"] = view.model_dump_json()
    files = {"image": path, "preprocessing": beside(path, "preprocessing.json")}
    described: dict[str, Any] = {"image": view.model_dump(mode="json")}
    programs = {"image": program}
    if network.embeds_text:
        inputs = text_inputs(bundle, list(_EXAMPLES))
        shapes = tuple({0: batch, 1: torch.export.Dim.AUTO} for _ in inputs)
        text = _traced(
            bundle,
            _TextTower(network, [*inputs]),
            (*inputs.values(),),
            [*inputs],
            ["text_embedding"],
            (shapes,),
        )
        files |= {"text": beside(path, "text.onnx"), "tokenizer": beside(path, "tokenizer")}
        programs["text"] = text
        described |= {"text": _save_tokenizer(bundle, files["tokenizer"])}
        described["logit_scale"] = network.contrastive.log_scale.exp().item()
    for name, traced in programs.items():
        with replacing_model(files[name]) as draft:
            weights = (
                value.const_value.nbytes for value in traced.model.graph.initializers.values()
            )
            traced.save(draft, external_data=sum(weights) > LARGEST_FILE)
        if weights_file(files[name]).exists():
            files[f"{name} weights"] = weights_file(files[name])
    write_json(files["preprocessing"], described)
    return files


def _save_tokenizer(bundle: Bundle, folder: Path) -> dict[str, Any]:
    """Gives how to call it."""
    if tower := bundle.network.towers.text:
        tower.save_tokenizer(folder)
        return {
            "library": "transformers",
            "arguments": tower.tokenizing | {"return_token_type_ids": False},
        }
    bundle.require_tokenizer().save(folder)
    limit = bundle.network.architecture.max_length
    return {
        "library": "sentencepiece",
        "lower_case": True,
        "start": START,
        "end": END,
        "max_length": limit,
    }


def _traced(
    bundle: Bundle,
    tower: nn.Module,
    example: tuple[Tensor, ...],
    inputs: list[str],
    outputs: list[str],
    shapes: Any,
) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"), without_logging():
            return torch.onnx.export(
                tower.eval(),
                example,
                input_names=inputs,
                output_names=outputs,
                dynamic_shapes=shapes,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        name = (
            bundle.network.architecture.model.backbone.name
            if inputs == ["images"]
            else "the text tower"
        )
        raise CapsightError(
            f"torch cannot export {name} to ONNX ({cause}). Use --format torchvision or hf."
        ) from error
