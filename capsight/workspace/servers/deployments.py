"""Gives a workspace its own work pool and deployments on a Prefect server that others may use."""

import os
import re
import sys
import uuid
from pathlib import Path
from typing import NamedTuple

from capsight.config.documents import dump_yaml, read_document
from capsight.pipeline.paths import WorkspacePaths
from capsight.utils.files import read_if_sound, write_atomically, write_json

FORMAT_VERSION = 1
USUAL_POOL = "capsight"
JOBS, LIMIT = "CAPSIGHT_JOBS", "CAPSIGHT_CONCURRENCY_LIMIT"
"""The variables in which a worker tells its runs how many share it, and under which limit."""
_IDENTITY = WorkspacePaths.state / "identity.json"


class Names(NamedTuple):
    pool: str

    def of(self, deployment: str) -> str:
        return deployment + self.pool.removeprefix(USUAL_POOL)


def workspace_id(paths: WorkspacePaths) -> str:
    """A workspace's id, which stays with a workspace that moves. A copy gets its own."""
    stored = read_if_sound(paths.root / _IDENTITY, FORMAT_VERSION, "id", "root")
    if stored and stored["root"] != str(paths.root):
        original = read_if_sound(Path(stored["root"]) / _IDENTITY, FORMAT_VERSION, "id")
        stored = None if original and original["id"] == stored["id"] else stored
    current_id = stored["id"] if stored else uuid.uuid4().hex
    identity = {"format_version": FORMAT_VERSION, "id": current_id, "root": str(paths.root)}
    write_json(paths.root / _IDENTITY, identity)
    return current_id


def write_deployments(paths: WorkspacePaths, names: Names) -> Path:
    """prefect.yaml, with these names for what it puts in the usual pool."""
    file = paths.root / "prefect.yaml"
    if names.pool == USUAL_POOL:
        return file
    document = read_document(file)
    for deployment in document.get("deployments") or ():
        if (deployment.get("work_pool") or {}).get("name") == USUAL_POOL:
            deployment["name"] = names.of(deployment["name"])
            deployment["work_pool"] = deployment["work_pool"] | {"name": names.pool}
    write_atomically(renamed := paths.state / file.name, dump_yaml(document).encode())
    return renamed


def _claim_pool(paths: WorkspacePaths, is_embedded_server: bool, jobs: int) -> str:
    """The usual name goes to the first workspace that asks: the server allows one pool of it."""
    from prefect.client.orchestration import get_client
    from prefect.client.schemas.actions import WorkPoolCreate, WorkPoolUpdate
    from prefect.exceptions import ObjectAlreadyExists
    from prefect.workers.process import ProcessWorker

    workspace = workspace_id(paths)
    description = f"Serves the capsight workspace {workspace}."
    folder = re.sub(r"[^A-Za-z0-9]+", "-", paths.root.name).strip("-")[:30] or "workspace"
    template = ProcessWorker.get_default_base_job_template()
    with get_client(sync_client=True) as client:
        mine = (pool.name for pool in client.read_work_pools() if pool.description == description)
        for name in (
            *mine,
            USUAL_POOL,
            f"{USUAL_POOL}-{folder}",
            f"{USUAL_POOL}-{folder}-{workspace[:8]}",
        ):
            pool = WorkPoolCreate(
                name=name, type="process", description=description, base_job_template=template
            )
            try:
                client.create_work_pool(pool)
            except ObjectAlreadyExists:
                theirs = client.read_work_pool(name).description
                if not (theirs == description or is_embedded_server):
                    continue
                client.update_work_pool(name, WorkPoolUpdate(description=description))
            break
        client.upsert_global_concurrency_limit_by_name(name, jobs)
    return name


if __name__ == "__main__":
    # A process, because Prefect reads its settings when it is imported.
    print(_claim_pool(WorkspacePaths(Path.cwd()), sys.argv[1] == "embedded", int(os.environ[JOBS])))
