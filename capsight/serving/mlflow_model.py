"""A bundle as an MLflow model: images and texts in; embeddings, captions and labels out."""

import base64
import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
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
from PIL import Image

from capsight.config.sections.tasks import DEFAULT_TEMPLATE, DecodingConfig
from capsight.data.images import open_image
from capsight.data.pixel_range import PixelRange
from capsight.errors import CapsightError
from capsight.inference.bundle import Bundle
from capsight.inference.bundle_header import read_header
from capsight.inference.joint_space import checked_texts, classifier, image_embeddings
from capsight.inference.model import Model as LoadedModel
from capsight.inference.model import decoding_config, encode_images, write_captions
from capsight.models.backbones.catalog import backbone_class
from capsight.models.hardware import choose_hardware
from capsight.models.objective import Objective
from capsight.models.published.towers import has_published_text
from capsight.plugins import OBJECTIVES
from capsight.serving.request_limits import DATA_URI, guard_requests, refusal
from capsight.serving.version_folder import DIGEST_TAG, VERSION_FILE, checked_bundle
from capsight.utils.files import folder_digest
from capsight.utils.limits import MAX_REQUEST_ROWS, MAX_SERVED_BEAM_SIZE, MAX_SERVED_PROMPTS
from capsight.utils.terminal import warn

_CAPTION = [ColSpec(DataType.string, "caption"), ColSpec(DataType.double, "log_prob")]
_OUTPUT = ParamSpec("output", DataType.string, "all")
_DECODING = [
    ParamSpec("beam_size", DataType.long, DecodingConfig().beam_size),
    ParamSpec("prompt", DataType.string, ""),
]
_IS_SERVED = "_MLFLOW_IS_IN_SERVING_ENVIRONMENT"
_BATCH_SIZE = 32
_LIBRARIES = (
    "chardet",
    "filelock",
    "imagecodecs",
    "mlflow",
    "numpy",
    "pillow",
    "pydantic",
    "ruamel.yaml",
    "safetensors",
    "sentencepiece",
    "tifffile",
    "torch",
    "torchvision",
)


class _Predictor:
    def __init__(self, folder: str, identity: dict[str, Any]) -> None:
        # Requests queue for one thread, a batch at a time, so that a large one holds up no other.
        # A tokenizer cannot be shared, and torch uses every core.
        self.identity, self._queues = identity, dict[int, ThreadPoolExecutor]()
        self._bundle, self._device = Bundle.load(Path(folder)), choose_hardware().device
        self._bundle.network.place(self._device).eval()
        self._model = LoadedModel(self._bundle, warn=warn)

    def get_raw_model(self) -> "_Predictor":
        return self

    def predict(self, model_input: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        if len(model_input) > MAX_REQUEST_ROWS and _IS_SERVED in os.environ:
            raise refusal(f"The request has over {MAX_REQUEST_ROWS:,} rows. Send fewer at a time.")
        try:
            answer = self._answer(model_input, params or {})
        except CapsightError as error:
            raise refusal(str(error)) from error
        answer.attrs["model"] = self.identity
        return answer

    def _in_turn(self, work: Callable[..., Any], *arguments: Any) -> Any:
        queue = self._queues.setdefault(
            os.getpid(), ThreadPoolExecutor(1)
        )  # A fork has no threads.
        return queue.submit(work, *arguments).result()

    def _in_turns(self, work: Callable[..., Any], rows: list[Any], *arguments: Any) -> list[Any]:
        starts = range(0, len(rows) or 1, _BATCH_SIZE)
        return [self._in_turn(work, rows[at : at + _BATCH_SIZE], *arguments) for at in starts]

    def _answer(self, model_input: pd.DataFrame, params: dict[str, Any]) -> pd.DataFrame:
        embeds_text = self._bundle.network.embeds_text
        has_images, has_texts = (name in model_input for name in ("image", "text"))
        if not (has_images or has_texts):
            raise refusal("Send a column image, a column text, or both.")
        labels = list(params.get("labels", ()))
        templates = list(params.get("templates", [DEFAULT_TEMPLATE]))
        if len(labels) * len(templates) > MAX_SERVED_PROMPTS and _IS_SERVED in os.environ:
            raise refusal(
                f"{len(labels):,} labels by {len(templates):,} templates are over the limit of "
                f"{MAX_SERVED_PROMPTS:,} prompts. Send fewer templates."
            )
        answer = pd.DataFrame()
        if has_images:
            parts = self._in_turns(self._of_images, list(enumerate(model_input["image"])), params)
            answer = pd.concat(parts, ignore_index=True)
        if embeds_text and has_texts:
            parts = self._in_turns(self._model.embed_text, checked_texts(list(model_input["text"])))
            answer["text_embedding"] = list(np.concatenate(parts))
        if {"embedding", "text_embedding"} <= set(answer):
            answer["similarity"] = list(map(np.dot, answer["embedding"], answer["text_embedding"]))
        if embeds_text and labels:
            if "embedding" not in answer:
                raise refusal("labels need a column image, and an output with embeddings.")
            embeddings = np.array(list(answer["embedding"]), np.float32)
            found = classifier(self._bundle, labels, templates, warn, self._in_turn)(embeddings)
            answer["label"], answer["scores"] = (
                [own.label for own in found],
                [own.scores for own in found],
            )
        return answer

    def _of_images(self, images: Iterable[tuple[int, Any]], params: dict[str, Any]) -> pd.DataFrame:
        bundle, output = self._bundle, params.get("output", "all")
        decoding = decoding_config(**{key: params.get(key) for key in ("beam_size", "prompt")})
        if decoding.beam_size > MAX_SERVED_BEAM_SIZE:
            raise refusal(f"beam_size is over the limit of {MAX_SERVED_BEAM_SIZE}. Lower it.")
        writes_captions = bundle.network.objective.writes_captions
        if output not in (known := ("all", "embedding", *["caption"] * writes_captions)):
            raise refusal(f"output cannot be {output!r}. Choose from: {', '.join(known)}.")
        wants_captions = writes_captions and output != "embedding"
        columns = ["caption", "log_prob"] * wants_captions + ["embedding"] * (output != "caption")
        rows: list[dict[str, Any]] = []
        for batch in encode_images(
            bundle, _decoded(images, bundle.preprocessing.pixel_range), _BATCH_SIZE, self._device
        ):
            embeddings = image_embeddings(bundle, batch.features.pooled).cpu().numpy()
            own: list[dict[str, Any]] = [{"embedding": values} for values in embeddings.copy()]
            if wants_captions:
                decoded = write_captions(bundle, batch, decoding)
                for row, (tokens, log_prob) in zip(own, decoded, strict=True):
                    row |= {
                        "caption": bundle.require_tokenizer().decode(tokens),
                        "log_prob": log_prob,
                    }
            rows += own
        return pd.DataFrame(rows, columns=columns)


def _decoded(
    images: Iterable[tuple[int, Any]], pixel_range: PixelRange | None
) -> Iterator[Image.Image]:
    """From bytes only: a request must never name a file on the server."""
    for number, content in images:
        if not isinstance(content, bytes | bytearray):
            raise refusal(f"image {number} is missing. Send each as its file's bytes, in base 64.")
        # MLflow decodes base 64 for some forms of request only. No image file is valid as it.
        content = re.sub(b"^" + DATA_URI, b"", content)
        with suppress(ValueError):
            content = base64.b64decode(content.replace(b"\n", b""), validate=True)
        try:
            yield open_image(bytes(content), f"image {number}", pixel_range)
        except CapsightError as error:
            raise refusal(str(error)) from error


def _load_pyfunc(data_path: str) -> _Predictor:
    """MLflow's entry point. Registered versions name this module, so it must not move."""
    root = Path(data_path).parent.parent
    if (root / "MLmodel").is_file():
        checked_bundle(root)
    address = (root / VERSION_FILE).read_text() if (root / VERSION_FILE).is_file() else None
    identity = {"name": address, "version": address and int(address.rpartition("/")[2])}
    guard_requests()
    return _Predictor(data_path, identity | {"digest": folder_digest(Path(data_path))})


def save_as_model(bundle: Path, digest: str, logged: LoggedModel, folder: Path) -> None:
    """The files of that logged model: the bundle, and the code that reads it."""
    header = read_header(bundle)
    model = header.architecture.model
    own = [backbone_class(model.backbone.name).library, *header.plugins.values()]
    own += ["transformers"] * has_published_text(model)
    own += ["pillow-heif"] * bool(find_spec("pillow_heif"))
    libraries = dict.fromkeys([*_LIBRARIES, *filter(None, own)])
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings():
        # Given an example, MLflow would load and run the whole model again while registering it.
        warnings.filterwarnings("ignore", message=".*An input example was not provided")
        own_id = logged.model_id
        mlflow.pyfunc.save_model(
            str(folder),
            mlflow_model=Model(
                logged.artifact_location, logged.source_run_id, model_uuid=own_id, model_id=own_id
            ),
            metadata={DIGEST_TAG: digest},
            loader_module=__name__,
            data_path=str(bundle),
            code_paths=[str(_copy_package(Path(scratch)))],
            signature=_signature(OBJECTIVES.load(model.objective)),
            pip_requirements=[f"{name}=={version(name).split('+')[0]}" for name in libraries],
        )


def _signature(objective: type[Objective]) -> ModelSignature:
    vector, has_text = Array(DataType.float), objective.embeds_text
    inputs = [ColSpec(DataType.binary, "image", required=not has_text)]
    outputs = [*_CAPTION * objective.writes_captions, ColSpec(vector, "embedding", not has_text)]
    parameters = [_OUTPUT, *_DECODING * objective.writes_captions]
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
    """As a wheel lays it out, also from an editable install, where its parts lie apart."""
    for name in ("capsight", "capsight.flows", "capsight.models", "capsight.steps"):
        shutil.copytree(
            import_module(name).__path__[0],
            scratch.joinpath(*name.split(".")),
            ignore=shutil.ignore_patterns("__pycache__"),
            dirs_exist_ok=True,
        )
    return scratch / "capsight"
