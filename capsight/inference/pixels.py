"""The one loop that turns images into batches, for prediction, evaluation and serving."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from capsight.data.images import ImageInput, open_image
from capsight.data.transforms.preprocessing import Preprocessing
from capsight.utils.batching import batched
from capsight.utils.parallel import usable_cores

Input = TypeVar("Input")
Key = TypeVar("Key")
Loaded = tuple[Key, Image.Image | None]
"""The caller's key for an image, and the image unless it was not read."""
_REQUESTS_AT_ONCE = 16


class PixelBatch(NamedTuple, Generic[Key]):
    keys: list[Key]
    """The keys of all its inputs, in order."""
    read: list[Key]
    """The keys of the inputs that gave an image."""
    crops: list[NDArray[np.uint8]]
    images: Tensor
    """The crops, normalised and on the device."""


def opening(view: Preprocessing) -> Callable[[ImageInput], Loaded[dict[str, Any]]]:
    """A loader for inputs that must all be readable. Each key is an empty row to fill."""
    return lambda image: ({}, open_image(image, None, view.pixel_range))


def pixel_batches(
    inputs: Iterable[Input],
    load: Callable[[Input], Loaded[Key]],
    view: Preprocessing,
    size: int,
    device: torch.device,
    is_remote: Callable[[Input], bool] = lambda _: False,
) -> Iterator[PixelBatch[Key]]:
    """Batches in the inputs' order. Threads call `load`, and resize what it returns."""

    def cropped(source: Input) -> tuple[Key, NDArray[np.uint8] | None]:
        key, image = load(source)
        return key, None if image is None else np.asarray(view.resize(image))

    for batch in batched(_in_threads(cropped, inputs, 2 * size, device, is_remote), size):
        read = [key for key, crop in batch if crop is not None]
        crops = [crop for _, crop in batch if crop is not None]
        pixels = torch.from_numpy(np.stack(crops)) if crops else None
        images = torch.empty(0) if pixels is None else view.normalize(pixels, device)
        yield PixelBatch([key for key, _ in batch], read, crops, images)


def _in_threads(
    work: Callable[[Input], Key],
    inputs: Iterable[Input],
    ahead: int,
    device: torch.device,
    is_remote: Callable[[Input], bool],
) -> Iterator[Key]:
    # Pillow releases the GIL. Where the model fills every core, a decoder beside it stalls one of
    # its threads, and the others wait for that one. So decoders and model then take turns.
    cores, threads, is_on_cpu = usable_cores(), torch.get_num_threads(), device.type == "cpu"
    takes_turns = is_on_cpu and threads >= cores
    decoders = min(32, threads if is_on_cpu else cores)
    local = ThreadPoolExecutor(decoders)
    remote = ThreadPoolExecutor(max(decoders, _REQUESTS_AT_ONCE))
    pending: deque[Future[Key]] = deque()
    try:
        for source in inputs:
            pool = remote if is_remote(source) else local
            pending.append(pool.submit(work, source))
            if len(pending) >= ahead + _REQUESTS_AT_ONCE:
                count = len(pending) if takes_turns and pool is local else 1
                yield from [pending.popleft().result() for _ in range(count)]
        yield from [future.result() for future in pending]
    finally:
        for pool in (local, remote):
            pool.shutdown(cancel_futures=True)
