"""The digests of the images that made a version, so that it is never judged on one of them."""

from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from mlflow import MlflowClient
from mlflow.entities.model_registry import ModelVersion
from numpy.typing import NDArray

from capsight.data.shards import Shards, read_manifest
from capsight.serving.version_folder import DIGEST_TAG
from capsight.tracking.runs import downloaded, uploaded

FORMAT_VERSION = 1
Digests = NDArray[np.uint64]


class TrainingImages(NamedTuple):
    train: Digests
    val: Digests
    """The images that chose its weights. Empty if they were also the ones that judged it."""

    @classmethod
    def of(cls, prepared: Path) -> Self:
        def digests(split: str) -> Digests:
            shards = Shards(prepared, split)
            return np.fromiter(map(shards.digest, range(len(shards))), np.uint64, len(shards))

        has_test = "test" in read_manifest(prepared)["splits"]
        return cls(digests("train"), digests("val") if has_test else np.empty(0, np.uint64))

    @classmethod
    def load(cls, path: Path) -> Self:
        with np.load(path) as stored:
            return cls(stored["train"], stored["val"])

    def with_those_of(self, start: "TrainingImages") -> "TrainingImages":
        return TrainingImages(*map(np.union1d, self, start))

    def among(self, digests: list[int], split: str) -> set[int]:
        """The digests that the model has seen. On `val`, only training counts as seen."""
        seen = np.concatenate(self if split == "test" else [self.train])
        return set(np.intersect1d(np.array(digests, np.uint64), seen).tolist())


def _place(version: ModelVersion) -> str:
    return f"training_images/{version.tags.get(DIGEST_TAG, '')[:16]}/digests.npz"


def keep_training_images(
    client: MlflowClient, version: ModelVersion, images: TrainingImages
) -> None:
    with uploaded(client, str(version.run_id), _place(version)) as path:
        np.savez(path, format_version=FORMAT_VERSION, train=images.train, val=images.val)


def stored_training_images(client: MlflowClient, version: ModelVersion) -> TrainingImages | None:
    with downloaded(client, version.run_id, _place(version)) as path:
        return TrainingImages.load(path) if path else None
