"""A mistake gives one message, before any image is packed."""

import pytest

from capsight.config.documents import apply_overrides, dump_yaml, read_document
from support import set_flags, sh

pytestmark = [pytest.mark.pipeline, pytest.mark.xdist_group("errors")]
MISTAKES = [
    ({"train.stpes": 5}, "unknown parameter train.stpes. Did you mean steps?"),
    ({"evaluate.probe.l2_grid": "low"}, 'evaluate.probe.l2_grid cannot be "low"'),
    ({"evaluate.probe.data": "absent"}, "evaluate.probe.data is absent, which does not exist"),
    ({"model.backbone.name": "resnet_18"}, "Did you mean resnet18?"),
]


@pytest.fixture(scope="module")
def root(tmp_path_factory, corpus):
    root = tmp_path_factory.mktemp("errors")
    data = ("--data", corpus.folder / "captioned", "--probe", corpus.folder / "labelled")
    sh("capsight", "init", *data, "--preset", "small", "--set", "vocabulary.pieces=90", cwd=root)
    return root


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        *MISTAKES,
        (
            {"vocabulary.pieces": 9999},
            "vocabulary.pieces is 9999, but the training captions yield only",
        ),
        ({"data.path": "absent"}, "absent"),
    ],
)
def test_under_dvc(root, mistake, message):
    sh("git", "checkout", "params.yaml", cwd=root)
    params = read_document(root / "params.yaml")
    apply_overrides(params, mistake)
    (root / "params.yaml").write_text(dump_yaml(params))
    assert sh("dvc", "repro", cwd=root, succeeds=False).stderr.count(message) == 1
    assert {path.name for path in root.glob("artifacts/*")} <= {"code"}


@pytest.mark.parametrize(
    ("mistake", "message"), [*MISTAKES[:3], ({"data.path": "absent"}, "data.path is absent")]
)
def test_under_capsight_run(root, mistake, message):
    sh("git", "checkout", "params.yaml", cwd=root)
    done = sh("capsight", "run", *set_flags(mistake), cwd=root, succeeds=False)
    (line,) = done.output.splitlines()
    assert message in line


def test_outside_a_workspace(tmp_path):
    assert "capsight init" in sh("capsight", "run", cwd=tmp_path, succeeds=False).stderr
