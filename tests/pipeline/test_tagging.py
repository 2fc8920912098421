"""The preset `classify`, and a download as the first champion, on a real store."""

import json

import mlflow
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.nn import functional

import capsight
from capsight.errors import CapsightError
from capsight.evaluation.tasks.tags import calibration_error
from capsight.inference.bundle import Bundle
from capsight.models.tagger.head import NO_CLASS, TaggerHead
from capsight.models.tagging import multi_hot
from pictures import picture, write_catalogue
from shop import write_shop
from support import run_stages
from tiny_models import settings

pytestmark = pytest.mark.pipeline
TINTS = {"red": (255, 0, 0), "green": (0, 255, 0), "blue": (0, 0, 255)}


def workspace_for(folder, hub, label_column):
    """Colours can be told, but a tenth of their labels are wrong. `luck` cannot be told."""
    rows = []
    for n in range(240):
        colour, is_dark = list(TINTS)[n % 3], n % 2
        image = Image.blend(picture(n), Image.new("RGB", (128, 128), TINTS[colour]), 0.7)
        rows.append(
            {
                "image": f"{n}.jpg",
                "colour": "<b>green" if n % 10 == 9 or colour == "green" else colour,
                "luck": ("left", "right")[n * n // 7 % 2],
                "tags": f"{colour}|small" if is_dark else colour,
                "split": ("test", "val", "train", "train")[n // 60],
                "picture": image.point(lambda level: level // 3) if is_dark else image,
            }
        )
    found = settings(hub, "siglip") | {
        "train.steps": 90,
        "train.batch_size": 32,
        "optimizer.lr": 0.05,
    }
    found |= {"data.label_column": label_column, "data.find_similar": False, "runtime.workers": 0}
    found |= {
        "model.classifier.dropout": 0.0,
        "runtime.validate_every": 90,
        "runtime.log_every": 30,
    }
    table = write_catalogue(folder / "data", rows)
    workspace = capsight.Workspace.create(
        folder / "tags", data=table, presets="classify", overrides=found
    )
    run_stages(workspace.root, "prepare", "pretrain", "evaluate tags")
    return workspace, json.loads((workspace.root / "artifacts/evaluation/tags.json").read_text())


def test_several_columns_are_calibrated_gated_and_served(hub, tmp_path):
    workspace, scores = workspace_for(tmp_path, hub, "colour,luck")
    assert scores["top1"] > scores["top1_start"] + 0.1
    assert 0 < scores["unsure"] < 0.6
    assert scores["calibration_error"] < 0.15
    page = (workspace.root / "artifacts/evaluation/tags/confusions.html").read_text()
    assert ("colour=&lt;b&gt;green, taken for colour=" in page, "<img" in page) == (True, True)

    run_stages(workspace.root, "register")
    assert workspace.promote().decision == "promoted"
    images = [tmp_path / f"data/{n}.jpg" for n in (0, 2)]
    found = workspace.load("models:/capsight@champion").classify_with_scores(images)
    assert [label for label, _ in found] == ["colour=red|luck=unsure", "colour=blue|luck=unsure"]
    assert sum(found[0].scores.values()) == pytest.approx(2)
    served = mlflow.pyfunc.load_model(str(next(workspace.root.glob("mlruns/**/MLmodel")).parent))
    answer = served.predict(pd.DataFrame({"image": [path.read_bytes() for path in images]}))
    assert list(answer["label"]) == [label for label, _ in found]


def test_an_image_gets_any_number_of_tags(hub, tmp_path):
    workspace, scores = workspace_for(tmp_path, hub, "tags")
    assert scores["f1"] > 0.9
    images = [tmp_path / f"data/{n}.jpg" for n in (0, 1)]
    assert capsight.load(workspace.root / "artifacts/model").classify(images) == [
        "red",
        "green|small",
    ]

    # It starts where the download classifies by the names alone.
    head = Bundle.load(workspace.root / "artifacts/model").network.tagger
    names = capsight.load(f"hf:{hub / 'siglip'}").embed_text(["a photo of a blue."])
    torch.testing.assert_close(
        head.name_weights[1], torch.from_numpy(names[0]) * torch.e**3, atol=1e-3, rtol=0
    )


def test_captions_are_refused_with_the_remedy(corpus, tmp_path):
    with pytest.raises(CapsightError, match="--label-column"):
        capsight.Workspace.create(tmp_path, data=corpus.folder / "captioned", presets="classify")


def test_calibration_error():
    confidences, hits = torch.tensor([0.95, 0.95, 0.55, 0.55]), torch.tensor([1, 0, 1, 0])
    assert calibration_error(confidences, hits) == pytest.approx((0.9 + 0.1) / 4)


def test_a_download_is_the_first_champion_and_the_next_run_answers_to_it(hub, tmp_path):
    found = settings(hub, "siglip") | {"data.find_similar": False, "runtime.workers": 0}
    found["promotion.beat_baseline"] = False  # Its towers are random.
    table, address = write_shop(tmp_path / "data"), f"hf:{hub / 'siglip'}"
    workspace = capsight.Workspace.create(
        tmp_path / "shop", data=table, presets="search", overrides=found
    )
    with pytest.raises(CapsightError, match="dvc repro prepare"):
        workspace.promote(address)
    run_stages(workspace.root, "prepare")
    assert [workspace.promote(address).decision for _ in "12"] == ["promoted", "champion already"]
    assert workspace.lineage("models:/capsight@champion").commands == [
        f"capsight promote {address}"
    ]
    run_stages(workspace.root, "pretrain", "evaluate retrieval", "register")
    receipt = json.loads((workspace.root / "artifacts/registered.json").read_text())
    assert [(verdict["against"], verdict["images"]) for verdict in receipt["verdicts"]] == [
        ("the starting model", 26),
        ("the champion, models:/capsight/1", 26),
    ]


def test_the_loss_is_cross_entropy_in_an_exclusive_column_and_binary_in_another():
    head = TaggerHead(4, 8, 0.0)
    head.columns.copy_(torch.tensor([NO_CLASS, 0, 1, 0, 0, 1, 2, 2]))
    head.is_exclusive.copy_(head.columns != 1)
    logits = (60 * torch.randn(3, 8, generator=torch.Generator().manual_seed(0))).requires_grad_()
    has = multi_hot([[1, 2, 5, 6], [3, 4], []], 8)
    expected = functional.binary_cross_entropy_with_logits(
        logits[:, [2, 5]], has[:, [2, 5]], reduction="sum"
    )
    for classes in ([1, 3, 4], [6, 7]):
        shares = functional.normalize(has[:, classes], p=1)
        expected = expected + functional.cross_entropy(logits[:, classes], shares, reduction="sum")
    found = head.losses(logits, has).sum()
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(n, logits)[0] for n in (found, expected)))
