"""The preset `caption_vlm`, from a table to a served version, with a tiny model."""

import json

import mlflow
import pandas as pd
import pytest

import capsight
from capsight.config.sections.tasks import CaptionsTask
from capsight.reporting.verdicts import ONE_CAPTION, verdict_lines
from shop import write_shop
from support import run_stages
from tiny_models import settings

pytestmark = pytest.mark.pipeline


def test_it_is_judged_against_its_download_served_and_tuned_further(hub, tmp_path):
    found = settings(hub, "smolvlm") | {"train.steps": 60, "optimizer.lr": 0.02}
    found |= {"data.find_similar": False, "runtime.workers": 0, "runtime.log_every": 30}
    found |= {"runtime.validate_every": 60, "model.settings.max_tokens": 6}
    table = write_shop(tmp_path / "data")
    workspace = capsight.Workspace.create(
        tmp_path / "first", data=table, presets="caption_vlm", overrides=found
    )
    assert workspace.doctor().estimate["cache_bytes"] > 0
    run_stages(workspace.root, "prepare", "pretrain", "evaluate captions", "register")
    (verdict,) = json.loads((workspace.root / "artifacts/registered.json").read_text())["verdicts"]
    assert (verdict["against"], verdict["metric"]) == ("the starting model", "cider_d")
    scores = json.loads((workspace.root / "artifacts/evaluation/captions.json").read_text())
    (download,) = workspace.evaluate(
        f"hf:{hub / 'smolvlm'}", overrides={"evaluate.captions.decoding.max_steps": 6}
    ).values()
    assert scores["cider_d_start"] == pytest.approx(download["captions"]["cider_d"])
    assert scores["loss"] < download["captions"]["loss"] - 0.5

    assert "No download" not in "".join(verdict_lines(verdict, CaptionsTask.metrics))
    from_scratch = verdict | {"against": ONE_CAPTION}
    assert "No download is scored" in "".join(verdict_lines(from_scratch, CaptionsTask.metrics))

    images = [tmp_path / f"data/{n}.jpg" for n in (0, 1)]
    captions = workspace.load("models:/capsight@candidate").caption(images)
    served = mlflow.pyfunc.load_model(str(next(workspace.root.glob("mlruns/**/MLmodel")).parent))
    answer = served.predict(pd.DataFrame({"image": [path.read_bytes() for path in images]}))
    assert list(answer["caption"]) == captions

    kept = {key: value for key, value in found.items() if not key.startswith("model.backbone")}
    further = capsight.Workspace.create(
        tmp_path / "second",
        data=table,
        presets="caption_vlm",
        start_from=workspace.root / "artifacts/model",
        overrides=kept | {"train.steps": 2, "optimizer.lr": 1e-9},
    )
    run_stages(further.root, "prepare", "pretrain")
    assert capsight.load(further.root / "artifacts/model").caption(images) == captions
