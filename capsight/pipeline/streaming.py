"""A workspace's data and checkpoints behind a URL, for hosts that do not hold them."""

import pickle
from dataclasses import replace
from pathlib import Path

from capsight.config.sections.data import is_url
from capsight.config.sections.runtime import RuntimeConfig
from capsight.data.shards import Shards
from capsight.data.streaming.cache import ShardCache
from capsight.data.streaming.shards import Catalog, StreamedShards
from capsight.data.streaming.store import Digest, Store
from capsight.errors import CapsightError
from capsight.pipeline.dvc.stage import locked_stages
from capsight.pipeline.paths import WorkspacePaths
from capsight.pipeline.run_state import RunState
from capsight.training.remote_checkpoints import RemoteCheckpoints
from capsight.utils.locks import locked

DVC_REMOTE = "dvc"
_INPUTS = (WorkspacePaths.prepared, WorkspacePaths.vocabulary, WorkspacePaths.tokens)


def recorded_inputs(paths: WorkspacePaths) -> dict[str, str]:
    """DVC's hash of each folder that training reads. No shard is opened for them."""
    outputs = (out for stage in locked_stages(paths).values() for out in stage.get("outs", ()))
    hashes = {output["path"]: output.get("md5") for output in outputs}
    if missing := [path for path in _INPUTS if not hashes.get(path.as_posix())]:
        raise CapsightError(
            f"{paths.lock} does not record {missing[0]}, and streaming knows the data by DVC's "
            "hashes. Run `dvc repro tokenize` first."
        )
    return {path.name: hashes[path.as_posix()] for path in _INPUTS}


def catalog_of(paths: WorkspacePaths, runtime: RuntimeConfig) -> Catalog | None:
    if not runtime.streaming.url:
        return None
    from capsight.pipeline.dvc.cache import opened_cache

    with opened_cache(WorkspacePaths(paths.home)) as cache:
        digests = {name: cache.members(md5) for name, md5 in recorded_inputs(paths).items()}
    if not digests[paths.prepared.name]:
        raise CapsightError(
            f"DVC's cache does not list the files of {paths.prepared}. Run `dvc pull`, or "
            "`dvc repro tokenize`."
        )
    return Catalog(digests, by_content=runtime.streaming.url == DVC_REMOTE)


def training_shards(
    paths: WorkspacePaths, runtime: RuntimeConfig, catalog: Catalog | None, has_tokens: bool
) -> tuple[Shards, Shards | None]:
    """The training images, and their tokens if the model has a vocabulary."""
    settings, cache = runtime.streaming, None
    if catalog and settings.url:
        remedy = "Run `dvc push`." if catalog.by_content else "Copy artifacts/ there again."
        store = replace(_store(paths, settings.url, runtime), remedy=remedy)
        _fetch_all_but_training_shards(paths, catalog, store)
        folder = paths.home / Path(settings.cache_folder or paths.shared_cache).expanduser()
        cache = ShardCache(store, folder, int(settings.cache_gb * 1e9))

    def opened(folder: Path) -> Shards:
        if catalog and cache:
            return StreamedShards(folder, "train", catalog, cache)
        return Shards(folder, "train", runtime.cache == "ram")

    images = opened(paths.prepared)
    return images, opened(paths.tokens) if has_tokens else None


def remote_checkpoints(
    paths: WorkspacePaths, runtime: RuntimeConfig, state: RunState
) -> RemoteCheckpoints | None:
    if not runtime.resume.url:
        return None
    store = _store(paths, runtime.resume.url, runtime).within(f"checkpoints/{state.folder.name}")
    return RemoteCheckpoints(store, state.checkpoints, runtime.resume.keep)


def _fetch_all_but_training_shards(paths: WorkspacePaths, catalog: Catalog, store: Store) -> None:
    """The manifests, the vocabulary and the validation split, where this host lacks them."""
    with locked(paths.lock_file("fetching")):
        for folder, digests in catalog.digests.items():
            for name in digests:
                if name.startswith(("train-", "test-")):
                    continue
                file, path = catalog.file(folder, name), paths.artifacts / folder / name
                if not (path.is_file() and Digest("md5", file.md5).matches(path)):
                    path.parent.mkdir(parents=True, exist_ok=True)
                    store.fetch(file.name, path, Digest("md5", file.md5))


def _store(paths: WorkspacePaths, url: str, runtime: RuntimeConfig) -> Store:
    patience = runtime.streaming.stall_seconds
    if url != DVC_REMOTE:
        return Store.at(url if is_url(url) else str(paths.home / Path(url).expanduser()), patience)
    from capsight.pipeline.dvc.cache import default_remote

    name, system, root = default_remote(WorkspacePaths(paths.home))
    return Store(f"DVC's remote {name}", pickle.dumps(system), root, patience)
