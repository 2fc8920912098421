import pytest
from dvc.utils.serialize import load_yaml

from capsight.config.loading import load_config
from capsight.pipeline.paths import WorkspacePaths
from support import params_of_a_run

PARAMS = b"# mine\r\ntrain:\r\n    steps: 5   # few\r\n    seed: 1\r\n"
OVERRIDDEN = b"train: {steps: 9, seed: 1}\nimages: {resolution: 64}\n"


@pytest.mark.parametrize("seed", [1, 2])
def test_overrides_that_the_first_release_left_behind_are_taken_out(tmp_path, seed):
    paths = WorkspacePaths(tmp_path)
    paths.state.mkdir()
    (paths.state / "params.before.yaml").write_bytes(PARAMS)
    (paths.state / "params.during.yaml").write_bytes(OVERRIDDEN)
    paths.params.write_bytes(OVERRIDDEN.replace(b"seed: 1", b"seed: %d" % seed))
    config = load_config(paths.params)
    assert (config.train.steps, config.train.seed, config.images.resolution) == (5, seed, 224)
    assert (paths.params.read_bytes() == PARAMS) == (seed == 1)
    assert list(paths.state.iterdir()) == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("data", ["", ", data: artifacts/prepared"])
def test_dvc_gets_a_file_that_it_can_read_however_it_was_saved(tmp_path, encoding, data):
    text = f"evaluate:\n  a: {{kind: retrieval{data}}}  # café\n"
    (tmp_path / "params.yaml").write_text(text, encoding, newline="\r\n")
    assert load_yaml(params_of_a_run(tmp_path, {}))["evaluate"]["a"]["data"] == "artifacts/prepared"
