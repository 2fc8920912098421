"""Runs a frozen tower in the fastest precision that agrees with fp32 on the user's inputs.

Each tower has a folder in the user's cache for each kind of device. It holds what each precision
measured, and on a CPU the converted tower.
"""

import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity

from capsight.errors import CapsightError, error_line
from capsight.inference.frozen.openvino_graph import OpenVinoGraph
from capsight.inference.frozen.precisions import EXACT, device_kind
from capsight.models.hardware import Hardware
from capsight.utils.files import (
    facts_digest,
    keep_newest,
    read_if_sound,
    user_cache,
    write_atomically,
    write_json,
)
from capsight.utils.terminal import Report

FORMAT_VERSION = 1
CHECKS = "checks.json"
MEAN_COSINE, LEAST_COSINE = 0.99, 0.97
FIRST_CHECK, _LATER_CHECK, _CHECKED_AGAIN_FROM = 8, 4, 32
_TOWERS_KEPT = 16


class TowerRunner:
    def __init__(
        self,
        name: str,
        identity: object,
        device: torch.device,
        precisions: Sequence[str],
        report: Report,
    ) -> None:
        """`identity` names the tower's weights and the shape of its input."""
        self.name, self._device, self._report = name, device, report
        self._precisions, self._kind = precisions, device_kind(device)
        library = version("openvino" if device.type == "cpu" else "torch")
        key = (FORMAT_VERSION, identity, self._kind, library)
        self._folder = user_cache() / "towers" / facts_digest(key)
        stored = read_if_sound(self._folder / CHECKS, FORMAT_VERSION, "precisions")
        self._checks: dict[str, dict[str, Any]] = stored["precisions"] if stored else {}
        self._converted: dict[str, OpenVinoGraph] = {}
        self._was_checked = False

    @property
    def precision(self) -> str:
        usable = (name for name in self._precisions if "failed" not in self._checks.get(name, {}))
        return next(usable, EXACT)

    @property
    def cache_key(self) -> tuple[str, ...]:
        """What tells its features from those of other precisions."""
        return () if self.precision == EXACT else (self.precision, self._kind)

    def __str__(self) -> str:
        if not (found := self._checks.get(self.precision)):
            return self.precision
        return (
            f"{self.precision} on {self._kind}; cosine to fp32 {found['mean_cosine']:.4f} "
            f"(at least {found['least_cosine']:.4f}) on {found['inputs']} inputs"
        )

    def inputs_to_check(self, new_inputs: int) -> int:
        """How many of these to check first: until a precision is proven, then once on new data."""
        if self.precision == EXACT:
            return 0
        wanted = FIRST_CHECK - self._checks.get(self.precision, {}).get("inputs", 0)
        if new_inputs >= _CHECKED_AGAIN_FROM and not self._was_checked:
            wanted = max(wanted, _LATER_CHECK)
        return max(0, min(wanted, new_inputs))

    @torch.no_grad()
    def check(
        self,
        graph: Callable[[], nn.Module],
        inputs: Tensor,
        compared: Callable[[Sequence[Tensor]], Sequence[Tensor]] = tuple,
    ) -> None:
        """Moves on to the next precision for as long as one fails on these inputs.

        `compared` turns the graph's outputs into what has to agree with fp32.
        """
        exact = compared(graph()(inputs))
        while (precision := self.precision) != EXACT:
            try:
                found = self._measured(precision, compared(self._low(graph, inputs)), exact)
            except (CapsightError, torch.OutOfMemoryError):
                raise
            except Exception as error:  # Each exporter and runtime has exceptions of its own.
                found = {"failed": error_line(error)[:200]}
            self._checks[precision] = found
            with suppress(OSError):  # Without a cache, the next process checks again.
                content = {"format_version": FORMAT_VERSION, "precisions": self._checks}
                write_json(self._folder / CHECKS, content)
            if "failed" not in found:
                break
            self._report(f"The {self.name} does not run in {precision} here: {found['failed']}.")
            self._converted.pop(precision, None)
            for path in self._files(precision):
                path.unlink(missing_ok=True)
        self._was_checked = self._was_checked or len(inputs) >= _LATER_CHECK

    @torch.no_grad()
    def __call__(self, graph: Callable[[], nn.Module], inputs: Tensor) -> tuple[Tensor, ...]:
        """`graph` gives the tower in torch, which is often not needed and then never loaded."""
        if self.precision != EXACT:
            outputs = self._low(graph, inputs)
            if all(output.isfinite().all() for output in outputs):  # fp16 can overflow.
                return outputs
        return graph()(inputs)

    def _measured(
        self, precision: str, found: Sequence[Tensor], exact: Sequence[Tensor]
    ) -> dict[str, Any]:
        pairs = zip(found, exact, strict=True)
        each = [cosine_similarity(one.flatten(1), other.flatten(1)) for one, other in pairs]
        cosines = torch.stack(each).amin(dim=0).nan_to_num(0.0).cpu()
        earlier = self._checks.get(precision) or {"inputs": 0, "mean_cosine": 0, "least_cosine": 1}
        inputs, mean, least = earlier["inputs"] + len(cosines), cosines.mean(), cosines.min()
        total = earlier["inputs"] * earlier["mean_cosine"] + cosines.sum().item()
        measured = {
            "inputs": inputs,
            "mean_cosine": total / inputs,
            "least_cosine": min(earlier["least_cosine"], least.item()),
        }
        # Judged on these inputs alone, which many good ones of other data must not outweigh.
        if least < LEAST_COSINE or (len(cosines) >= _LATER_CHECK and mean < MEAN_COSINE):
            return measured | {"failed": f"its cosine to fp32 is {mean:.3f} (at least {least:.3f})"}
        return measured

    def _low(self, graph: Callable[[], nn.Module], inputs: Tensor) -> tuple[Tensor, ...]:
        precision = self.precision
        if self._device.type == "cuda":
            with Hardware(self._device, precision).autocast():
                return tuple(output.float() for output in graph()(inputs))
        if precision not in self._converted:
            found = self._stored(precision) or self._convert(graph(), inputs[:1], precision)
            self._converted[precision] = found
        return self._converted[precision](inputs)

    def _files(self, precision: str) -> list[Path]:
        """A converted tower's name holds its checksum."""
        return sorted(self._folder.glob(f"{precision}.*.blob"))

    def _stored(self, precision: str) -> OpenVinoGraph | None:
        for path in self._files(precision):
            with suppress(OSError, RuntimeError):
                if path.name == _file_name(precision, content := path.read_bytes()):
                    found = OpenVinoGraph.from_bytes(content)
                    with suppress(OSError):
                        self._folder.touch()
                    return found
                path.unlink()
        return None

    def _convert(self, graph: nn.Module, example: Tensor, precision: str) -> OpenVinoGraph:
        self._report(f"Converting the {self.name} to {precision}, once for this machine")
        converted = OpenVinoGraph.converted(graph, example, precision)
        with suppress(OSError):
            content = converted.as_bytes()
            write_atomically(self._folder / _file_name(precision, content), content)
            keep_newest(self._folder.parent, _TOWERS_KEPT)
        return converted


def _file_name(precision: str, content: bytes) -> str:
    return f"{precision}.{zlib.crc32(content):08x}.blob"
