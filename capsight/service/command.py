"""The action `serve`. Nothing heavy is imported, so that --help answers at once."""

import os
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Annotated

from capsight.api.parameters import DataSettings, Device, ModelName, PathLike
from capsight.api.session import Session
from capsight.errors import CapsightError
from capsight.utils.origins import App, is_loopback
from capsight.utils.process import without_collecting
from capsight.utils.terminal import report

KEY = "CAPSIGHT_API_KEY"
_SECONDS_TO_FINISH = 10


def serve(
    model: ModelName,
    *,
    index: Annotated[PathLike | None, "the index to search; with --source, default: index"] = None,
    source: Annotated[str | None, "build the index from these images, and keep it current"] = None,
    refresh: Annotated[float, "seconds between two looks at the source"] = 30,
    port: Annotated[int, "the port; 0 takes a free one"] = 8000,
    host: Annotated[str, f"the address to listen on; any but loopback needs {KEY}"] = "127.0.0.1",
    allow_host: Annotated[Sequence[str], "another name that browsers reach the service by"] = (),
    corrections: Annotated[
        PathLike | None, "the file for feedback and reviews; default: data.corrections"
    ] = None,
    reading: DataSettings = None,
    device: Device = "auto",
) -> None:
    """Serve a model and a search page, and follow its alias, until Ctrl-C."""
    key = os.environ.get(KEY, "").strip() or None
    if not (key or is_loopback(host)):
        raise CapsightError(
            f"Others can reach --host {host}, so it needs an API key. Set {KEY} to a long secret."
        )
    if reading and not source:
        raise CapsightError("The options for reading a source apply only to --source. Add that.")
    session = Session.here()
    with suppress(KeyboardInterrupt), _listening(host, port) as listener, ExitStack() as stack:
        with without_collecting():
            from threadpoolctl import threadpool_limits

            from capsight.service.app import build_app
            from capsight.service.corrections_file import CorrectionsFile
            from capsight.service.guard import Guard
            from capsight.service.indexes import Indexes
            from capsight.service.switching import ModelSwitch

        # Between NumPy's small products, its idle threads would spin on the towers' cores.
        stack.enter_context(threadpool_limits(1, "blas"))
        folder = Path(index or "index").absolute()
        indexes = Indexes(session, folder, source, reading, device) if index or source else None
        models = ModelSwitch(session, os.fspath(model), indexes, device, refresh, report)
        if indexes:
            stack.enter_context(indexes.opened())
        default_file, audit = session.review_files()
        app = build_app(models, CorrectionsFile(Path(corrections or default_file), report), audit)
        names = [*allow_host, *([] if is_loopback(host) else [host, socket.gethostname()])]
        stack.enter_context(_answering(models.metrics.counting(Guard(app, key, names)), listener))
        models.load_first()
        address = f"[{host}]" if ":" in host else host
        print(f"Open http://{address}:{listener.getsockname()[1]}; Ctrl-C stops it.", flush=True)
        models.run()


def _listening(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise CapsightError(
            f"Cannot listen on port {port} of {host} ({error}). Give another --port or --host."
        ) from error
    # Connections inherit it. Otherwise each answer's body waits 40 ms for its headers' ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@contextmanager
def _answering(app: App, listener: socket.socket) -> Iterator[None]:
    """Runs uvicorn in a thread, so that Ctrl-C reaches the main one, which may be indexing."""
    import uvicorn

    config = uvicorn.Config(
        app,
        log_level="error",
        ws="none",
        lifespan="off",
        headers=[("X-Content-Type-Options", "nosniff")],
    )
    server = uvicorn.Server(config)
    (thread := threading.Thread(target=server.run, args=([listener],), daemon=True)).start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join(_SECONDS_TO_FINISH)
