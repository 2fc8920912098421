"""Sixteen clients for a minute against `mlflow models serve`. Each answer is checked."""

import base64
import json
import socket
import subprocess
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count, product
from pathlib import Path
from typing import Any

import numpy as np

import capsight
from capsight.utils.subprocesses import stop_with_descendants, tool_environment

_CLIENTS, _SECONDS = 16, 60


def measure(_: Path, scratch: Path) -> dict[str, Any]:
    capsight.Workspace.create(
        scratch, overrides={"train.steps": 100, "evaluate.shapes": None}
    ).run()
    model = capsight.load(scratch / "artifacts/model")
    cases = [
        (
            {
                "inputs": {"image": [base64.b64encode(path.read_bytes()).decode()]},
                "params": {"beam_size": beam},
            },
            model.caption(path, beam_size=beam)[0],
            model.embed(path)[0],
        )
        for path, beam in product(
            sorted(scratch.glob("data/scenes/captioned/val/*.png"))[:32], (1, 5)
        )
    ]
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def is_right(number: int) -> bool:
        body, caption, embedding = cases[number % len(cases)]
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}/invocations",
            json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        with urllib.request.urlopen(request, timeout=60) as answer:
            (row,) = json.load(answer)["predictions"]
        return row["caption"] == caption and np.allclose(row["embedding"], embedding, atol=1e-4)

    def client(first: int) -> list[tuple[str, float]]:
        outcomes, numbers = [], count(first * 5)
        while (started := time.monotonic()) < deadline:
            outcome = "error"
            with suppress(OSError):
                outcome = "right" if is_right(next(numbers)) else "wrong"
            outcomes.append((outcome, time.monotonic() - started))
        return outcomes

    serve = [
        "mlflow",
        "models",
        "serve",
        "-m",
        "models:/capsight/1",
        "--env-manager",
        "local",
        "--port",
        str(port),
    ]
    environment = tool_environment() | {"MLFLOW_TRACKING_URI": f"sqlite:///{scratch}/mlflow.db"}
    with (scratch / "server.log").open("w") as log:
        server = subprocess.Popen(serve, env=environment, stdout=log, stderr=log)
    try:
        while server.poll() is None and "Uvicorn running" not in Path(log.name).read_text():
            time.sleep(1)
        deadline = time.monotonic() + _SECONDS
        with ThreadPoolExecutor(_CLIENTS) as clients:
            outcomes = [item for all_ in clients.map(client, range(_CLIENTS)) for item in all_]
    finally:
        stop_with_descendants(server)
    counts = {
        kind: sum(value == kind for value, _ in outcomes) for kind in ("right", "wrong", "error")
    }
    return counts | {
        "median and 99th percentile, s": np.percentile(
            [value for _, value in outcomes], [50, 99]
        ).tolist()
    }
