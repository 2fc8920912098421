"""Registers a published model as a version, so that it can be the first champion."""

from functools import partial

import numpy as np
from mlflow import MlflowClient

from capsight.evaluation.context import EvalContext
from capsight.evaluation.reference import reference_features
from capsight.pipeline.paths import WorkspacePaths
from capsight.tracking.model_uri import Identified
from capsight.tracking.monitoring import keep_reference
from capsight.tracking.record import PUBLISHED_TAG, WEIGHTS_TAG
from capsight.tracking.registry import register_version
from capsight.tracking.runs import find_run
from capsight.tracking.training_images import TrainingImages, keep_training_images

_ID_TAG = "published_model_id"


def register_download(
    client: MlflowClient, experiment_id: str, name: str, model: Identified, context: EvalContext
) -> str:
    """Returns the version's address. The candidate stays as it is."""
    tags = {WEIGHTS_TAG + part: source for part, source in model.bundle.origins.items()}
    tags |= {PUBLISHED_TAG: model.name, _ID_TAG: model.digest[:32]}
    if not (run := find_run(client, _ID_TAG, tags[_ID_TAG])):
        run = client.create_run(experiment_id, tags=tags, run_name=model.name.partition("@")[0])
    client.log_param(run_id := run.info.run_id, "train.steps", 0)
    client.set_terminated(run_id)
    number = register_version(
        client, name, model.folder, client.get_run(run_id), tags | {"step": "0"}, {}
    )
    none = np.empty(0, np.uint64)
    keep_training_images(client, client.get_model_version(name, number), TrainingImages(none, none))
    prepared = context.base / WorkspacePaths.prepared
    keep_reference(
        client, run_id, model.digest, partial(reference_features, model.bundle, prepared, context)
    )
    return f"models:/{name}/{number}"
