import json
import random

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from capsight.config.schema import TrainConfig
from capsight.config.sections.data import SourceConfig
from capsight.config.sections.tasks import DetectionTask
from capsight.config.sections.towers import BackboneConfig
from capsight.data.readers import open_source
from capsight.data.shards import Shards
from capsight.errors import CapsightError
from capsight.evaluation.metrics.boxes import Scored, coco_scores, lvis_scores, voc_scores
from capsight.models.backbones.catalog import build_backbone
from capsight.models.detector import Detector
from capsight.training.loading.region_batches import RegionBatches
from support import evaluated, prepare_from
from tiny_models import QUICKLY, TINY_DETECTOR
from writers import voc, write_json

SCORERS = {
    "coco boxes": lambda images: coco_scores(images, with_masks=False),
    "coco masks": lambda images: coco_scores(images, with_masks=True),
    "lvis boxes": lambda images: lvis_scores(images, False, {}),
    "lvis masks": lambda images: lvis_scores(images, True, {}),
    "voc": voc_scores,
}


def thing(box, label=1, **more):
    return {"label": label, "box": box, "area": box[2] * box[3], "ignored": False, **more}


def image(instances, detections, **more):
    found = [{"label": label, "box": box, "score": score} for label, box, score in detections]
    return Scored(100, 100, {"size": None, "instances": instances, **more}, found)


def real(path, detect):
    source = open_source(str(path), SourceConfig())
    truths = [sample.objects for sample in source.records()]
    return source, [Scored(*truth["size"], truth, detect(truth)) for truth in truths]


def the_truth(truth):
    found = ({**i, "score": 1.0} for i in truth["instances"] if not i["ignored"])
    return [{key: i[key] for key in ("label", "box", "score", "mask")} for i in found]


def noisy(dice):
    """Shifted, doubled and mislabelled objects, and some of classes that are known absent."""

    def detect(truth):
        labels = [i["label"] for i in truth["instances"]] + truth.get("absent", [])[:2] + [0]
        return [
            {
                "label": i["label"] if dice.random() < 0.7 else dice.choice(labels),
                "box": [value + dice.uniform(0, 0.15) * min(i["box"][2:]) for value in i["box"]],
                "score": dice.random(),
            }
            for i in truth["instances"] * 2
        ]

    return detect


@pytest.mark.parametrize("scorer", SCORERS)
def test_the_truth_scores_one_and_nothing_scores_zero(scorer):
    boxes = [[0, 0, 10, 10], [20, 20, 60, 50]]
    for detections, right in (([(1, box, 0.9) for box in boxes], 1), ([], 0)):
        metrics, by_class = SCORERS[scorer](
            [image(list(map(thing, boxes)), detections), image([], [])]
        )
        assert [*metrics.values(), by_class[1]] == pytest.approx([right] * (len(metrics) + 1))


@pytest.mark.parametrize("scorer", SCORERS)
def test_real_annotations_fed_back_score_one(shared_data, scorer):
    name = (
        "lvis/lvis_val_100.json" if "lvis" in scorer else "coco/annotations/instances_val2017.json"
    )
    metrics, _ = SCORERS[scorer](real(shared_data / name, the_truth)[1])
    assert list(metrics.values()) == pytest.approx([1] * len(metrics))


def test_coco_scores_are_pycocotools_own(shared_data):
    path = shared_data / "coco/annotations/instances_val2017.json"
    source, images = real(path, noisy(random.Random(0)))
    truth = COCO(path)
    truth.dataset.setdefault("info", {})
    results = [
        {
            "image_id": sample.id,
            "category_id": source.categories[d["label"]]["id"],
            "bbox": d["box"],
            "score": d["score"],
        }
        for sample, scored in zip(source.records(), images, strict=True)
        for d in scored.detections
    ]
    theirs = COCOeval(truth, truth.loadRes(results), "bbox")
    for stage in (theirs.evaluate, theirs.accumulate, theirs.summarize):
        stage()
    assert list(coco_scores(images, False)[0].values()) == pytest.approx(theirs.stats[:6])


def test_lvis_scores_are_those_of_its_own_api(shared_data):
    source, images = real(shared_data / "lvis/lvis_val_100.json", noisy(random.Random(0)))
    frequencies = {label: c["frequency"] for label, c in enumerate(source.categories)}
    # From lvis 0.5.3's LVISEval, given these same detections.
    expected = {
        "ap": 0.4060356,
        "ap50": 0.8292722,
        "ap75": 0.2854277,
        "ap_small": 0.4331623,
        "ap_medium": 0.4460952,
        "ap_large": 0.4476157,
        "ap_rare": 0.3,
        "ap_common": 0.4348576,
        "ap_frequent": 0.4012643,
    }
    assert lvis_scores(images, False, frequencies)[0] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(("known", "ap"), [({}, 1), ({"absent": [1]}, 0.5)])
def test_lvis_counts_a_false_alarm_only_where_the_class_was_looked_for(known, ap):
    box = [0, 0, 10, 10]
    partly = image([thing(box)], [(1, box, 0.5), (1, [50, 50, 9, 9], 0.8)], incomplete=[1])
    assert lvis_scores([partly, image([], [(1, box, 0.9)], **known)], False, {})[0][
        "ap"
    ] == pytest.approx(ap)


def test_voc_by_hand():
    first, second, hard, missed = ([x, 0, 10, 10] for x in (0, 20, 40, 60))
    truths = [thing(first), thing(second), thing(hard, ignored=True), thing(missed)]
    # Right, neither, a second hit, right: precision 1 up to a third, then 2/3 up to two thirds.
    detections = [(1, first, 0.9), (1, hard, 0.8), (1, first, 0.7), (1, [22, 0, 10, 10], 0.6)]
    metrics, _ = voc_scores([image(truths, detections)])
    assert metrics == pytest.approx({"ap50": (4 + 3 * 2 / 3) / 11, "ap50_all_points": 5 / 9})


@pytest.fixture(scope="module")
def triangles(tmp_path_factory):
    """Two images, the same in both splits. Every kind of id starts at 0."""
    folder, dataset = tmp_path_factory.mktemp("triangles"), {"images": [], "annotations": []}
    for number, (x, y, colour) in enumerate([(4, 6, "red"), (40, 20, "blue")]):
        picture, corners = Image.new("RGB", (80, 64)), [x, y, x + 34, y, x, y + 36]
        ImageDraw.Draw(picture).polygon(corners, colour)
        picture.save(folder / f"{number}.png")
        dataset["images"].append(
            {"id": number, "file_name": f"{number}.png", "width": 80, "height": 64}
        )
        note = {
            "id": number,
            "image_id": number,
            "category_id": 7 * number,
            "iscrowd": 0,
            "area": 612,
        }
        dataset["annotations"].append(note | {"bbox": [x, y, 34, 36], "segmentation": [corners]})
    dataset["categories"] = [{"id": 0, "name": "red"}, {"id": 7, "name": "blue"}]
    for split in ("train", "val"):
        write_json(folder / f"instances_{split}.json", dataset)
    return folder


def test_boxes_and_masks_are_mirrored_with_the_image(triangles, corpus, tmp_path):
    view = corpus.bundle().preprocessing
    prepare_from(triangles, tmp_path / "out", keep_copies=True)
    batches, lefts = (
        RegionBatches(Shards(tmp_path / "out", "test"), view, TrainConfig(batch_size=2), True),
        set(),
    )
    for step in range(6):
        ((pixels, regions, rows),) = batches(step)
        assert sorted(rows) == [0, 1]
        for picture, value in zip(pixels, regions.images, strict=True):
            painted, mask = picture.any(dim=2).bool(), value["masks"][0].bool()
            assert (painted & mask).sum() / (painted | mask).sum() > 0.85
            assert value["boxes"][0, 0] == pytest.approx(mask.any(dim=0).nonzero()[0].item(), abs=1)
            lefts.add(value["boxes"][0, 0].item())
    assert lefts == {4, 42, 40, 6}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_mask_rcnn_overfits_and_an_annotation_with_id_0_counts(corpus, triangles, tmp_path, device):
    task = QUICKLY | {
        "data": triangles,
        "reading": {"keep_copies": True},
        "epochs": 50,
        "warmup_steps": 5,
    }
    metrics = evaluated(corpus.bundle(), task, tmp_path, {"runtime.device": device})
    assert min(metrics["box_ap50"], metrics["mask_ap50"]) > 0.99
    results = json.loads((tmp_path / "task/coco_results.json").read_text())
    assert {(r["image_id"], r["category_id"]) for r in results if r["score"] > 0.5} == {
        (0, 0),
        (1, 7),
    }
    assert np.asarray(Image.open(tmp_path / "task/predictions.png")).std() > 0


def test_voc_and_lvis_are_scored_by_their_own_rules(corpus, triangles, tmp_path):
    images = [
        [("dog", False, (2, 2, 30, 28)), ("dog", False, (5, 5, 4, 4))],
        [],
        [("cat", True, (1, 1, 9, 9))],
    ]
    task = QUICKLY | {
        "data": voc(tmp_path / "voc", {"trainval": images, "test": images}),
        "epochs": 1,
    }
    assert set(evaluated(corpus.bundle(), task, tmp_path)) == {"box_ap50", "box_ap50_all_points"}
    with pytest.raises(CapsightError, match="has no masks"):
        evaluated(corpus.bundle(), task | {"detector": "mask_rcnn"}, tmp_path)

    dataset = json.loads((triangles / "instances_val.json").read_text())
    for entry, category in zip(dataset["images"], dataset["categories"], strict=True):
        entry["neg_category_ids"], category["frequency"] = [], "r"
    for split in ("train", "val"):
        write_json(tmp_path / "lvis" / f"lvis_v1_{split}.json", dataset)
    task |= {"data": tmp_path / "lvis", "reading": {"images": str(triangles), "keep_copies": True}}
    assert {"box_ap_rare", "mask_ap_rare"} < set(evaluated(corpus.bundle(), task, tmp_path))


@pytest.mark.parametrize(
    ("name", "strides"),
    [
        ("resnet18", [4, 8, 16, 32]),
        ("mobilenet_v3_small", [4, 8, 16, 32]),
        ("cifar_vgg", [4, 8, 16, 32]),
        ("cifar_resnet", [4]),
        ("timm/test_convnext", [4, 8, 16, 32]),
    ],
)
def test_the_pyramid_fits_other_backbones(name, strides):
    backbone = build_backbone(BackboneConfig(name=name), 64)
    detector = Detector(backbone, 3, DetectionTask(data="x", **TINY_DETECTOR), masks=False)
    assert detector.rcnn.backbone.strides == strides
    assert not any(m.training for m in backbone.modules() if isinstance(m, torch.nn.BatchNorm2d))
    with torch.no_grad():
        assert detector.eval().detect(torch.randn(3, 50, 70))["boxes"].shape[1] == 4
