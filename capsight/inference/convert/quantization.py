"""ONNX towers in int8, and what that costs and gains on the user's own images."""

import copy
import tempfile
import time
from collections.abc import Mapping
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from capsight.data.images import image_paths
from capsight.errors import CapsightError
from capsight.inference.bundle import Bundle
from capsight.inference.convert.onnx_export import beside, replacing_model, weights_file
from capsight.inference.frozen.int8 import LARGEST_ACTIVATION, TINY, quantized_weights
from capsight.inference.pixels import opening, pixel_batches
from capsight.inference.sample_texts import SHORT_TEXTS
from capsight.utils.batching import batched
from capsight.utils.extras import install_command
from capsight.utils.process import without_logging
from capsight.utils.vectors import unit

Feed = dict[str, NDArray[Any]]
_FEWEST_IMAGES, _MOST_IMAGES, _BATCH_SIZE = 16, 128, 8
_CONVOLUTIONS_OF_A_CONVNET = 4


def sample_batches(bundle: Bundle, folder: Path) -> list[Feed]:
    """Calibration images from all over the folder."""
    if not find_spec("onnxruntime"):
        raise CapsightError(f"int8 needs ONNX Runtime. Run {install_command('onnx')}.")
    if len(paths := image_paths([folder])) < _FEWEST_IMAGES:
        raise CapsightError(
            f"{folder} has {len(paths)} images, and int8 needs {_FEWEST_IMAGES}. Give more."
        )
    chosen = [paths[at] for at in np.random.default_rng(0).permutation(len(paths))[:_MOST_IMAGES]]
    view = bundle.preprocessing
    batches = pixel_batches(chosen, opening(view), view, _BATCH_SIZE, torch.device("cpu"))
    return [{"images": batch.images.contiguous().numpy()} for batch in batches]


def quantize(
    bundle: Bundle, files: Mapping[str, Path], images: list[Feed]
) -> tuple[list[Path], dict[str, Any]]:
    """Half of the images calibrate it, and the others measure it."""
    feeds = {"image": (images[::2], images[1::2])}
    if graph := bundle.family.text_graph():
        texts = map(graph.inputs, batched(SHORT_TEXTS[::4], _BATCH_SIZE))
        feeds["text"] = ([], [{key: ids.numpy() for key, ids in feed.items()} for feed in texts])
    written, measured = [], {}
    for tower, (calibration, unseen) in feeds.items():
        written.append(small := beside(files[tower], "int8.onnx"))
        _quantize(files[tower], small, calibration)
        written += [weights_file(small)] * weights_file(small).exists()
        (exact, slow), (near, fast) = (_embeddings(file, unseen) for file in (files[tower], small))
        cosines = (exact * near).sum(axis=1)
        measured[tower] = {
            "mean_cosine": float(cosines.mean()),
            "least_cosine": float(cosines.min()),
            "speedup": slow / fast,
            "size": _size(small) / _size(files[tower]),
        }
    return written, measured


def _quantize(source: Path, target: Path, calibration: list[Feed]) -> None:
    """Convolutions are fast only with fixed ranges, which take calibration."""
    import onnx
    from onnxruntime import quantization

    model = onnx.load(source)
    del model.graph.value_info[:]  # The quantiser transposes weights, and then trips over these.
    is_convnet = (
        sum(node.op_type == "Conv" for node in model.graph.node) >= _CONVOLUTIONS_OF_A_CONVNET
    )

    class Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
        feeds = iter(calibration)

        def get_next(self) -> Feed | None:
            return next(self.feeds, None)

    is_large = weights_file(source).exists()
    with (
        without_logging(),
        tempfile.TemporaryDirectory() as scratch,
        replacing_model(target) as draft,
    ):
        if not is_convnet:
            _quantize_linear_layers(model.graph)
        onnx.save(model, plain := Path(scratch, "plain.onnx"), save_as_external_data=is_large)
        options = {"per_channel": True, "reduce_range": True, "use_external_data_format": is_large}
        if is_convnet:
            unsigned = quantization.QuantType.QUInt8
            quantization.quantize_static(
                plain, draft, Reader(), activation_type=unsigned, **options
            )
        else:  # The table of tokens, which is large, and is only looked up.
            quantization.quantize_dynamic(plain, draft, ["Gather"], **options)


def _quantize_linear_layers(graph: Any) -> None:
    """The recipe of the converted towers, with 7-bit weights, since the file's CPU is unknown."""
    from onnx import TensorProto, helper, numpy_helper

    stored, nodes = {tensor.name: tensor for tensor in graph.initializer}, list[Any]()
    added: dict[str, Any] = {}

    def constant(name: str, values: Any) -> str:
        added[name] = numpy_helper.from_array(np.asarray(values), name)
        return name

    def node(kind: str, inputs: list[str], output: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(kind, inputs, [output], **attributes))
        return output

    @cache
    def quantized(tokens: str) -> tuple[str, str]:
        sizes = node("Abs", [tokens], f"{tokens}.size")
        largest = node("ReduceMax", [sizes, constant("int8.axis", [-1])], f"{tokens}.largest")
        scale = node("Add", [largest, constant("int8.tiny", TINY)], f"{tokens}.scale")
        scaled = node("Div", [tokens, scale], f"{tokens}.scaled")
        return node("QuantizeLinear", [scaled, step, zero], f"{tokens}.int8"), scale

    step = constant("int8.step", np.float32(1 / LARGEST_ACTIVATION))
    zero = constant("int8.zero", np.uint8(128))
    for layer in graph.node:
        matrix = stored.get(layer.input[1]) if layer.op_type == "MatMul" else None
        if matrix is None or len(matrix.dims) != 2:
            nodes.append(copy.deepcopy(layer))
            continue
        (steps, scale), name = quantized(layer.input[0]), layer.output[0]
        whole, scales = quantized_weights(numpy_helper.to_array(matrix).T, bits=7)
        weights = constant(f"{matrix.name}.int8", whole.T)
        factors = constant(f"{matrix.name}.scales", scales[:, 0] / LARGEST_ACTIVATION)
        sums = node("MatMulInteger", [steps, weights, zero], f"{name}.sums")
        floats = node("Cast", [sums], f"{name}.floats", to=TensorProto.FLOAT)
        node("Mul", [node("Mul", [floats, factors], f"{name}.unit"), scale], name)
    graph.ClearField("node")
    graph.node.extend(nodes)
    used = {name for layer in nodes for name in layer.input}
    for name in stored.keys() - used:
        graph.initializer.remove(stored[name])
    graph.initializer.extend(added.values())


def _size(model: Path) -> int:
    return sum(path.stat().st_size for path in (model, weights_file(model)) if path.exists())


def _embeddings(file: Path, feeds: list[Feed]) -> tuple[NDArray[np.float32], float]:
    """Unit vectors, and the seconds that they took."""
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    session.run(None, feeds[0])
    started = time.perf_counter()
    rows = np.concatenate([session.run(None, feed)[0] for feed in feeds])
    seconds = time.perf_counter() - started
    return unit(rows), seconds
