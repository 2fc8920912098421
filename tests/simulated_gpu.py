"""A CUDA device that is not there: `pytest -m gpu --simulate-gpu`.

Its tensors say that they are on `cuda:0`, so capsight takes its CUDA branches and torch applies
CUDA's autocast rules; their values lie on the host, where CPU kernels compute them. torch's own
FakeTensorMode has no values for decoding or a probe to read, and its backward pass needs a driver.

As a GPU would, it refuses operands on two devices, and reports waits under
`torch.cuda.set_sync_debug_mode("error")`. It knows nothing of CUDA's kernels, streams or speed.
`install` cannot be undone, so it needs a process of its own.
"""

import contextlib
from functools import partial
from operator import attrgetter
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils.checkpoint import GraphExecGroup

aten, CUDA, CPU = torch.ops.aten, torch.device("cuda", 0), torch.device("cpu")
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# The size of the result, or the result itself, is needed on the host.
_WAITING = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten._unique2}
_state = SimpleNamespace(refuses_waits=False, libraries=[])


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        layout = {"strides": host.stride(), "storage_offset": host.storage_offset()}
        found = cls._make_wrapper_subclass(cls, host.shape, dtype=host.dtype, device=CUDA, **layout)
        found.host = host
        return found

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _run(operator, args, kwargs or {})

    @property
    def data(self):
        return OnDevice(self.host)

    @data.setter
    def data(self, other):
        torch.Tensor.data.__set__(self, other)
        self.host = other.host

    def tolist(self):
        return self.cpu().tolist()

    def record_stream(self, stream):
        pass

    def __deepcopy__(self, copies):
        found = self.detach().clone().requires_grad_(self.requires_grad)
        found._is_param = getattr(self, "_is_param", False)
        return copies.setdefault(id(self), found)

    def __repr__(self):
        return f"OnDevice({self.host})"


def _leaves(args, kwargs):
    values = (*args, *kwargs.values())
    return [
        leaf for value in values for leaf in (value if isinstance(value, list | tuple) else [value])
    ]


def _changed(value, kind, change):
    if isinstance(value, list | tuple):
        return type(value)(_changed(item, kind, change) for item in value)
    return change(value) if isinstance(value, kind) else value


def _wait(cause):
    if _state.refuses_waits:
        raise RuntimeError(f"called a synchronizing CUDA operation: {cause}")


def _is_on_host(value):
    return isinstance(value, torch.Tensor) and not isinstance(value, OnDevice)


def _check(operator, args, kwargs):
    kind, operands = operator.overloadpacket, _leaves(args, kwargs)
    if kind is aten.copy_:
        if _is_on_host(args[0]) != _is_on_host(args[1]) and not any(args[2:]) and args[1].dim():
            _wait("a blocking copy")
        return
    if kind in _INDEXING and not _is_on_host(args[0]):
        indices, operands = [item for item in args[1] if item is not None], [args[0], *args[2:]]
        if any(map(_is_on_host, [*indices, *operands])):
            _wait("an index or a value from the host")
        if any(index.dtype == torch.bool for index in indices):
            _wait("a mask as an index")
    if any(_is_on_host(operand) and operand.dim() for operand in operands):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {operator}")
    if kind in _WAITING or (kind is aten.repeat_interleave and "output_size" not in kwargs):
        _wait(operator)


def _run(operator, args, kwargs):
    was_there = any(isinstance(leave, OnDevice) for leave in _leaves(args, kwargs))
    goes_there = kwargs["device"].type == "cuda" if kwargs.get("device") else was_there
    if not (was_there or goes_there):
        return operator(*args, **kwargs)
    if was_there:
        _check(operator, args, kwargs)
    if operator is aten._to_copy.default and was_there != goes_there:
        if not kwargs.get("non_blocking"):
            _wait("a blocking copy")
        kwargs = kwargs | {"non_blocking": False}
    on_host = partial(_changed, kind=OnDevice, change=attrgetter("host"))
    host_kwargs = {key: CPU if key == "device" else on_host(value) for key, value in kwargs.items()}
    result = operator(*on_host(args), **host_kwargs)
    if not goes_there:
        return result
    if operator is aten.copy_.default:
        return args[0]
    result = _changed(result, torch.Tensor, OnDevice)
    if was_there and any(item.alias_info for item in operator._schema.returns):
        return return_and_correct_aliasing(operator, args, kwargs, result)
    return result


class _Factories(TorchDispatchMode):
    """Sees the operators that have no operand on the device yet."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return _run(operator, args, kwargs or {})


@torch.no_grad()
def _backward(root, gradient=None):
    """autograd's own engine would ask the driver for streams. This one walks the same nodes."""
    waiting, group = {}, GraphExecGroup()  # So that a checkpointed block is run again only once.

    def send(node, slot, gradient):
        wanted = node._input_metadata[slot]
        gradient = gradient.sum_to_size(wanted.shape).to(wanted.dtype)
        slots = waiting.setdefault(node, [None] * len(node._input_metadata))
        slots[slot] = gradient if slots[slot] is None else slots[slot] + gradient

    send(root.grad_fn, root.output_nr, torch.ones_like(root) if gradient is None else gradient)
    while waiting:
        node = max(waiting, key=lambda item: item._sequence_nr())
        given = waiting.pop(node)
        if (leaf := getattr(node, "variable", None)) is not None:
            leaf.grad = (torch.zeros_like(leaf) if leaf.grad is None else leaf.grad).add_(given[0])
            continue
        with group:
            found = getattr(node, "apply", node)(*given)
        found = [found] if isinstance(found, torch.Tensor) else found
        for (parent, slot), value in zip(node.next_functions, found, strict=False):
            if parent and value is not None:
                send(parent, slot, value)


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    """Choosing a fused kernel would ask the driver."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(
            ~attn_mask, -torch.inf
        )
    plain = aten._scaled_dot_product_attention_math
    return plain(query, key, value, attn_mask, dropout_p, is_causal, **options)[0]


def _decode_jpegs(files, mode, device):
    return [
        torch.ops.image.decode_jpeg(file, mode, False).to(device, non_blocking=True)
        for file in files
    ]


def _stream(*_):
    return SimpleNamespace(wait_stream=lambda _: None, synchronize=lambda: None)


def install():
    import torchvision  # noqa: F401  Its operators must be known first.

    torch.Tensor.backward = _backward
    torch._C._ensureCUDADeviceGuardSet()
    torch._C._set_only_lift_cpu_tensors(True)
    torch.__future__.set_swap_module_params_on_conversion(True)
    torch.backends.cudnn.enabled = False
    torch.accelerator.is_available = lambda: False
    properties = SimpleNamespace(name="Simulated H100", major=9, minor=0, total_memory=2**30)
    answers = {
        **dict.fromkeys(
            ("_lazy_init", "synchronize", "empty_cache", "set_device", "set_rng_state")
        ),
        "is_available": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": 1,
        "current_device": 0,
        "get_rng_state": torch.zeros(1, dtype=torch.uint8),
        "get_device_properties": properties,
        "get_device_name": properties.name,
        "get_device_capability": (9, 0),
        "get_arch_list": ["sm_90"],
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    torch.cuda.current_stream = _stream
    # A class, since libraries name it in annotations.
    torch.cuda.Stream = type("Stream", (), {"__new__": _stream})
    torch.cuda.stream = contextlib.nullcontext
    torch.cuda.set_sync_debug_mode = lambda mode: setattr(_state, "refuses_waits", mode == "error")
    torch.ops.image.decode_jpegs_cuda = _decode_jpegs
    _state.libraries.append(library := torch.library.Library("aten", "IMPL"))
    for key in ("AutogradCUDA", "CUDA"):
        library.impl("scaled_dot_product_attention", _attention, key)
    _Factories().__enter__()
