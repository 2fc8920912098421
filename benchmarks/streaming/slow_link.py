"""A TCP proxy on loopback that delays each request, and counts the bytes of the answers."""

import asyncio
import multiprocessing
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit


async def _forward(
    source: asyncio.StreamReader, to: asyncio.StreamWriter, delay: float, count: Any
) -> None:
    with suppress(ConnectionError):
        while chunk := await source.read(2**20):
            await asyncio.sleep(delay)
            if count is not None:
                count.value += len(chunk)
            to.write(chunk)
            await to.drain()
    to.close()


def _serve(listener: socket.socket, endpoint: str, delay: float, count: Any) -> None:
    async def connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        there = urlsplit(endpoint)
        answers, requests = await asyncio.open_connection(there.hostname, there.port, limit=2**20)
        await asyncio.gather(
            _forward(reader, requests, delay, None), _forward(answers, writer, 0, count)
        )

    async def run() -> None:
        await (await asyncio.start_server(connect, sock=listener)).serve_forever()

    asyncio.run(run())


@contextmanager
def slow_link(endpoint: str, delay: float) -> Iterator[tuple[str, Any]]:
    """Gives its URL, and the count."""
    context = multiprocessing.get_context("spawn")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        count = context.Value("q", 0, lock=False)
        process = context.Process(target=_serve, args=(listener, endpoint, delay, count))
        process.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}", count
        finally:
            process.kill()
