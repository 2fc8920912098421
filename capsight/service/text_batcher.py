"""Embeds the texts of concurrent requests together, and remembers the recent ones."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import lru_cache

from torch import Tensor

from capsight.utils.vectors import Vectors

_BATCH, _REMEMBERED = 16, 4096


class TextBatcher:
    """Whichever request has the turn embeds the waiting ones too, so a lone one never waits."""

    def __init__(self, embed_texts: Callable[[list[str]], Tensor]) -> None:
        self._embed_texts, self._turn = embed_texts, threading.Lock()
        self._waiting = deque[tuple[str, Future[Vectors]]]()
        self.embed = lru_cache(_REMEMBERED)(self._embed)

    def _embed(self, text: str) -> Vectors:
        self._waiting.append((text, result := Future[Vectors]()))
        while not result.done():
            with self._turn:
                if not result.done():
                    self._run_batch()
        return result.result()

    def _run_batch(self) -> None:
        batch = [self._waiting.popleft() for _ in range(min(_BATCH, len(self._waiting)))]
        try:
            vectors = self._embed_texts([text for text, _ in batch]).numpy()
        except Exception as error:  # Each request raises it.
            for _, result in batch:
                result.set_exception(error)
        else:
            for (_, result), vector in zip(batch, vectors, strict=True):
                result.set_result(vector.copy())
