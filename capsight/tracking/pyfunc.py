"""A bundle as an MLflow model: encoded images in; embeddings out, and captions if it writes any."""

import base64
import shutil
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any

import mlflow
import pandas as pd
from mlflow.exceptions import MlflowException
from mlflow.models import Model, ModelSignature
from mlflow.models.model import ModelInfo
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema
from mlflow.types.schema import Array, DataType
from PIL import Image

from capsight.config.sections.tasks import DecodingConfig
from capsight.data.images import open_image
from capsight.errors import CapsightError
from capsight.inference.bundle import Bundle, read_header
from capsight.inference.model import encode_images, write_captions
from capsight.models.backbones.catalog import backbone_class
from capsight.models.hardware import choose_hardware
from capsight.plugins import OBJECTIVES
from capsight.tracking.model_uri import DIGEST_TAG, checked_bundle

_INPUTS = Schema([ColSpec(DataType.binary, "image")])
_CAPTION = [ColSpec(DataType.string, "caption"), ColSpec(DataType.double, "log_prob")]
_EMBEDDING = ColSpec(Array(DataType.float), "embedding")
_PARAMETERS = ParamSchema([ParamSpec("output", DataType.string, "all")])
_BATCH_SIZE = 32
_LIBRARIES = (
    "chardet",
    "mlflow",
    "numpy",
    "pillow",
    "pydantic",
    "ruamel.yaml",
    "safetensors",
    "sentencepiece",
    "torch",
    "torchvision",
)


class _Predictor:
    def __init__(self, folder: str) -> None:
        self._bundle, self._device = Bundle.load(Path(folder)), choose_hardware().device
        self._bundle.network.place(self._device).eval()

    def predict(self, model_input: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        output, bundle = (params or {}).get("output", "all"), self._bundle
        writes_captions = bundle.network.objective.writes_captions
        if output not in (known := ("all", "embedding", *["caption"] * writes_captions)):
            raise _refusal(f"output cannot be {output!r}. Choose from: {', '.join(known)}.")
        wants_captions = writes_captions and output != "embedding"
        columns = ["caption", "log_prob"] * wants_captions + ["embedding"] * (output != "caption")
        rows: list[dict[str, Any]] = []
        for batch in encode_images(
            bundle, _decoded(model_input["image"]), _BATCH_SIZE, self._device
        ):
            own = [{"embedding": values} for values in batch.features.pooled.cpu().numpy()]
            if wants_captions:
                decoded = write_captions(bundle, batch, DecodingConfig())
                for row, (tokens, log_prob) in zip(own, decoded, strict=True):
                    row |= {
                        "caption": bundle.require_tokenizer().decode(tokens),
                        "log_prob": log_prob,
                    }
            rows += own
        return pd.DataFrame(rows, columns=columns)


def _decoded(images: Iterable[Any]) -> Iterator[Image.Image]:
    """From bytes only: a request must never name a file on the server."""
    for number, content in enumerate(images):
        if not isinstance(content, bytes | bytearray):
            raise _refusal(f"image {number} is missing. Send each as its file's bytes, in base 64.")
        # MLflow decodes base 64 for some forms of request only. No image file is valid as it.
        with suppress(ValueError):
            content = base64.b64decode(content.replace(b"\n", b""), validate=True)
        try:
            yield open_image(bytes(content), f"image {number}")
        except CapsightError as error:
            raise _refusal(str(error)) from error


def _refusal(message: str) -> MlflowException:
    """MLflow's server answers this with status 400, and the message."""
    return MlflowException.invalid_parameter_value(message)


def _load_pyfunc(data_path: str) -> _Predictor:
    """MLflow's entry point. Registered versions name this module, so it must not move."""
    folder = Path(data_path)
    if (folder.parent.parent / "MLmodel").is_file():
        checked_bundle(folder.parent.parent)
    return _Predictor(data_path)


def log_bundle(bundle: Path, digest: str, run_id: str, model_id: str) -> ModelInfo:
    """Store the bundle as that logged model of the run, with the code that reads it."""
    header = read_header(bundle)
    model = header.architecture.model
    outputs = [*(_CAPTION if OBJECTIVES.load(model.objective).writes_captions else []), _EMBEDDING]
    own = [backbone_class(model.backbone.name).library, *header.plugins.values()]
    libraries = dict.fromkeys([*_LIBRARIES, *filter(None, own)])
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings():
        # Given an example, MLflow would load and run the whole model again while registering it.
        warnings.filterwarnings("ignore", message=".*An input example was not provided")
        # Not `log_model`, which logs to the caller's active run.
        return Model.log(
            None,
            mlflow.pyfunc,
            run_id=run_id,
            model_id=model_id,
            metadata={DIGEST_TAG: digest},
            loader_module=__name__,
            data_path=str(bundle),
            code_paths=[str(_copy_package(Path(scratch)))],
            signature=ModelSignature(_INPUTS, Schema([*outputs]), _PARAMETERS),
            pip_requirements=[f"{name}=={version(name).split('+')[0]}" for name in libraries],
        )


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
