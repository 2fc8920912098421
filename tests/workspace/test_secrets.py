from pathlib import Path

import pytest

from capsight.pipeline.lineage_files import lineage_files
from capsight.utils.secrets import without_secrets


@pytest.mark.parametrize(
    ("name", "is_hidden"),
    [
        *(
            (name, True)
            for name in ("HF_TOKEN", "PGPASSWORD", "AWS_SECRET_ACCESS_KEY", "my_api_key")
        ),
        *((name, False) for name in ("TOKENIZER_DIR", "TOKENIZER", "MAX_TOKENS", "HF_TOKEN_PATH")),
    ],
)
def test_only_a_credentials_value_is_hidden(monkeypatch, name, is_hidden):
    monkeypatch.setenv(name, "/data/coco")
    assert without_secrets("in /data/coco") == ("in ***" if is_hidden else "in /data/coco")


def test_the_lineage_keeps_every_value_that_a_rebuild_needs(monkeypatch):
    monkeypatch.setenv("TOKENIZER_DIR", "/data/coco")
    monkeypatch.setenv("POSTGRES_PASSWORD", "capsight")
    monkeypatch.setenv("SAS_TOKEN", "a-signature")
    params = "path: /data/coco  # a-signature\nname: capsight\nurl: https://host/a?a-signature\n"
    files = lineage_files(params, "", Path("absent.csv"))
    assert files["params.yaml"] == params.replace("a-signature", "***")
    assert "capsight==" in files["packages.txt"]
