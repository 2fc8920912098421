"""Detections, scored by the rules of COCO, LVIS or VOC."""

import contextlib
import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NotRequired, TypedDict

import numpy as np
from pycocotools import mask as masks
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from capsight.data.masks import run_lengths
from capsight.data.samples import Objects

LVIS_MOST_DETECTIONS, COCO_MOST_DETECTIONS = 300, 100
_FREQUENCIES = {"r": "rare", "c": "common", "f": "frequent"}


class Detection(TypedDict):
    label: int
    box: list[float]
    score: float
    mask: NotRequired[dict[str, Any]]


class Scored(NamedTuple):
    """One image's size, true objects and detections."""

    width: int
    height: int
    truth: Objects
    detections: list[Detection]


AveragePrecisions = tuple[dict[str, float], dict[int, float]]
"""The metrics, and the first of them for each class."""


def coco_scores(images: Sequence[Scored], with_masks: bool) -> AveragePrecisions:
    return _summary(_evaluated(COCOeval, images, with_masks, COCO_MOST_DETECTIONS))


def lvis_scores(
    images: Sequence[Scored], with_masks: bool, frequencies: Mapping[int, str]
) -> AveragePrecisions:
    """LVIS is federated: a class is judged only on images where it is known to be, or not to be."""

    class Federated(COCOeval):  # type: ignore[misc]
        def evaluateImg(self, image: int, label: int, *limits: Any) -> Any:
            result = super().evaluateImg(image, label, *limits)
            if result and label in images[image - 1].truth.get("incomplete", ()):
                result["dtIgnore"] |= result["dtMatches"] == 0
            return result

    judged = []
    for image in images:
        known = {i["label"] for i in image.truth["instances"]} | {*image.truth.get("absent", ())}
        best = sorted(image.detections, key=lambda d: -d["score"])[:LVIS_MOST_DETECTIONS]
        judged.append(image._replace(detections=[d for d in best if d["label"] in known]))
    metrics, by_class = _summary(_evaluated(Federated, judged, with_masks, LVIS_MOST_DETECTIONS))
    for letter, name in _FREQUENCIES.items():
        if precisions := [ap for label, ap in by_class.items() if frequencies.get(label) == letter]:
            metrics[f"ap_{name}"] = float(np.mean(precisions))
    return metrics, by_class


def _evaluated(rules: Any, images: Sequence[Scored], with_masks: bool, most: int) -> Any:
    def entries(is_truth: bool) -> Iterator[dict[str, Any]]:
        for number, (width, height, truth, detections) in enumerate(images, start=1):
            things: Sequence[Any] = truth["instances"] if is_truth else detections
            for thing in things:
                entry = {"image_id": number, "category_id": thing["label"], "bbox": thing["box"]}
                entry |= {"iscrowd": int(thing.get("ignored", 0)), "score": thing.get("score")}
                area = thing["box"][2] * thing["box"][3]
                if with_masks:
                    mask = run_lengths(thing.get("mask"), thing["box"], width, height)
                    entry["segmentation"], area = mask, float(masks.area(mask))
                yield entry | {"area": thing.get("area", area)}

    labels = {instance["label"] for image in images for instance in image.truth["instances"]}
    with contextlib.redirect_stdout(io.StringIO()):
        indexes = [COCO(), COCO()]
        for index, is_truth in zip(indexes, (True, False), strict=True):
            index.dataset = {
                "images": [
                    {"id": n, "width": i.width, "height": i.height} for n, i in enumerate(images, 1)
                ],
                "categories": [{"id": label} for label in sorted(labels)],
                # Numbered afresh, since pycocotools takes a match with id 0 for no match.
                "annotations": [{**e, "id": n} for n, e in enumerate(entries(is_truth), start=1)],
            }
            index.createIndex()
        evaluation = rules(*indexes, "segm" if with_masks else "bbox")
        evaluation.params.maxDets = [most]
        evaluation.evaluate()
        evaluation.accumulate()
    return evaluation


def _summary(evaluation: Any) -> AveragePrecisions:
    # (overlaps, recalls, classes, sizes); -1 where there is nothing to find.
    precision = evaluation.eval["precision"][..., 0]
    views = {"ap": precision[..., 0], "ap50": precision[0, :, :, 0], "ap75": precision[5, :, :, 0]}
    views |= {
        f"ap_{size}": precision[..., i] for i, size in enumerate(("small", "medium", "large"), 1)
    }
    metrics = {name: float(v[v >= 0].mean()) for name, v in views.items() if (v >= 0).any()}
    by_class = zip(evaluation.params.catIds, precision[..., 0].mean(axis=(0, 1)), strict=True)
    return {"ap": 0.0} | metrics, {int(label): float(ap) for label, ap in by_class if ap >= 0}


def voc_scores(images: Sequence[Scored]) -> AveragePrecisions:
    """Average precision at IoU 0.5: VOC07's 11-point mean, and the area under the curve."""
    labels = {i["label"] for image in images for i in image.truth["instances"] if not i["ignored"]}
    eleven_points, areas = {}, []
    for label in sorted(labels):
        verdicts = sorted(
            (v for image in images for v in _voc_verdicts(image, label)), key=lambda v: -v[0]
        )
        truths = (i for image in images for i in image.truth["instances"])
        total = sum(i["label"] == label and not i["ignored"] for i in truths)
        found = np.cumsum([is_right for _, is_right in verdicts])
        precision = np.maximum.accumulate((found / np.arange(1, len(found) + 1))[::-1])[::-1]
        reached = [precision[10 * found >= tenths * total].max(initial=0) for tenths in range(11)]
        eleven_points[label] = float(np.mean(reached))
        areas.append(np.diff(found, prepend=0) @ precision / total)
    metrics = {"ap50": list(eleven_points.values()), "ap50_all_points": areas}
    return {name: float(np.mean(values or [0])) for name, values in metrics.items()}, eleven_points


def _voc_verdicts(image: Scored, label: int) -> Iterator[tuple[float, bool]]:
    """A second hit on an object is wrong; a hit on a difficult one is neither right nor wrong."""
    truths, taken = [i for i in image.truth["instances"] if i["label"] == label], set()
    candidates = (detection for detection in image.detections if detection["label"] == label)
    for detection in sorted(candidates, key=lambda detection: -detection["score"]):
        boxes = [truth["box"] for truth in truths]
        overlaps = masks.iou([detection["box"]], boxes, [0] * len(boxes))[0] if boxes else [0]
        best = int(np.argmax(overlaps))
        if overlaps[best] < 0.5:
            yield detection["score"], False
        elif not truths[best]["ignored"]:
            yield detection["score"], best not in taken
            taken.add(best)
