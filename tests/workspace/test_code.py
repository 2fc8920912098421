"""Which changes of code make a stage stale."""

import sys

import pytest

import capsight
from capsight.utils.source_digest import source_digest
from support import TINY

FILES = {
    "__init__.py": '__version__ = "1"\n',
    "entry.py": '"""Words."""\nfrom . import helper\ndef f():\n    from mine.deep.late import g\n',
    "helper.py": "import os\nX = 1\n",
    "other.py": "Y = 1\n",
    "deep/late.py": "def g(): return 1\n",
}
UPGRADE = """
import sys
if "capsight" in " ".join(sys.orig_argv):
    from capsight.config.code import REVISIONS, Revision
    REVISIONS.append(Revision("pretrain", "of other models", lambda config: config.train.compile))
    REVISIONS.append(Revision("prepare", "it is stricter"))
"""


@pytest.mark.parametrize(
    ("file", "old", "new", "counts"),
    [
        ("__init__.py", '"1"', '"2"', False),
        ("entry.py", 'Words."""', 'Other words."""  # And more.', False),
        ("helper.py", "X = 1", "X = (\n    1\n)", False),
        ("other.py", "1", "2", False),
        ("helper.py", "1", "2", True),
        ("deep/late.py", "1", "2", True),
        ("entry.py", "f()", "f(:", True),
    ],
)
def test_a_digest_follows_the_code_that_a_module_uses(
    tmp_path, monkeypatch, file, old, new, counts
):
    (tmp_path / "mine/deep").mkdir(parents=True)
    for name, text in (FILES | {"deep/__init__.py": ""}).items():
        (tmp_path / "mine" / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    before = source_digest("mine.entry")
    (tmp_path / "mine" / file).write_text(FILES[file].replace(old, new))
    assert (source_digest("mine.entry") != before, "mine" in sys.modules) == (counts, False)


@pytest.mark.pipeline
def test_an_upgrade_redoes_its_stage_once_and_retrains_nothing_for_the_same_result(
    tmp_path, monkeypatch
):
    said, settings = [], TINY | {"evaluate.shapes": None}
    ws = capsight.Workspace.create(tmp_path / "ws", overrides=settings, report=said.append)

    def stages_run():
        said.clear()
        ws.run()
        return [line.split("'")[1] for line in said if line.startswith("Running stage")]

    assert "pretrain" in stages_run()
    (tmp_path / "sitecustomize.py").write_text(UPGRADE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert stages_run() == ["prepare"]
    assert (
        "prepare is stale: this release of capsight computes it differently: it is stricter."
        in said
    )
    assert stages_run() == []
