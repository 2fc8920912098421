import pytest
from dvc.utils.serialize import load_yaml

from support import params_of_a_run


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("data", ["", ", data: artifacts/prepared"])
def test_dvc_gets_a_file_that_it_can_read_however_it_was_saved(tmp_path, encoding, data):
    text = f"evaluate:\n  a: {{kind: retrieval{data}}}  # café\n"
    (tmp_path / "params.yaml").write_text(text, encoding, newline="\r\n")
    assert load_yaml(params_of_a_run(tmp_path, {}))["evaluate"]["a"]["data"] == "artifacts/prepared"
