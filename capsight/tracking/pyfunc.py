"""A bundle as an MLflow model: encoded images in; captions and embeddings out."""

import shutil
import tempfile
import warnings
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any

import mlflow
import pandas as pd
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, Schema
from mlflow.types.schema import Array, DataType

import capsight

_SIGNATURE = ModelSignature(
    inputs=Schema([ColSpec(DataType.binary, "image")]),
    outputs=Schema(
        [
            ColSpec(DataType.string, "caption"),
            ColSpec(DataType.double, "log_prob"),
            ColSpec(Array(DataType.float), "embedding"),
        ]
    ),
)
_LIBRARIES = (
    "mlflow",
    "numpy",
    "pillow",
    "pydantic",
    "safetensors",
    "sentencepiece",
    "torch",
    "torchvision",
)


class _Predictor:
    def __init__(self, bundle: str) -> None:
        self._model = capsight.load(bundle)

    def predict(self, model_input: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        images = [bytes(image) for image in model_input["image"]]
        table = pd.DataFrame(
            self._model.caption_with_scores(images), columns=["caption", "log_prob"]
        )
        return table.assign(embedding=list(self._model.embed(images)))


def _load_pyfunc(data_path: str) -> _Predictor:
    """MLflow's entry point. Registered versions name this module, so it must not move."""
    return _Predictor(data_path)


def log_bundle(bundle: Path, run_id: str) -> str:
    """Log the bundle to the run, with the code that reads it. Gives the model's address."""
    # Given an example, MLflow would load and run the whole model again while registering it.
    warnings.filterwarnings("ignore", message=".*An input example was not provided")
    with tempfile.TemporaryDirectory() as scratch, mlflow.start_run(run_id=run_id):
        return mlflow.pyfunc.log_model(
            name="model",
            loader_module=__name__,
            data_path=str(bundle),
            code_paths=[str(_copy_package(Path(scratch)))],
            signature=_SIGNATURE,
            pip_requirements=[f"{name}=={version(name).split('+')[0]}" for name in _LIBRARIES],
        ).model_uri


def _copy_package(scratch: Path) -> Path:
    """As a wheel lays it out, also from an editable install, where its parts lie apart."""
    for name in ("capsight", "capsight.flows", "capsight.models", "capsight.steps"):
        shutil.copytree(
            import_module(name).__path__[0],
            scratch.joinpath(*name.split(".")),
            ignore=shutil.ignore_patterns("__pycache__"),
            dirs_exist_ok=True,
        )
    return scratch / "capsight"
