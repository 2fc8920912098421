"""Prefect's server and worker, and the MLflow UI, on loopback."""

import contextlib
import os
import shlex
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from capsight.errors import CapsightError, TransientError
from capsight.pipeline.paths import WorkspacePaths
from capsight.pipeline.runs.shares import usual_jobs
from capsight.utils.files import read_json, write_json
from capsight.utils.locks import is_held, locked
from capsight.utils.secrets import without_credentials
from capsight.utils.subprocesses import (
    run_tool,
    scripts_folder,
    stop_with_descendants,
    tool_environment,
)
from capsight.workspace.servers import deployments

_HOST = "127.0.0.1"
_USUAL_PREFECT_PORT, _USUAL_MLFLOW_PORT = 4200, 5000
_PREFECT_SERVER = (sys.executable, "-P", "-m", f"{__package__}.prefect_server")

_SECONDS_TO_START = 180
_ADDRESSES, _LOCK = WorkspacePaths.state / "servers.json", WorkspacePaths.state / "servers.lock"


@dataclass(frozen=True)
class Addresses:
    prefect_api: str
    mlflow_ui: str
    deployment: str = "local"

    @property
    def prefect_ui(self) -> str:
        return self.prefect_api.removesuffix("/api")

    def mlflow_page(self, route: str) -> str:
        # Else the UI opens on its views for language models.
        return f"{self.mlflow_ui}/#{route}?workflowType=machine_learning"

    def instructions(self) -> str:
        return f"""
Prefect  {without_credentials(self.prefect_ui)}
MLflow   {self.mlflow_page("/experiments")}

In a second terminal:

  export PATH={shlex.quote(scripts_folder())}:"$PATH"
  export PREFECT_API_URL={shlex.quote(without_credentials(self.prefect_api))} DO_NOT_TRACK=true
  prefect deployment run pretrain-flow/{self.deployment} --watch

To change values for one run, add: -p 'overrides={{"train.steps": 500}}'
Ctrl-C stops everything."""


def running_servers(root: Path) -> Addresses | None:
    """The addresses of a `capsight up` that is running in this workspace now."""
    is_up = (root / _ADDRESSES).exists() and is_held(root / _LOCK)
    return Addresses(**read_json(root / _ADDRESSES)) if is_up else None


def mlflow_page(paths: WorkspacePaths, route: str) -> str:
    """A link to MLflow. With no UI running, it points where `capsight up` usually puts one."""
    usual = Addresses("", f"http://{_HOST}:{_USUAL_MLFLOW_PORT}")
    running = (
        Addresses("", str(paths.store)) if paths.store.is_server else running_servers(paths.root)
    )
    return (running or usual).mlflow_page(route)


def configured_prefect_api() -> str | None:
    """The server that the environment names, if any. It must be listening."""
    address = os.environ.get("PREFECT_API_URL")
    if address and not is_listening(address):
        raise TransientError(
            f"PREFECT_API_URL is {without_credentials(address)}, but nothing answers there. "
            "Start that server, or unset the variable to use an embedded one."
        )
    return address or None


class Servers:
    def __init__(self, paths: WorkspacePaths) -> None:
        self._paths, self._root = paths, paths.root
        self._children: dict[str, subprocess.Popen[bytes]] = {}
        self._environment = {"CAPSIGHT_WORKSPACE": str(paths.root), **paths.prefect_environment()}

    @contextlib.contextmanager
    def running(
        self, prefect_port: int | None, mlflow_port: int | None, jobs: int | None = None
    ) -> Iterator[Addresses]:
        """A server that the environment names is used, not started."""
        busy = f"`capsight up` is running in {self._root} already. Use that one, or stop it."
        with locked(self._root / _LOCK, 1, busy), contextlib.ExitStack() as stack:
            (self._root / _ADDRESSES).unlink(missing_ok=True)
            stack.callback(self.stop)
            stack.callback((self._root / _ADDRESSES).unlink, missing_ok=True)
            api, ui = self._prefect(prefect_port), self._mlflow(mlflow_port)
            addresses = Addresses(api, ui, self._deploy(api, jobs or usual_jobs()).of("local"))
            if "mlflow" in self._children:
                self._await(f"{addresses.mlflow_ui}/health")
            write_json(self._root / _ADDRESSES, vars(addresses))
            yield addresses

    @contextlib.contextmanager
    def starting_prefect_alone(self) -> Iterator[tuple[str, Callable[[], None]]]:
        """Starts Prefect's API for one command. Yields its address, and a wait for it."""
        port = _choose_port(0, 0, "")
        self._environment["PREFECT_SERVER_UI_ENABLED"] = "false"
        self._environment["PREFECT_API_BLOCKS_REGISTER_ON_START"] = "false"

        address = f"http://{_HOST}:{port}/api"
        # Two servers must not both migrate the database.
        with locked(self._paths.lock_file("prefect")):
            self._start("prefect", *_PREFECT_SERVER, str(port), "--api-alone")
            yield address, lambda: self._await(f"{address}/health")

    def check(self) -> None:
        for name, child in self._children.items():
            if child.poll() is not None:
                raise CapsightError(f"{name} stopped. The cause is in {self._log(name)}.")

    def _prefect(self, port: int | None) -> str:
        if address := configured_prefect_api():
            return address
        port = _choose_port(port, _USUAL_PREFECT_PORT, "--prefect-port")
        address = f"http://{_HOST}:{port}/api"
        self._environment["PREFECT_API_URL"] = address
        self._environment["PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT"] = "false"
        self._start("prefect", *_PREFECT_SERVER, str(port))
        return address

    def _mlflow(self, port: int | None) -> str:
        if (store := self._paths.store).is_server:
            return str(store)
        store.check()
        if store.is_still_to_be_made:
            from capsight.tracking.store import create_embedded

            create_embedded(store)
            store.check()
        port = _choose_port(port, _USUAL_MLFLOW_PORT, "--mlflow-port")
        # Through the environment, where a database password does not show in `ps`.
        self._environment["MLFLOW_BACKEND_STORE_URI"] = store.uri
        self._environment["MLFLOW_SERVER_ENABLE_JOB_EXECUTION"] = "false"
        options = ("--host", _HOST, "--port", str(port), "--workers", "1")
        self._start("mlflow", "mlflow", "server", *options, "--no-serve-artifacts")
        return f"http://{_HOST}:{port}"

    def _deploy(self, api: str, jobs: int) -> deployments.Names:
        def run(*command: str) -> str:
            return run_tool(*command, folder=self._root, environment=self._environment)

        if is_embedded := "prefect" in self._children:
            self._await(f"{api}/health")
        self._environment[deployments.JOBS] = str(jobs)
        claim = ("-P", "-m", deployments.__name__, "embedded" if is_embedded else "shared")
        names = deployments.Names(run(sys.executable, *claim).splitlines()[-1])
        file = deployments.write_deployments(self._paths, names)
        self._environment["CAPSIGHT_WORK_POOL"] = names.pool
        run("prefect", "--no-prompt", "deploy", "--all", "--prefect-file", str(file))
        self._environment |= {"PREFECT_WORKER_QUERY_SECONDS": "3", deployments.LIMIT: names.pool}
        self._start("worker", "prefect", "worker", "start", "--pool", names.pool)
        return names

    def _start(self, name: str, *command: str) -> None:
        with self._log(name).open("wb") as log:
            self._children[name] = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.guard", str(os.getpid()), *command],
                cwd=self._root,
                env=tool_environment() | self._environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                # Out of Ctrl-C's reach, so that the worker can be stopped before its server.
                start_new_session=True,
            )

    def _await(self, url: str) -> None:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        deadline = time.monotonic() + _SECONDS_TO_START
        while time.monotonic() < deadline:
            self.check()
            with contextlib.suppress(OSError), direct.open(url, timeout=5):
                return
            time.sleep(0.05)
        raise CapsightError(f"{url} did not answer. See the logs in {self._paths.state}.")

    def stop(self) -> None:
        if worker := self._children.pop("worker", None):
            stop_with_descendants(worker)
        stop_with_descendants(*self._children.values())

    def _log(self, name: str) -> Path:
        return self._paths.state / f"{name}.log"


def _choose_port(requested: int | None, usual: int, flag: str) -> int:
    """The port asked for, or else the usual one, or else any that is free."""
    for port in (usual, 0) if requested is None else (requested,):
        with socket.socket() as probe, contextlib.suppress(OSError, OverflowError):
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((_HOST, port))
            return probe.getsockname()[1]
    raise CapsightError(f"Port {requested} is taken or not allowed. Give another {flag}.")


def is_listening(url: str) -> bool:
    try:
        urllib.request.urlopen(f"{without_credentials(url)}/health", timeout=10).close()
    except urllib.error.HTTPError:
        return True  # It answered, if only to ask for credentials.
    except (OSError, ValueError):
        return False
    return True
