"""A bundle as an MLflow model: images and texts in; embeddings, captions and labels out."""

import base64
import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import mlflow
import numpy as np
import pandas as pd
from mlflow.entities import LoggedModel
from mlflow.models import Model, ModelSignature
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema
from mlflow.types.schema import Array, DataType, Map

from capsight.config.sections.tasks import DEFAULT_TEMPLATE, DecodingConfig
from capsight.data.images import open_image
from capsight.data.pixel_range import PixelRange
from capsight.errors import CapsightError
from capsight.inference.bundle import Bundle
from capsight.inference.bundle_header import read_header
from capsight.inference.pixels import Loaded
from capsight.inference.predictor import (
    PredictionRequest,
    PredictionRow,
    Predictor,
    decoding_config,
)
from capsight.models.backbones.catalog import backbone_class
from capsight.models.family import Family
from capsight.models.towers import has_published_text
from capsight.plugins import OBJECTIVES
from capsight.serving.request_limits import DATA_URI, guard_requests, refusal
from capsight.serving.version_folder import DIGEST_TAG, VERSION_FILE, checked_bundle
from capsight.utils.files import folder_digest
from capsight.utils.limits import MAX_REQUEST_ROWS, MAX_SERVED_BEAM_SIZE, MAX_SERVED_PROMPTS

_CAPTION = [ColSpec(DataType.string, "caption"), ColSpec(DataType.double, "log_prob")]
_OUTPUT = ParamSpec("output", DataType.string, "all")
_DECODING = [
    ParamSpec("beam_size", DataType.long, DecodingConfig().beam_size),
    ParamSpec("prompt", DataType.string, ""),
]
_IS_SERVED = "_MLFLOW_IS_IN_SERVING_ENVIRONMENT"
_LIBRARIES = (
    "chardet",
    "filelock",
    "imagecodecs",
    "mlflow",
    "numpy",
    "openvino",
    "pillow",
    "pydantic",
    "ruamel.yaml",
    "safetensors",
    "sentencepiece",
    "tifffile",
    "torch",
    "torchvision",
)


class _ServedModel:
    def __init__(self, folder: str, identity: dict[str, Any]) -> None:
        self.identity, self._queues = identity, dict[int, ThreadPoolExecutor]()
        self._predictor = Predictor(Bundle.load(Path(folder)), in_turn=self._in_turn)

    def get_raw_model(self) -> "_ServedModel":
        return self

    def predict(self, model_input: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        try:
            answer = self._answer(model_input, params or {})
        except CapsightError as error:
            raise refusal(str(error)) from error
        answer.attrs["model"] = self.identity
        return answer

    def _in_turn(self, work: Callable[..., Any], *arguments: Any) -> Any:
        """Requests queue for one thread, a batch at a time, so that a large one holds up no other.

        A tokenizer cannot be shared, and torch uses every core. A fork needs a new thread.
        """
        queue = self._queues.setdefault(os.getpid(), ThreadPoolExecutor(1))
        return queue.submit(work, *arguments).result()

    def _answer(self, inputs: pd.DataFrame, params: dict[str, Any]) -> pd.DataFrame:
        request, columns = self._request(params)
        _check_limits(len(inputs), request)
        if "image" not in inputs and (request.labels or "text" not in inputs):
            raise refusal("Send a column image, a column text, or both. labels need images.")
        answer = pd.DataFrame()
        if "image" in inputs:
            load = partial(_decoded, self._predictor.bundle.preprocessing.pixel_range)
            rows = self._predictor.rows(enumerate(inputs["image"]), request, load)
            answer = pd.DataFrame(list(rows), columns=columns)
        if "text" in inputs:
            answer["text_embedding"] = list(self._predictor.embed_texts(inputs["text"]).numpy())
        if {"embedding", "text_embedding"} <= set(answer):
            answer["similarity"] = list(map(np.dot, answer["embedding"], answer["text_embedding"]))
        return answer

    def _request(self, params: dict[str, Any]) -> tuple[PredictionRequest, list[str]]:
        """The predictor's request, and the columns to answer with."""
        outputs = {"embedding": ["embedding"]}
        if self._predictor.bundle.family.offers("generate"):
            outputs = {"caption": ["caption", "log_prob"]} | outputs
        if is_classifier := self._predictor.bundle.family.offers("classify"):
            outputs |= {"label": ["label", "scores"]}
        outputs = {"all": [name for names in outputs.values() for name in names]} | outputs
        if not (columns := outputs.get(output := params.get("output", "all"))):
            raise refusal(f"output cannot be {output!r}. Choose from: {', '.join(outputs)}.")
        decoding = decoding_config(**{key: params.get(key) for key in ("beam_size", "prompt")})
        if decoding.beam_size > MAX_SERVED_BEAM_SIZE:
            raise refusal(f"beam_size is over the limit of {MAX_SERVED_BEAM_SIZE}. Lower it.")
        labels = () if is_classifier else tuple(params.get("labels", ())) or None
        templates = tuple(params.get("templates", [DEFAULT_TEMPLATE]))
        request = PredictionRequest(decoding if "caption" in columns else None, labels, templates)
        return request, columns + ["label", "scores"] * bool(labels)


def _check_limits(rows: int, request: PredictionRequest) -> None:
    if _IS_SERVED not in os.environ:
        return
    if rows > MAX_REQUEST_ROWS:
        raise refusal(f"The request has over {MAX_REQUEST_ROWS:,} rows. Send fewer at a time.")
    labels, templates = len(request.labels or ()), len(request.templates)
    if labels * templates > MAX_SERVED_PROMPTS:
        raise refusal(
            f"{labels:,} labels by {templates:,} templates are over the limit of "
            f"{MAX_SERVED_PROMPTS:,} prompts. Send fewer templates."
        )


def _decoded(pixel_range: PixelRange | None, numbered: tuple[int, Any]) -> Loaded[PredictionRow]:
    """Opens bytes only: a request must never name a file on the server."""
    number, content = numbered
    if not isinstance(content, bytes | bytearray):
        raise refusal(f"image {number} is missing. Send each as its file's bytes, in base 64.")
    # MLflow decodes base 64 for some forms of request only. No image file is valid as it.
    content = re.sub(b"^" + DATA_URI, b"", content)
    with suppress(ValueError):
        content = base64.b64decode(content.replace(b"\n", b""), validate=True)
    return {}, open_image(bytes(content), f"image {number}", pixel_range)


def _load_pyfunc(data_path: str) -> _ServedModel:
    """MLflow's entry point. Registered versions name this module, so it must not move."""
    root = Path(data_path).parent.parent
    if (root / "MLmodel").is_file():
        checked_bundle(root)
    address = (root / VERSION_FILE).read_text() if (root / VERSION_FILE).is_file() else None
    identity = {"name": address, "version": address and int(address.rpartition("/")[2])}
    guard_requests()
    return _ServedModel(data_path, identity | {"digest": folder_digest(Path(data_path))})


def save_as_model(bundle: Path, digest: str, logged: LoggedModel, folder: Path) -> None:
    """The files of that logged model: the bundle, and the code that reads it."""
    header = read_header(bundle)
    model = header.architecture.model
    needed = [backbone_class(model.backbone.name).library, *header.plugins.values()]
    needed += ["transformers"] * has_published_text(model)
    needed += ["pillow-heif"] * bool(find_spec("pillow_heif"))
    libraries = dict.fromkeys([*_LIBRARIES, *filter(None, needed)])
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings():
        # Given an example, MLflow would load and run the whole model again while registering it.
        warnings.filterwarnings("ignore", message=".*An input example was not provided")
        model_id = logged.model_id
        mlflow.pyfunc.save_model(
            str(folder),
            mlflow_model=Model(
                logged.artifact_location,
                logged.source_run_id,
                model_uuid=model_id,
                model_id=model_id,
            ),
            metadata={DIGEST_TAG: digest},
            loader_module=__name__,
            data_path=str(bundle),
            code_paths=[str(_copy_package(Path(scratch)))],
            signature=_signature(OBJECTIVES.load(model.objective).family),
            pip_requirements=[f"{name}=={version(name).split('+')[0]}" for name in libraries],
        )


def _signature(family: type[Family]) -> ModelSignature:
    vector = Array(DataType.float)
    has_text, has_captions = family.offers("encode_text"), family.offers("generate")
    inputs = [ColSpec(DataType.binary, "image", required=not has_text)]
    outputs = [*_CAPTION * has_captions, ColSpec(vector, "embedding", not has_text)]
    parameters = [_OUTPUT, *_DECODING * has_captions]
    if family.offers("classify"):
        outputs += [ColSpec(DataType.string, "label"), ColSpec(Map(DataType.double), "scores")]
    if has_text:
        inputs.append(ColSpec(DataType.string, "text", required=False))
        outputs += [
            ColSpec(vector, "text_embedding", required=False),
            ColSpec(DataType.float, "similarity", required=False),
            ColSpec(DataType.string, "label", required=False),
            ColSpec(Map(DataType.double), "scores", required=False),
        ]
        parameters += [
            ParamSpec("labels", DataType.string, [], (-1,)),
            ParamSpec("templates", DataType.string, [DEFAULT_TEMPLATE], (-1,)),
        ]
    return ModelSignature(Schema([*inputs]), Schema([*outputs]), ParamSchema(parameters))


def _copy_package(scratch: Path) -> Path:
    """Copies capsight as a wheel lays it out, also from an editable install."""
    for name in ("capsight", "capsight.flows", "capsight.models", "capsight.steps"):
        shutil.copytree(
            import_module(name).__path__[0],
            scratch.joinpath(*name.split(".")),
            ignore=shutil.ignore_patterns("__pycache__"),
            dirs_exist_ok=True,
        )
    return scratch / "capsight"
