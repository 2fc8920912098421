"""The actions on files that only the command line offers. Python has `capsight.load` for them."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Unpack

from capsight.api.parameters import (
    DATASET,
    DataSettings,
    Decoding,
    Device,
    ImageFiles,
    ModelName,
    Overrides,
    PathLike,
    Templates,
)
from capsight.api.session import Session
from capsight.utils.files import check_empty, replacing
from capsight.utils.terminal import report


def inspect_data(path: Annotated[str, DATASET], overrides: DataSettings = None) -> dict[str, Any]:
    """Show a dataset's format, splits and problems."""
    from capsight.config.loading import config_from_presets
    from capsight.data.prepare.inspection import inspect

    config = config_from_presets([], overrides or {}, {"data.path": path}).data
    return inspect(config.path, config, report)


def download(
    dataset: Annotated[str, "coco2017, voc2007 or cifar10"],
    *,
    out: Annotated[str | None, "where to unpack it; default: data/NAME"] = None,
    mirror: Annotated[str | None, "the URL of a folder that serves the same archives"] = None,
    checksums: Annotated[str | None, "the mirror's checksums, as sha256sum writes them"] = None,
) -> dict[str, str]:
    """Fetch, verify and unpack a public dataset."""
    from capsight.data import downloads

    name = downloads.dataset_name(dataset)
    sums = downloads.read_checksums(Path(checksums)) if checksums else None
    folder = Path(out or f"data/{name}")
    return {"path": str(downloads.download(downloads.DATASETS[name], folder, report, mirror, sums))}


def caption(
    model: ModelName,
    *images: ImageFiles,
    device: Device = "auto",
    attention: Annotated[str | None, "write each word's attention map into this folder"] = None,
    **decoding: Unpack[Decoding],
) -> Iterator[dict[str, Any]]:
    """Caption images."""
    from capsight.inference.predictor import decoding_config

    request = {"decoding": decoding_config(**decoding)}
    for number, row in enumerate(_rows(model, images, device, request, bool(attention)), start=1):
        result = {key: row[key] for key in ("image", "caption", "log_prob")}
        if attention:
            from capsight.reporting.attention import draw_attention

            # Numbered, because images from two folders may share a name.
            picture = Path(attention, f"{number:04}-{Path(row['image']).stem}.png")
            picture.parent.mkdir(parents=True, exist_ok=True)
            draw_attention(row["crop"], row["caption"], row["attention"]).save(picture)
            result["attention"] = str(picture)
        yield result


def embed(
    model: ModelName,
    *images: ImageFiles,
    out: Annotated[str, "the .npy file to write"],
    device: Device = "auto",
) -> dict[str, Any]:
    """Write image embeddings to a NumPy file, in the order given."""
    import numpy as np

    rows = list(_rows(model, images, device, {}))
    with replacing(Path(out)) as draft, draft.open("wb") as file:
        np.save(file, embeddings := np.stack([row["embedding"] for row in rows]))
    return {"out": out, "shape": embeddings.shape, "images": [row["image"] for row in rows]}


def classify(
    model: ModelName,
    *images: ImageFiles,
    labels: Annotated[Sequence[str], "the labels to choose among; default: a classifier's"] = (),
    templates: Templates = (),
    device: Device = "auto",
) -> list[dict[str, Any]]:
    """Classify images by the names of your labels (zero-shot), or by a classifier's classes."""
    request = {"labels": tuple(labels)} | ({"templates": tuple(templates)} if templates else {})
    rows = _rows(model, images, device, request)
    return [{key: row[key] for key in ("image", "label", "score", "scores")} for row in rows]


def _rows(
    model: PathLike,
    images: Sequence[PathLike],
    device: str,
    request: dict[str, Any],
    with_attention: bool = False,
) -> Iterator[dict[str, Any]]:
    from capsight.data.images import image_paths
    from capsight.inference.predictor import PredictionRequest, Predictor

    paths, predictor = image_paths(images), Predictor(Session.here().identify(model).bundle, device)
    rows = predictor.rows(paths, PredictionRequest(**request), with_attention=with_attention)
    return (row | {"image": str(path)} for path, row in zip(paths, rows, strict=True))


def import_weights(
    checkpoint: Annotated[str, "a PyTorch or safetensors file"],
    *,
    out: Annotated[str, "the bundle to write"],
    config: Annotated[str | None, "its YAML config; default: inferred from the shapes"] = None,
    tokenizer: Annotated[str | None, "the SentencePiece model"] = None,
    overrides: Annotated[
        Overrides | None, "set what the weights do not show, such as model.backbone.name=timm/NAME"
    ] = None,
) -> dict[str, Any]:
    """Make a bundle from original VirTex, torchvision or timm weights."""
    from capsight.config.loading import file_overrides
    from capsight.inference.convert.importers import import_checkpoint

    check_empty(folder := Path(out))
    settings = file_overrides(Path(config)) if config else None
    pieces = Path(tokenizer) if tokenizer else None
    bundle = import_checkpoint(Path(checkpoint), settings, dict(overrides or {}), pieces, report)
    bundle.save(folder)
    model = (network := bundle.network).architecture.model
    return {
        "out": str(folder),
        "backbone": model.backbone.name,
        "objective": model.objective if network.has_head else None,
        "parameters": sum(parameter.numel() for parameter in network.parameters()),
    }
