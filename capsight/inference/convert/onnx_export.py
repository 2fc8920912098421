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

from capsight.errors import CapsightError, error_line
from capsight.inference.bundle import Bundle
from capsight.models.family import Family
from capsight.utils.extras import install_command
from capsight.utils.files import write_json
from capsight.utils.process import without_logging

LARGEST_FILE = 1_500_000_000
"""Bytes of weights. Protocol buffers end at 2 GiB, and the graph needs room too."""
_EXAMPLES = ("a", "a photo of a dog")


class _ImageGraph(nn.Module):
    def __init__(self, family: Family) -> None:
        super().__init__()
        self.network, self._family = family.network, family

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        feature_map, pooled = self.network.backbone.extract_features(images)
        return self._family.encode_image(pooled), feature_map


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
    """Writes the ONNX files, and returns them by role. `path` gets the image tower."""
    if not (find_spec("onnx") and find_spec("onnxscript")):
        raise CapsightError(f"ONNX is not installed. Run {install_command('onnx')}.")
    view, batch = bundle.preprocessing, torch.export.Dim("batch")
    bundle.network.cpu().eval()
    images = (torch.zeros(2, 3, view.size, view.size),)
    # No output is called `embedding`: torch gives that name to a value inside the graph.
    graph, outputs = _ImageGraph(bundle.family), ["image_embedding", "feature_map"]
    program = _traced(bundle, graph, images, ["images"], outputs, ({0: batch},))
    program.model.metadata_props["preprocessing"] = view.model_dump_json()
    files = {"image": path, "preprocessing": beside(path, "preprocessing.json")}
    described: dict[str, Any] = {"image": view.model_dump(mode="json")}
    programs = {"image": program}
    if text := bundle.family.text_graph():
        inputs = text.inputs(_EXAMPLES)
        shapes = tuple({0: batch, 1: torch.export.Dim.AUTO} for _ in inputs)
        example = tuple(inputs.values())
        programs["text"] = _traced(bundle, text, example, [*inputs], ["text_embedding"], (shapes,))
        files |= {"text": beside(path, "text.onnx"), "tokenizer": beside(path, "tokenizer")}
        described["text"] = text.save_tokenizer(files["tokenizer"])
        described["logit_scale"] = bundle.family.logit_scale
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


def _traced(
    bundle: Bundle,
    tower: Any,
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
        cause = error_line(error.__cause__ or error)
        name = (
            bundle.network.architecture.model.backbone.name
            if inputs == ["images"]
            else "the text tower"
        )
        raise CapsightError(
            f"torch cannot export {name} to ONNX ({cause}). Use --format torchvision or hf."
        ) from error
