"""From images to rows. Threads decode the next batches, beside the model if a core is free."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from capsight.config.sections.tasks import DEFAULT_TEMPLATE, DecodingConfig
from capsight.data.images import UnreadableImageError, open_image
from capsight.data.io.file_errors import MissingFileError, UnreadableFileError
from capsight.data.io.locations import Location
from capsight.data.text.normalization import valid_text
from capsight.errors import CapsightError
from capsight.inference.bundle import Bundle
from capsight.inference.joint_space import classifier, image_embeddings
from capsight.inference.model import Batch, write_captions
from capsight.models.hardware import choose_hardware
from capsight.prediction.sources import Item, has_same_content, has_version, is_deleted, row_stamp
from capsight.utils.parallel import usable_cores
from capsight.utils.terminal import warn

Row = dict[str, Any]
"""`image` and `stamp`; then `embedding` and what was asked for, or `error`.

A row with an error has no stamp, so its image is tried again by the next call.
"""
SAME, DELETED, UNREACHABLE = "is_same", "is_deleted", "is_unreachable"
"""Flags of a row: only its stamp is new; its file is gone; its file could not be reached."""
_REQUESTS_AT_ONCE = 16


@dataclass(frozen=True)
class Asked:
    """Besides the embedding."""

    decoding: DecodingConfig | None = None
    labels: tuple[str, ...] | None = None
    """None: no label. Empty: a classifier's own classes."""
    templates: tuple[str, ...] = (DEFAULT_TEMPLATE,)
    pooled: bool = False
    """The backbone's features, in place of the embedding."""


class Task(NamedTuple):
    item: Item
    known: str | None = None
    """The stamp of its earlier row. If that still holds, it gives no row."""


class Predictor:
    def __init__(self, bundle: Bundle, asked: Asked, device: str, batch_size: int) -> None:
        if batch_size < 1:
            raise CapsightError(f"batch_size cannot be {batch_size}. Give 1 or more.")
        self._bundle, self._asked, self._batch_size = bundle, asked, batch_size
        self._device = choose_hardware(device).device
        network = bundle.network.place(self._device).eval()
        self._classify = None
        if asked.decoding:
            _ = network.captioner, bundle.require_tokenizer().encode_prompt(asked.decoding.prompt)
        if asked.labels:
            self._classify = classifier(bundle, asked.labels, asked.templates, warn)
        elif asked.labels is not None and not (network.has_head and network.objective.classifies):
            raise CapsightError(
                "This model has no classes of its own. Name some, as in --labels cat,dog."
            )

    def rows(self, tasks: Iterable[Task]) -> Iterator[list[Row]]:
        """In order, a batch at a time."""
        batch: list[tuple[Row, NDArray[np.uint8] | None]] = []
        for loaded in self._loaded(tasks):
            batch.append(loaded)
            if len(batch) == self._batch_size:
                yield self._completed(batch)
                batch = []
        if batch:
            yield self._completed(batch)

    def _loaded(self, tasks: Iterable[Task]) -> Iterator[tuple[Row, NDArray[np.uint8] | None]]:
        # Pillow releases the GIL. Where the model fills every core, a decoder beside it stalls
        # one of its threads, and the others wait for that one. So the two then take turns.
        cores, threads = usable_cores(), torch.get_num_threads()
        is_on_cpu = self._device.type == "cpu"
        takes_turns = is_on_cpu and threads >= cores
        decoders = min(32, threads if is_on_cpu else cores)
        pools = {
            False: ThreadPoolExecutor(decoders),
            True: ThreadPoolExecutor(max(decoders, _REQUESTS_AT_ONCE)),
        }
        pending: deque[Future[Any]] = deque()
        try:
            for task in tasks:
                is_remote = isinstance(task.item.image, Location) and bool(task.item.image.fs)
                pending.append(pools[is_remote].submit(self._load, task))
                if len(pending) < 2 * self._batch_size + _REQUESTS_AT_ONCE:
                    continue
                count = len(pending) if takes_turns and not is_remote else 1
                yield from filter(None, [pending.popleft().result() for _ in range(count)])
            yield from filter(None, [future.result() for future in pending])
        finally:
            for pool in pools.values():
                pool.shutdown(cancel_futures=True)

    def _load(self, task: Task) -> tuple[Row, NDArray[np.uint8] | None] | None:
        item, view = task.item, self._bundle.preprocessing
        row: Row = {"image": item.name, "stamp": None}
        if item.image is None:
            return row | {"error": item.error}, None
        try:
            # Before it is read, so that a change meanwhile is seen the next time.
            if has_version(task.known, version := item.version()):
                return None
            content = item.image if isinstance(item.image, bytes) else item.image.read()
            if has_same_content(task.known, stamp := row_stamp(version, content)):
                return None if stamp == task.known else (row | {"stamp": stamp, SAME: True}, None)
            pixels = np.asarray(view.resize(open_image(content, None, view.pixel_range)))
            return row | {"stamp": stamp}, pixels
        except UnreadableImageError as error:
            return row | {"error": valid_text(error.cause)}, None
        except UnreadableFileError as error:
            fault = DELETED if _is_deleted(item.image, error) else UNREACHABLE
            return row | {"error": valid_text(error.cause), fault: True}, None

    @torch.no_grad()
    def _completed(self, loaded: list[tuple[Row, NDArray[np.uint8] | None]]) -> list[Row]:
        bundle, asked = self._bundle, self._asked
        read = [row for row, pixels in loaded if pixels is not None]
        if read:
            pixels = torch.from_numpy(np.stack([own for _, own in loaded if own is not None]))
            images = bundle.preprocessing.normalize(pixels, self._device)
            features = bundle.network.features(images)
            vectors = features.pooled if asked.pooled else image_embeddings(bundle, features.pooled)
            columns: dict[str, Any] = {"embedding": vectors.cpu().numpy().copy()}
            if asked.decoding:
                written = write_captions(bundle, Batch(images, features), asked.decoding)
                columns["caption"] = [bundle.require_tokenizer().decode(own) for own, _ in written]
            if self._classify:
                found = self._classify(columns["embedding"])
                columns["label"] = [own.label for own in found]
                columns["score"] = [own.scores[own.label] for own in found]
            elif asked.labels is not None:
                scores, classes = bundle.network.textual(features.pooled).softmax(dim=1).max(dim=1)
                columns["label"] = [bundle.classes[own] for own in classes.tolist()]
                columns["score"] = scores.tolist()
            for place, row in enumerate(read):
                row |= {name: values[place] for name, values in columns.items()}
        return [row for row, _ in loaded]


def _is_deleted(image: Location | bytes, error: UnreadableFileError) -> bool:
    if not (isinstance(error, MissingFileError) and isinstance(image, Location)):
        return False
    return bool(image.fs) or os.path.isfile(image.on_disk) or is_deleted(image.on_disk)
