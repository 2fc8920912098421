"""The same rows from a Ray cluster. Its nodes need capsight, and the source at the same path."""

import logging
import pickle
import tempfile
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from capsight.config.sections.runtime import RayConfig
from capsight.errors import CapsightError, TransientError, error_line
from capsight.inference.bundle import Bundle
from capsight.inference.predictor import PredictionRequest, PredictionRow, Predictor
from capsight.prediction.rows import PendingImage, predicted_rows
from capsight.ray_cluster import connected
from capsight.utils.batching import batched
from capsight.utils.process import claim_process

# A round is listed in this process's memory, and starts its workers anew.
_IMAGES_IN_A_ROUND, _BYTES_IN_A_ROUND, _BATCHES_IN_A_BLOCK = 200_000, 2**30, 8


class _Worker:
    def __init__(
        self, files: list[Any], request: PredictionRequest, device: str, batch_size: int
    ) -> None:
        import ray

        claim_process()
        self._folder = tempfile.TemporaryDirectory()
        for name, content in ray.get(files[0]).items():
            (path := Path(self._folder.name, name)).parent.mkdir(exist_ok=True)
            path.write_bytes(content)
        predictor = Predictor(Bundle.load(Path(self._folder.name)), device)
        self._rows = partial(predicted_rows, predictor, request, batch_size)

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        (tasks,) = batch["tasks"]
        rows = list(self._rows(pickle.loads(tasks)))
        return {"rows": np.array([pickle.dumps(rows)], dtype=object)}


def rows_on_ray(
    bundle: Path,
    request: PredictionRequest,
    device: str,
    batch_size: int,
    address: str | None,
    tasks: Iterable[PendingImage],
) -> Iterator[PredictionRow]:
    with connected(RayConfig(enabled=True, address=address)) as ray:
        from ray import data

        context = data.DataContext.get_current()
        context.enable_progress_bars, context.execution_options.preserve_order = False, True
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        resources = ray.cluster_resources()
        on_gpus = device != "cpu" and resources.get("GPU", 0) > 0
        if device == "cuda" and not on_gpus:
            raise CapsightError("The device is set to cuda, but Ray has no GPU. Set it to auto.")
        workers, files = int(resources["GPU" if on_gpus else "CPU"]), ray.put(_files_of(bundle))
        for blocks in _rounds(tasks, batch_size * _BATCHES_IN_A_BLOCK):
            listed = data.from_items(
                [{"tasks": block} for block in blocks], override_num_blocks=len(blocks)
            )
            done = listed.map_batches(
                _Worker,
                batch_size=1,
                fn_constructor_args=([files], request, "cuda" if on_gpus else "cpu", batch_size),
                compute=data.ActorPoolStrategy(min_size=1, max_size=min(workers, len(blocks))),
                num_cpus=1,
                num_gpus=int(on_gpus),
            )
            try:
                yield from (
                    row for block in done.iter_rows() for row in pickle.loads(block["rows"])
                )
            except ray.exceptions.RayError as error:
                cause = error_line(error, -1)
                raise TransientError(
                    f"Ray failed ({cause}). Run the same command again to resume."
                ) from error


def _files_of(bundle: Path) -> dict[str, bytes]:
    files = (path for path in bundle.rglob("*") if path.is_file())
    return {str(path.relative_to(bundle)): path.read_bytes() for path in files}


def _rounds(tasks: Iterable[PendingImage], block_size: int) -> Iterator[list[bytes]]:
    blocks, size = list[bytes](), 0
    for block in batched(tasks, block_size):
        blocks.append(pickle.dumps(block))
        size += len(blocks[-1])
        if len(blocks) * block_size >= _IMAGES_IN_A_ROUND or size >= _BYTES_IN_A_ROUND:
            yield blocks
            blocks, size = [], 0
    if blocks:
        yield blocks
