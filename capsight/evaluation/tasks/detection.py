"""Trains a detector on a copy of the backbone, and scores it by its dataset's rules."""

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from capsight.config.sections.tasks import DetectionTask
from capsight.data import masks
from capsight.data.transforms.preprocessing import Preprocessing, stack_pixels
from capsight.errors import CapsightError
from capsight.evaluation.context import EvalContext, TaskData
from capsight.evaluation.drawn_detections import draw_detections
from capsight.evaluation.evaluator import Baseline, Metrics, Step, Task
from capsight.evaluation.metrics import boxes
from capsight.evaluation.metrics.boxes import Detection, Scored
from capsight.evaluation.tasks.recipes import History, recipe, train_for_task
from capsight.evaluation.tasks.resuming import task_folder
from capsight.inference.bundle import Bundle
from capsight.models.detector import Detector
from capsight.models.network import seeded
from capsight.training.loading.region_batches import RegionBatches
from capsight.training.trainer import Job
from capsight.utils.files import write_json

_PICTURES, _IMAGES_LOOKED_AT = 8, 100
_CLIP_NORM = 10.0


class TrainedDetector(NamedTuple):
    detector: Detector
    preprocessing: Preprocessing
    history: History


class Detecting(Task[Scored]):
    def __init__(self, config: DetectionTask, context: EvalContext) -> None:
        data = TaskData(config, context).require("objects")
        self._config, self._context, self._scored = config, context, data.scored
        self._train = shards = data.fitted(limited=False).shards
        rows = range(min(len(shards), _IMAGES_LOOKED_AT))
        has_masks = any("mask" in i for row in rows for i in shards.objects(row)["instances"])
        if config.detector == "mask_rcnn" and not has_masks:
            raise CapsightError(f"{config.data} has no masks. Set detector to faster_rcnn.")
        self._with_masks = has_masks and config.detector != "faster_rcnn"

    def unsuited(self, bundle: Bundle) -> str:
        return "" if bundle.network.backbone.sees_images else "it sees no image"

    def sub_model(self, bundle: Bundle) -> TrainedDetector:
        config, context = self._config, self._context
        limits: dict[str, Any] = {}
        if self._train.format == "lvis":
            limits = {
                "box_detections_per_img": boxes.LVIS_MOST_DETECTIONS,
                "box_score_thresh": 1e-4,
            }
        backbone = copy.deepcopy(bundle.merged().network.backbone).cpu()
        classes = len(self._train.classes)
        with seeded(config.seed):
            detector = Detector(backbone, classes, config, self._with_masks, **limits)
        training, optimizer = recipe(config, len(self._train))
        job = Job(
            detector,
            RegionBatches(self._train, bundle.preprocessing, training, self._with_masks),
            # Images differ in size, so cuDNN would never stop benchmarking.
            training.model_copy(update={"cudnn_benchmark": False}),
            optimizer.model_copy(update={"clip_norm": _CLIP_NORM}),
        )
        with task_folder(config, bundle, context) as folder:
            return TrainedDetector(
                detector, bundle.preprocessing, train_for_task(job, context, folder)
            )

    def baseline(self, bundle: Bundle) -> Baseline:
        return Baseline("finding nothing", 0.0)

    def steps(self, model: TrainedDetector) -> Iterator[Step[Scored]]:
        shards = self._scored.shards.seen_with(model.preprocessing.pixel_range)
        rows = self._scored.rows
        for row in (rows[place] for place in self._context.world.share(len(rows))):
            image = shards.image(row)
            normalized = model.preprocessing.normalize(
                stack_pixels([image]), self._context.hardware.device
            )
            found = {name: v.cpu() for name, v in model.detector.detect(normalized[0]).items()}
            width, height = (shards.value(row, side) for side in ("width", "height"))
            yield Step(Scored(width, height, shards.objects(row), _detections(found)))

    def reduce(self, model: TrainedDetector, outputs: list[Scored], folder: Path | None) -> Metrics:
        shards, metrics, table = self._scored.shards, Metrics(), dict[int, dict[str, Any]]()
        for shape in ("box", "mask")[: 1 + self._with_masks]:
            scores, by_class = self._scores(outputs, shape == "mask")
            metrics |= {f"{shape}_{name}": value for name, value in scores.items()}
            for label, value in by_class.items():
                table.setdefault(label, {"class": shards.classes[label]})[f"{shape}_ap"] = value
        if folder:
            write_json(folder / "per_class.json", list(table.values()))
            write_json(folder / "training.json", model.history.rows)
            write_json(folder / "coco_results.json", list(self._results(outputs)), indent=None)
            shown = zip(self._scored.rows[:_PICTURES], outputs, strict=False)
            pictures = [(shards.image(r), shards.value(r, "key"), s.detections) for r, s in shown]
            draw_detections(pictures, shards.classes).save(folder / "predictions.png")
        return metrics

    def _scores(self, images: list[Scored], with_masks: bool) -> boxes.AveragePrecisions:
        shards = self._scored.shards
        if shards.format == "voc":
            return boxes.voc_scores(images)
        if shards.format == "lvis":
            frequencies = {n: c.get("frequency", "") for n, c in enumerate(shards.categories)}
            return boxes.lvis_scores(images, with_masks, frequencies)
        return boxes.coco_scores(images, with_masks)

    def _results(self, images: list[Scored]) -> Iterator[dict[str, Any]]:
        """The detections, under the dataset's own ids."""
        shards = self._scored.shards
        ids = [category.get("id") for category in shards.categories] or shards.classes
        for row, image in zip(self._scored.rows, images, strict=True):
            for found in image.detections:
                entry = {"image_id": shards.id(row), "category_id": ids[found["label"]]}
                entry |= {"bbox": found["box"], "score": found["score"]}
                yield entry | ({"segmentation": found["mask"]} if "mask" in found else {})


def _detections(found: dict[str, Tensor]) -> list[Detection]:
    detections = []
    for place, (left, top, right, bottom) in enumerate(found["boxes"].tolist()):
        label, score = int(found["labels"][place]), float(found["scores"][place])
        detections.append(
            Detection(label=label, box=[left, top, right - left, bottom - top], score=score)
        )
        if "masks" in found:
            detections[-1]["mask"] = masks.encoded((found["masks"][place, 0] > 0.5).numpy())
    return detections
