"""Where things lie in a workspace. The outputs match dvc.yaml."""

import os
from pathlib import Path

from capsight.errors import CapsightError

PARAMS = Path("params.yaml")
SCENES = Path("data/scenes")

ARTIFACTS = Path("artifacts")
PREPARED = ARTIFACTS / "prepared"
PREPARE_METRICS = ARTIFACTS / "prepare.json"
DATA_REPORT = ARTIFACTS / "data_report"
SURVEY = ARTIFACTS / "survey.json"
VOCABULARY = ARTIFACTS / "vocabulary"
TOKENS = ARTIFACTS / "tokens"
MODEL = ARTIFACTS / "model"
TRAINING = ARTIFACTS / "training"
SOURCES = TRAINING / "lineage"
CHECKPOINTS = TRAINING / "checkpoints"
PRETRAIN_METRICS = ARTIFACTS / "pretrain.json"
EVALUATION = ARTIFACTS / "evaluation"
RECEIPT = ARTIFACTS / "registered.json"

# MLflow's own defaults, so that its commands find the store from the workspace unaided.
MLFLOW_DATABASE = Path("mlflow.db")
MLFLOW_ARTIFACTS = Path("mlruns")

STATE = Path(".capsight")
# Outside the outputs, which DVC deletes before it runs a stage.
PREPARING = STATE / "preparing"
RUNS = STATE / "runs"
INTERRUPTED = STATE / "interrupted"
CACHE = STATE / "cache"


def task_metrics(task: str) -> Path:
    return EVALUATION / f"{task}.json"


def home() -> Path:
    """The user's workspace, even from the temporary copy that `dvc exp run --temp` works in."""
    dvc_root = os.environ.get("DVC_ROOT")
    return find_workspace(Path(dvc_root) if dvc_root else None)


def find_workspace(start: Path | None = None) -> Path:
    start = (start or Path.cwd()).resolve()
    for folder in (start, *start.parents):
        if (folder / "dvc.yaml").is_file() and (folder / PARAMS).is_file():
            return folder
    raise CapsightError(
        f"{start} is not in a workspace: there is no dvc.yaml and params.yaml here or above. "
        "Change to one, or make one with `capsight init`."
    )
