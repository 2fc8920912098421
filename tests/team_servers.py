"""A team's servers, on loopback: PostgreSQL, an S3 store, MLflow and Prefect."""

import contextlib
import glob
import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.request

import pytest

from capsight.utils.subprocesses import stop_with_descendants, tool_environment

DATABASE_PASSWORD, S3_SECRET, WEB_PASSWORD = "database-0f3a91", "storage-77c2e5b1", "web-5d81be44"
SECRETS = (DATABASE_PASSWORD, S3_SECRET, WEB_PASSWORD)


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [socket.getsockname()[1] for socket in sockets]


def until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while True:
        try:
            if result := condition():
                return result
        except Exception:
            if time.monotonic() > deadline:
                raise
        assert time.monotonic() < deadline
        time.sleep(1)


def call(url, body=None):
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    for tries_left in reversed(range(10)):
        try:
            with urllib.request.urlopen(request, timeout=60) as response:
                text = response.read()
            break
        except urllib.error.HTTPError as error:
            # Prefect's answer while its SQLite database is busy; its own client tries again too.
            if error.code != 503 or not tries_left:
                raise
            time.sleep(1)
    return json.loads(text) if text.startswith((b"{", b"[")) else text


@contextlib.contextmanager
def running(*command, log, env=None, **options):
    with open(log, "wb") as output:
        process = subprocess.Popen(
            [*map(str, command)],
            env=tool_environment() | (env or {}),
            stdout=output,
            stderr=output,
            **options,
        )
    try:
        yield process
    finally:
        stop_with_descendants(process)


def program(name, *places):
    found = shutil.which(name) or next((p for place in places for p in glob.glob(place)), None)
    if not found:
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop(f"{name} is needed: see docs/development.md")
    return found


@contextlib.contextmanager
def postgresql(logs):
    initdb = program("initdb", "/usr/lib/postgresql/*/bin/initdb")
    # It refuses to run as root.
    user, (port,) = "nobody" if os.getuid() == 0 else None, free_ports(1)
    with tempfile.TemporaryDirectory() as home:
        with open(f"{home}/password", "w") as file:
            file.write(DATABASE_PASSWORD)
        if user:
            shutil.chown(home, user)
        setup = [
            initdb,
            "data",
            "-U",
            "mlflow",
            "-A",
            "scram-sha-256",
            "--pwfile",
            "password",
            "-N",
        ]
        subprocess.run(setup, cwd=home, user=user, check=True, capture_output=True)
        server = (
            initdb.removesuffix("initdb") + "postgres",
            "-D",
            "data",
            "-h",
            "127.0.0.1",
            "-p",
            port,
        )
        with running(*server, "-k", home, "-F", log=logs / "postgres.log", cwd=home, user=user):
            until(lambda: "ready to accept" in (logs / "postgres.log").read_text())
            yield f"postgresql+psycopg2://mlflow:{DATABASE_PASSWORD}@127.0.0.1:{port}/postgres"


@contextlib.contextmanager
def s3_store(folder):
    """Gives a client, and the environment with which others reach it."""
    import boto3

    identity = {"name": "team", "credentials": [{"accessKey": "team", "secretKey": S3_SECRET}]}
    identity["actions"] = ["Admin", "Read", "Write", "List"]
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    (folder / "s3").mkdir()
    names = [
        f"{part}.port{kind}"
        for part in ("s3", "master", "volume", "filer")
        for kind in ("", ".grpc")
    ]
    ports = free_ports(len(names))
    flags = [f"-{name}={port}" for name, port in zip(names, ports, strict=True)]
    flags += ["-ip=127.0.0.1", "-s3", "-s3.config=s3.json", "-s3.port.iceberg=0", "-dir=s3"]
    flags += ["-master.volumeSizeLimitMB=64", "-volume.max=64", "-volume.preStopSeconds=0"]
    endpoint = f"http://127.0.0.1:{ports[0]}"
    with running(program("weed"), "server", *flags, log=folder / "weed.log", cwd=folder):
        client = boto3.client(
            "s3",
            "us-east-1",
            endpoint_url=endpoint,
            aws_access_key_id="team",
            aws_secret_access_key=S3_SECRET,
        )
        until(lambda: client.create_bucket(Bucket="team"))
        keys = {"AWS_ACCESS_KEY_ID": "team", "AWS_SECRET_ACCESS_KEY": S3_SECRET}
        place = {"AWS_ENDPOINT_URL": endpoint, "AWS_DEFAULT_REGION": "us-east-1"}
        yield client, keys | place | {"AWS_EC2_METADATA_DISABLED": "true"}


@contextlib.contextmanager
def mlflow_and_prefect(folder, database, storage):
    ports = free_ports(2)
    mlflow, prefect = (f"http://127.0.0.1:{port}" for port in ports)
    tracking = ("mlflow", "server", "--artifacts-destination", "s3://team/mlflow", "--workers", 1)
    settings = storage | {
        "MLFLOW_BACKEND_STORE_URI": database,
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "PREFECT_HOME": str(folder / "prefect"),
        "PREFECT_API_URL": f"{prefect}/api",
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
    }
    with contextlib.ExitStack() as stack:
        for command, port in zip((tracking, ("prefect", "server", "start")), ports, strict=True):
            log = folder / f"{command[0]}.log"
            stack.enter_context(
                running(
                    *command,
                    "--host",
                    "127.0.0.1",
                    "--port",
                    port,
                    log=log,
                    env=settings,
                    cwd=folder,
                )
            )
        until(lambda: call(f"{mlflow}/health") and call(f"{prefect}/api/health"), 150)
        yield mlflow, prefect
