"""Runs in separate folders, on data beside the workspace."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from dvc.repo import Repo
from mlflow import MlflowClient

import capsight
from capsight.api.pipeline import run_pipeline
from capsight.cli.main import main
from capsight.config.documents import read_document
from capsight.errors import CapsightError, TransientError
from capsight.pipeline.paths import WorkspacePaths
from capsight.pipeline.runs.execution import executing
from capsight.pipeline.runs.submission import Snapshot, submit
from capsight.utils.files import folder_digest
from support import ODD_NAME, TINY, edit_params, sh, write_image

UP_TO_DATE = {"code": ["always changed"]}
pytestmark = [pytest.mark.pipeline, pytest.mark.xdist_group("runs")]

USER_STAGE = """\
  count:
    cmd: sh scripts/count.sh
    deps: [artifacts/model]
    outs: [{reports/files.txt: {cache: false}}]
plots:"""


@pytest.fixture(scope="module")
def two_runs(tmp_path_factory, corpus):
    folder, said = tmp_path_factory.mktemp("runs"), []
    photos = shutil.copytree(corpus.folder / "captioned", folder / "photos")
    settings = {key: value for key, value in TINY.items() if not key.startswith("generate")}
    settings |= {"generate": {}, "data.path": "../photos", "evaluate.shapes": None}
    ws = capsight.Workspace.create(folder / ODD_NAME, overrides=settings, report=said.append)
    pipeline = ws.root / "dvc.yaml"
    pipeline.write_text(pipeline.read_text().replace("plots:", USER_STAGE))
    (ws.root / "scripts").mkdir()
    (ws.root / "scripts/count.sh").write_text(
        "mkdir -p reports; ls artifacts/model > reports/files.txt"
    )
    paths, before = WorkspacePaths(ws.root), (ws.root / "params.yaml").stat()
    with ThreadPoolExecutor(2) as threads:
        results = list(threads.map(ws.run, [{"train.steps": 3}, {"train.steps": 4}]))
    assert (ws.root / "params.yaml").stat().st_mtime_ns == before.st_mtime_ns
    sh("cp", "-a", ".", backup := tmp_path_factory.mktemp("backup"), cwd=folder)
    return SimpleNamespace(
        backup=backup,
        ws=ws,
        paths=paths,
        photos=photos,
        said=list(said),
        results=results,
        store=MlflowClient(results[0].store),
    )


@pytest.fixture
def lab(two_runs):
    """Each test finds the workspace and its data as the two runs left them."""
    yield two_runs
    folder = two_runs.photos.parent
    # MLflow keeps its database open, so that file is overwritten in place.
    for path in {two_runs.photos, *two_runs.ws.root.iterdir()} - {two_runs.ws.root / "mlflow.db"}:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    sh("cp", "-a", ".", folder, cwd=two_runs.backup)


def is_in_the_workspace(lab, result):
    candidate = lab.store.get_model_version_by_alias("capsight", "candidate")
    return (
        int(candidate.version) == result.version
        and folder_digest(lab.paths.model) == candidate.tags["bundle_sha256"]
        and read_document(lab.paths.task_metrics("captions")) == result.evaluate["captions"]
        and read_document(lab.paths.receipt)["version"] == result.version
    )


def test_two_runs_at_once_compute_what_they_share_once(lab):
    computed = [line.split("'")[1] for line in lab.said if line.startswith("Running stage")]
    assert {stage: computed.count(stage) for stage in computed} == {
        **{"prepare": 1, "vocabulary": 1, "tokenize": 1},
        **{"pretrain": 2, "evaluate@captions": 2, "register": 2, "count": 2},
    }
    restored = [line.split("'")[1] for line in lab.said if "' is cached" in line]
    assert sorted(restored) == ["prepare", "tokenize", "vocabulary"]
    steps = [lab.store.get_run(result.run_id).data.params["train.steps"] for result in lab.results]
    assert (steps, {result.version for result in lab.results}) == (["3", "4"], {1, 2})
    assert sum(is_in_the_workspace(lab, result) for result in lab.results) == 1
    assert "weights.safetensors" in (lab.ws.root / "reports/files.txt").read_text()


def test_dvc_lists_them_as_experiments(lab):
    _, baseline = json.loads(sh("dvc", "exp", "show", "--json", cwd=lab.ws.root).stdout)
    found = {
        experiment["name"]: experiment["revs"][0]["data"] for experiment in baseline["experiments"]
    }
    for result, steps in zip(lab.results, (3, 4), strict=True):
        assert found[result.run]["params"]["params.yaml"]["data"]["train"]["steps"] == steps
        assert found[result.run]["metrics"]["artifacts/pretrain.json"]["data"] == result.pretrain


def test_an_applied_run_is_the_workspaces_and_leaves_nothing_to_do(lab, monkeypatch, capsys):
    other = next(result for result in lab.results if not is_in_the_workspace(lab, result))
    mine = lab.paths.params.read_bytes()
    with Repo(str(lab.ws.root)) as repo, repo.lock, pytest.raises(TransientError):
        lab.ws.apply_run(other.run)
    monkeypatch.chdir(lab.ws.root)
    assert [main(["runs", "apply", name]) for name in (other.run[:-1], other.run)] == [1, 0]
    assert "Did you mean run-" in capsys.readouterr().err
    assert is_in_the_workspace(lab, other)
    assert (lab.paths.state / "params.replaced.yaml").read_bytes() == mine
    assert json.loads(sh("dvc", "status", "--json", cwd=lab.ws.root).stdout) == UP_TO_DATE
    listed = {run.name: (run.status, run.model, run.is_applied) for run in lab.ws.runs()}
    assert listed == {
        result.run: ("finished", result.model, result is other) for result in lab.results
    }
    weights = (lab.paths.model / "weights.safetensors").stat().st_size
    assert all(weights < run.disk_bytes < 5 * weights for run in lab.ws.runs())

    # The hashes of the data are shared with the workspace, so a new folder reads nothing again.
    shutil.rmtree(lab.paths.work / other.run / "up")
    done = sh("capsight", "run", "--json", cwd=lab.ws.root)
    assert ("Running stage" in done.stderr, json.loads(done.stdout)["run"]) == (False, other.run)
    with Repo(str(lab.ws.root)) as repo:
        assert repo.state.hashes.get(str(lab.photos / "train/000001.png"))


def test_a_run_keeps_the_parameters_and_refuses_other_data_than_it_was_submitted_with(lab):
    submission = submit(Snapshot.of(lab.paths), {"train.steps": 5})
    edit_params(lab.ws.root, {"optimizer.lr": 0.002})
    write_image(lab.photos / "train/000003.png", size=(48, 48))
    with (
        pytest.raises(CapsightError, match=r"\.\./photos has changed since"),
        executing(submission, print) as found,
    ):
        run_pipeline(found, print)
    assert read_document(submission.run.paths.params)["optimizer"]["lr"] == 0.008
    stopped = lab.ws.runs()[-1]
    assert (stopped.status, stopped.overrides, "has changed" in stopped.error) == (
        "stopped",
        {"train.steps": 5},
        True,
    )
    with pytest.raises(CapsightError, match="has not finished"):
        lab.ws.apply_run(stopped.name)
    lab.ws.remove_run(stopped.name)
    assert len(lab.ws.runs()) == 2


def test_compare_says_which_images_differ_after_a_run_was_removed(lab):
    write_image(lab.photos / "train/000003.png", size=(48, 48))
    (table,) = lab.photos.glob("annotations/captions_train*")
    coco = json.loads(table.read_text())
    gone = coco["images"].pop(7)["id"]
    coco["annotations"] = [
        annotation for annotation in coco["annotations"] if annotation["image_id"] != gone
    ]
    table.write_text(json.dumps(coco))
    later = lab.ws.run()
    for earlier in lab.results:
        lab.ws.remove_run(earlier.run)
    data = lab.ws.compare(lab.results[0].model, later.model).data
    assert len(set(data.pop("hash"))) == 2
    data.pop("captions")
    assert data == {
        "training images": ["48", "47"],
        "images removed": ["", "1 (000007.png in train)"],
        "images changed": ["", "1 (000003.png in train)"],
    }


def test_removing_runs_frees_their_weights_and_keeps_what_the_versions_need(lab):
    earlier, last = lab.results
    lab.ws.apply_run(last.run)
    weights = (lab.paths.model / "weights.safetensors").stat().st_size
    assert lab.ws.remove_run(earlier.run) > weights
    assert [run.name for run in lab.ws.runs()] == [last.run]
    assert sh("dvc", "exp", "list", "--name-only", cwd=lab.ws.root).stdout.split() == [last.run]
    assert lab.ws.load(earlier.model).embed(lab.photos / "val").shape == (10, 64)
    lab.ws.remove_run(last.run)
    assert json.loads(sh("dvc", "status", "--json", cwd=lab.ws.root).stdout) == UP_TO_DATE
    assert len(list(lab.photos.rglob("*.png"))) == 58


def test_applying_runs_keeps_every_params_file_that_it_replaces(lab):
    run = lab.results[0].run
    texts = [f"# Edit {n}.\n{lab.paths.params.read_text()}" for n in range(2)]
    for text in texts:
        lab.paths.params.write_text(text)
        lab.ws.apply_run(run)
    assert set(texts) <= {path.read_text() for path in lab.paths.state.glob("params.replaced*")}


@pytest.mark.parametrize("cause", ["a kill", "another hand"])
def test_a_run_reports_the_version_that_promote_will_take(lab, cause):
    result = max(lab.results, key=lambda found: found.version)
    lab.ws.apply_run(result.run)
    if cause == "a kill":
        with executing(submit(Snapshot.of(lab.paths), {"train.steps": 2}), print) as killed:
            stages = list(killed.ask(print, "plan"))
            for stage in sorted(stages, key=lambda name: name == "register"):
                killed.ask(print, "reproduce", stage)
        assert "register" in json.loads(sh("dvc", "status", "--json", cwd=lab.ws.root).stdout)
    else:
        lab.store.set_registered_model_alias("capsight", "candidate", "1")
    assert not is_in_the_workspace(lab, result)
    assert lab.ws.run().model == lab.ws.promote(dry_run=True).model == result.model
