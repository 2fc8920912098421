"""A bundle as an MLflow model: encoded images in; embeddings out, and captions if it writes any."""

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

from capsight.bundle import Bundle, read_header
from capsight.inference import Model
from capsight.models.catalog import is_timm

_INPUTS = Schema([ColSpec(DataType.binary, "image")])
_CAPTION = [ColSpec(DataType.string, "caption"), ColSpec(DataType.double, "log_prob")]
_EMBEDDING = ColSpec(Array(DataType.float), "embedding")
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
    def __init__(self, folder: str) -> None:
        bundle = Bundle.load(Path(folder))
        self._model = Model(bundle)
        self._writes_captions = bundle.network.architecture.model.writes_captions

    def predict(self, model_input: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        images = [bytes(image) for image in model_input["image"]]
        table = pd.DataFrame({"embedding": list(self._model.embed(images))})
        if not self._writes_captions:
            return table
        captions = self._model.caption_with_scores(images)
        return pd.DataFrame(captions, columns=["caption", "log_prob"]).join(table)


def _load_pyfunc(data_path: str) -> _Predictor:
    """MLflow's entry point. Registered versions name this module, so it must not move."""
    return _Predictor(data_path)


def log_bundle(bundle: Path, run_id: str) -> str:
    """Log the bundle to the run, with the code that reads it. Gives the model's address."""
    model = read_header(bundle).architecture.model
    outputs = Schema([*(_CAPTION if model.writes_captions else []), _EMBEDDING])
    libraries = [*_LIBRARIES, *(["timm"] if is_timm(model.backbone.name) else [])]
    # Given an example, MLflow would load and run the whole model again while registering it.
    warnings.filterwarnings("ignore", message=".*An input example was not provided")
    with tempfile.TemporaryDirectory() as scratch, mlflow.start_run(run_id=run_id):
        return mlflow.pyfunc.log_model(
            name="model",
            loader_module=__name__,
            data_path=str(bundle),
            code_paths=[str(_copy_package(Path(scratch)))],
            signature=ModelSignature(_INPUTS, outputs),
            pip_requirements=[f"{name}=={version(name).split('+')[0]}" for name in libraries],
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
