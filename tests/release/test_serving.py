"""A version behind MLflow's real scoring server, with only its own requirements installed."""

import base64
import json
import sysconfig
import urllib.error
import urllib.request
import venv
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import mlflow
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import capsight
from capsight.utils.limits import MAX_REQUEST_BYTES, MAX_REQUEST_ROWS
from registries import trained
from running import running
from support import run_stages
from team_servers import free_ports

pytestmark = [pytest.mark.pipeline, pytest.mark.xdist_group("serving")]


def closure(requirements):
    """The distributions that pip would install for them."""
    found, waiting = set(), list(map(Requirement, requirements))
    while waiting:
        wanted = waiting.pop()
        for extra in {"", *wanted.extras}:
            if (key := (canonicalize_name(wanted.name), extra)) not in found:
                found.add(key)
                with suppress(metadata.PackageNotFoundError):
                    needs = map(Requirement, metadata.requires(wanted.name) or ())
                    waiting += [
                        need
                        for need in needs
                        if not need.marker or need.marker.evaluate({"extra": extra})
                    ]
    return {name for name, _ in found}


def environment_of(names, folder):
    """A new environment with links to those distributions alone. Gives its Python."""
    venv.create(folder)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    for distribution in metadata.distributions(path=[sysconfig.get_path("purelib")]):
        if canonicalize_name(distribution.name) in names:
            for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
                with suppress(FileExistsError):
                    (packages / top).symlink_to(distribution.locate_file(top))
    return folder / "bin/python"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serving")
    run_stages(root := trained(folder / "workspace"), "register")
    client = mlflow.MlflowClient(uri := f"sqlite:///{root}/mlflow.db", uri)
    place = client.get_model_version_download_uri("capsight", "1")
    model = mlflow.artifacts.download_artifacts(place, dst_path=str(folder / "model"))
    needed = closure(Path(model, "requirements.txt").read_text().split())
    python, (port,) = environment_of(needed, folder / "venv"), free_ports(1)
    (python.parent / "uvicorn").write_text(f"#!/bin/sh\nexec '{python}' -m uvicorn \"$@\"\n")
    (python.parent / "uvicorn").chmod(0o755)
    serve = (
        "-m",
        "mlflow",
        "models",
        "serve",
        "-m",
        model,
        "--env-manager",
        "local",
        "--port",
        str(port),
    )
    with running(
        str(python), *serve, cwd=folder, env={"PATH": f"{python.parent}:/usr/bin:/bin"}
    ) as server:
        server.awaits("Uvicorn running")
        paths = sorted((root / "data/scenes/captioned/val").iterdir())
        yield SimpleNamespace(
            url=f"http://127.0.0.1:{port}/invocations",
            needed=needed,
            paths=paths,
            images=[base64.b64encode(path.read_bytes()).decode() for path in paths],
            local=capsight.load(root / "artifacts/model"),
            digest=capsight.Workspace(root).lineage("models:/capsight/1").bundle_sha256,
        )


def post(served, body):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    request = urllib.request.Request(served.url, data, {"Content-Type": "application/json"})
    try:
        with urllib.request.urlopen(request, timeout=120) as answer:
            return json.load(answer)
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def test_it_needs_neither_dvc_nor_prefect_and_says_which_version_answered(served):
    assert served.needed.isdisjoint({"capsight", "dvc", "prefect", "ray", "lancedb"})
    answer = post(served, {"inputs": {"image": served.images[:1]}})
    assert answer["model"] == {"name": "models:/capsight/1", "version": 1, "digest": served.digest}


def test_sixteen_clients_each_get_the_answer_to_their_own_request(served):
    def asked(number):
        at, settings = (
            number % 10,
            {"beam_size": 1 + number % 3, "prompt": ["", "a red"][number % 2]},
        )
        image = "data:image/png;base64," * (number % 4 == 0) + served.images[at]
        return (
            served.paths[at],
            settings,
            {"dataframe_records": [{"image": image}], "params": settings},
        )

    requests = list(map(asked, range(64)))
    with ThreadPoolExecutor(16) as clients:
        answers = list(clients.map(lambda item: post(served, item[2]), requests))
    for (path, settings, _), answer in zip(requests, answers, strict=True):
        (row,), ((caption, log_prob),) = (
            answer["predictions"],
            served.local.caption_with_scores(path, **settings),
        )
        assert (row["caption"], row["log_prob"]) == (caption, pytest.approx(log_prob, abs=1e-4))
        assert row["embedding"] == pytest.approx(served.local.embed(path)[0], abs=1e-5)


def test_a_request_past_a_limit_is_refused(served):
    one = {"inputs": {"image": served.images[:1]}}
    for body, status, cause in (
        ({"inputs": {"image": ["A" * MAX_REQUEST_BYTES]}}, 413, "32 MiB"),
        (b"[" * 200_000, 400, "nested deeper than 16"),
        ({"inputs": {"image": ["AAAA"] * (MAX_REQUEST_ROWS + 1)}}, 400, "over 1,024 rows"),
        (one | {"params": {"beam_size": 1000}}, 400, "beam_size"),
        (one | {"params": {"beam_size": 0}}, 400, "beam_size"),
    ):
        code, said = post(served, body)
        assert (code, cause in said, "Traceback" in said) == (status, True, False), said
    assert "predictions" in post(served, one)
