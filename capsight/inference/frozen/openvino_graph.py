"""A tower converted to OpenVINO, which fuses its layers and has int8 kernels for x86."""

import math
import threading
import warnings
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from capsight.inference.frozen.int8 import LARGEST_ACTIVATION, TINY, quantized_weights
from capsight.inference.frozen.precisions import has_bf16, has_vnni
from capsight.utils.batching import batched
from capsight.utils.process import NO_TELEMETRY, scoped_environment, without_logging

_THREADS_PER_STREAM, _ROWS_OF_A_TOKEN_TABLE = 2, 10_000
_CORE_LOCK = threading.Lock()
_SHARE_IN_LINEAR_LAYERS = 0.25
"""The least share of a tower's weights that int8 must cover. A token table can be most of them."""


@cache
def _openvino() -> ModuleType:
    with scoped_environment(NO_TELEMETRY):  # It would report its import.
        import openvino

    return openvino


@cache
def _core() -> Any:
    """The process's only core, which is never freed.

    Each core installs a signal stack, and restores the earlier one when it is freed. With two, that
    may be one already unmapped, and the next signal would kill the process without a checkpoint.
    """
    return _openvino().Core()


class OpenVinoGraph:
    """Runs one input at a time, so that no result depends on its batch."""

    def __init__(self, compiled: Any) -> None:
        self._compiled, self._lock = compiled, threading.Lock()
        streams = compiled.get_property("OPTIMAL_NUMBER_OF_INFER_REQUESTS")
        self._requests = [compiled.create_infer_request() for _ in range(streams)]

    @classmethod
    def converted(cls, graph: nn.Module, example: Tensor, precision: str) -> "OpenVinoGraph":
        """`example` is a batch of one."""
        library = _openvino()
        with (
            torch.no_grad(),
            warnings.catch_warnings(action="ignore"),
            without_logging(),
            scoped_environment(NO_TELEMETRY),
        ):
            program = torch.export.export(graph, (example.contiguous(),))
            model = library.convert_model(program, input=[list(example.shape)])
        if precision == "int8":
            _quantize(model, bits=8 if has_vnni() else 7)
        with _CORE_LOCK:
            return cls(_core().compile_model(model, "CPU", _settings()))

    @classmethod
    def from_bytes(cls, content: bytes) -> "OpenVinoGraph":
        with _CORE_LOCK:
            return cls(_core().import_model(content, "CPU", _settings()))

    def as_bytes(self) -> bytes:
        return self._compiled.export_model().getvalue()

    def __call__(self, inputs: Tensor) -> tuple[Tensor, ...]:
        rows = []
        with self._lock:
            for group in batched(inputs.contiguous().numpy(), len(self._requests)):
                running = self._requests[: len(group)]
                for request, values in zip(running, group, strict=True):
                    request.start_async([values[None]])
                for request in running:
                    request.wait()
                    rows.append([tensor.data.copy() for tensor in request.output_tensors])
        return tuple(torch.from_numpy(np.concatenate(parts)) for parts in zip(*rows, strict=True))


def _settings() -> dict[str, Any]:
    threads = torch.get_num_threads()
    return {
        "INFERENCE_PRECISION_HINT": "bf16" if has_bf16() else "f32",
        "INFERENCE_NUM_THREADS": threads,
        "NUM_STREAMS": max(1, threads // _THREADS_PER_STREAM),
        "ENABLE_CPU_PINNING": False,  # Runs side by side would all take the first cores.
    }


def _quantize(model: Any, bits: int) -> None:
    """Rewrites each linear layer in the form that OpenVINO runs by its int8 kernels."""
    ops, nodes = _openvino().opset13, model.get_ordered_ops()
    layers = list(filter(_is_linear_over_tokens, nodes))
    constants = (node for node in nodes if node.get_type_name() == "Constant")
    total = sum(math.prod(node.get_output_shape(0)) for node in constants)
    covered = sum(math.prod(layer.get_input_shape(1)) for layer in layers)
    if covered < _SHARE_IN_LINEAR_LAYERS * total:
        raise ValueError("it is no transformer")
    low, high = np.float32(-1 - 1 / LARGEST_ACTIVATION), np.float32(1)
    quantized: dict[Any, Any] = {}  # Queries, keys and values share their input.
    for layer in layers:
        if (tokens := layer.input_value(0)) not in quantized:
            largest = ops.add(ops.reduce_max(ops.abs(tokens), np.array([-1]), True), TINY)
            steps = ops.fake_quantize(ops.divide(tokens, largest), low, high, low, high, 256)
            quantized[tokens] = steps, largest
        steps, largest = quantized[tokens]
        weights = layer.input_value(1).get_node().data
        whole, scales = quantized_weights(weights if layer.get_transpose_b() else weights.T, bits)
        restored = ops.multiply(ops.convert(ops.constant(whole), np.float32), scales)
        product = ops.multiply(ops.matmul(steps, restored, False, True), largest)
        layer.output(0).replace(product.output(0))
    for lookup in filter(_is_token_lookup, nodes):  # Only so that the converted tower loads sooner.
        table, ids, axis = lookup.input_values()
        whole, scales = quantized_weights(table.get_node().data, bits=8)
        rows, factors = (ops.gather(ops.constant(part), ids, axis) for part in (whole, scales))
        lookup.output(0).replace(ops.multiply(ops.convert(rows, np.float32), factors).output(0))
    model.validate_nodes_and_infer_types()


def _is_token_lookup(node: Any) -> bool:
    return (
        node.get_type_name() == "Gather"
        and node.input_value(0).get_node().get_type_name() == "Constant"
        and len(shape := node.get_input_shape(0)) == 2
        and shape[0] >= _ROWS_OF_A_TOKEN_TABLE
    )


def _is_linear_over_tokens(node: Any) -> bool:
    """A layer on one pooled vector costs nothing, so it stays exact."""
    return (
        node.get_type_name() == "MatMul"
        and not node.get_transpose_a()
        and node.input_value(1).get_node().get_type_name() == "Constant"
        and len(node.get_input_shape(1)) == 2
        and math.prod(list(node.get_input_shape(0))[:-1]) > 1
    )
