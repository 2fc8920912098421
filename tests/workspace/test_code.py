"""Which changes of code make a stage stale."""

import os
import sys

import pytest

import capsight
from capsight.config.loading import config_from_presets
from capsight.pipeline.stages import code_by_stage
from capsight.utils.source_digest import source_digest
from support import TINY, sh, tiny_config, write_image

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
def test_dvc_and_capsight_see_the_same_changes_of_code_and_of_unlisted_data(tmp_path, monkeypatch):
    for name in ("probe", "check"):
        images = (f"{name}_images/{n}.bmp" for n in range(24))
        rows = [f"{image},{'ab'[n % 2]}\n" for n, image in enumerate(images)]
        (tmp_path / f"{name}.csv").write_text("".join(["image,label\n", *rows]))
        for n in range(24):
            write_image(tmp_path / f"{name}_images/{n}.bmp", (10 * n, 0, 0))
    knn = {"kind": "knn", "neighbours": [1]}
    settings = TINY | {"evaluate.shapes": None, "evaluate.probe": knn | {"data": "../probe.csv"}}
    settings |= {"train.checks.tasks.check": knn | {"data": str(tmp_path / "check.csv")}}
    said = []
    ws = capsight.Workspace.create(tmp_path / "ws", overrides=settings, report=said.append)

    def stages_run(by_dvc=False):
        said.clear()
        said.extend(sh("dvc", "repro", cwd=ws.root).output.splitlines()) if by_dvc else ws.run()
        names = {line.split("'")[1] for line in said if line.startswith("Running stage")}
        return names - {"code", "register"}

    def repaint(path):
        before = path.stat()
        write_image(path, "blue")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    assert "pretrain" in stages_run()
    os.utime(tmp_path / "probe_images/0.bmp")
    assert stages_run(by_dvc=True) == set()

    signature = (ws.root / "artifacts/evaluation/probe/signature.txt").read_text()
    repaint(tmp_path / "probe_images/1.bmp")
    (tmp_path / "sitecustomize.py").write_text(UPGRADE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert stages_run(by_dvc=True) == {"prepare", "evaluate@probe"}
    why = "prepare is stale: this release of capsight computes it differently: it is stricter."
    assert why in said
    assert (ws.root / "artifacts/evaluation/probe/signature.txt").read_text() != signature
    assert stages_run() == set()

    repaint(tmp_path / "check_images/1.bmp")
    assert stages_run() == {"pretrain"}


def test_revisions_reach_the_settings_whose_results_changed():
    def reasons(presets, stage, overrides=None):
        return " ".join(
            code_by_stage(config_from_presets(presets, overrides or {}))[stage].values()
        )

    assert "Chinese" in reasons(["small"], "evaluate@captions")
    assert not code_by_stage(tiny_config())["pretrain"]
    siglip = {"model.backbone.name": "google/siglip-base-patch16-224"}
    assert "lower-cased" not in reasons(["search"], "pretrain", siglip)
    assert "lower-cased" not in reasons(["search_small"], "pretrain")
    assert "lower-cased" in reasons(["search"], "pretrain")
