import gc
import os
import tempfile
from pathlib import Path

import pytest

from capsight.utils.process import NO_TELEMETRY

# Tests never touch the servers or the DVC state of the person who runs them.
for name in list(os.environ):
    if name.startswith(("MLFLOW_", "PREFECT_", "DVC_")):
        del os.environ[name]
os.environ.update(NO_TELEMETRY)
os.environ["no_proxy"] = f"{os.environ.get('no_proxy', '')},127.0.0.1,localhost".lstrip(",")
# DVC runs stages with it, and without it with /bin/sh, as in a container.
os.environ.pop("SHELL", None)
_SCRATCH = tempfile.TemporaryDirectory()
os.environ["DVC_SITE_CACHE_DIR"] = f"{_SCRATCH.name}/dvc"
os.environ["PREFECT_HOME"] = f"{_SCRATCH.name}/prefect"
os.environ["XDG_STATE_HOME"] = f"{_SCRATCH.name}/state"
os.environ["CAPSIGHT_CACHE"] = f"{_SCRATCH.name}/cache"
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")])
)
gc.set_threshold(100_000, 50, 100)  # As in startup/sitecustomize.py.
for role in ("AUTHOR", "COMMITTER"):
    os.environ[f"GIT_{role}_NAME"] = "capsight tests"
    os.environ[f"GIT_{role}_EMAIL"] = "tests@localhost"

import support  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--simulate-gpu", action="store_true", help="see tests/simulated_gpu.py")


def pytest_configure(config):
    if config.getoption("simulate_gpu"):
        import simulated_gpu

        simulated_gpu.install()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
        if item.get_closest_marker("gpu").kwargs.get("real") and item.config.option.simulate_gpu:
            pytest.skip("needs a real CUDA device")


@pytest.fixture(scope="session")
def shared_data():
    folder = support.SHARED / "data"
    if not folder.is_dir():
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop(f"real data is not in {folder}; set CAPSIGHT_SHARED")
    return folder


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """A few generated scenes, taken as far as token shards."""
    return support.Corpus.generate(Path(tmp_path_factory.mktemp("corpus")))


@pytest.fixture(scope="session")
def hub(tmp_path_factory):
    """A folder of tiny published models."""
    import tiny_models

    return tiny_models.publish(tmp_path_factory.mktemp("hub"))


@pytest.fixture(scope="session")
def photographs(shared_data):
    """Of several shapes, so that margins are odd and even."""
    from capsight.data.images import open_image

    return list(map(open_image, sorted((shared_data / "coco").rglob("*.jpg"))[:6]))
