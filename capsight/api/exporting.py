"""Writes a model for another library."""

from pathlib import Path
from typing import get_args

from capsight.api.parameters import ExportFormat
from capsight.api.results import Export
from capsight.errors import CapsightError, suggestion
from capsight.inference.bundle import Bundle
from capsight.inference.convert import exporters, onnx_export, quantization
from capsight.inference.convert.hub_export import export_for_the_hub
from capsight.reporting.markdown import as_markdown
from capsight.tracking.address import StoreAddress
from capsight.tracking.model_uri import Identified
from capsight.utils.files import check_empty, replacing

_FORMATS = get_args(ExportFormat)


def export(
    model: Identified, format_name: str, out: Path, int8: Path | None, store: StoreAddress
) -> Export:
    bundle, measured = Bundle.load(model.folder), None
    if format_name not in _FORMATS:
        raise CapsightError(
            f"There is no format {format_name}. {suggestion(format_name, _FORMATS)}"
        )
    if int8 and format_name != "onnx":
        raise CapsightError("int8 is for ONNX. Give --format onnx.")
    if format_name == "hf":
        files = _for_the_hub(bundle, _card(bundle, model, store), out)
    elif out.is_dir():
        raise CapsightError(f"{out} is a folder. Give --out the name of a file.")
    elif format_name == "onnx":
        images = quantization.sample_batches(bundle, int8) if int8 else None
        towers = onnx_export.export_onnx(bundle, out)
        small, measured = quantization.quantize(bundle, towers, images) if images else ([], None)
        files = [*towers.values(), *small]
    else:
        files = exporters.export(bundle, format_name, out)
    return Export(list(map(str, files)), bundle.preprocessing.model_dump(), measured)


def _for_the_hub(bundle: Bundle, card: str, out: Path) -> list[Path]:
    check_empty(out)
    with replacing(out.absolute()) as draft:
        draft.mkdir()
        export_for_the_hub(bundle, draft, card)
    return sorted(path for path in out.rglob("*") if path.is_file())


def _card(bundle: Bundle, model: Identified, store: StoreAddress) -> str:
    """The model card's Markdown: the registry's description, if there is one."""
    shape = bundle.network.architecture.model
    facts = {"backbone": shape.backbone.name, "objective": shape.objective}
    facts |= {
        f"{part.replace('_', ' ')} started from": origin for part, origin in bundle.origins.items()
    }
    text = "\n".join(f"- {name}: {as_markdown(fact)}" for name, fact in facts.items())
    if model.version:
        from capsight.tracking.registry import find_version
        from capsight.tracking.store import open_store

        with open_store(store) as client:
            text = find_version(client, model.name).description or text
    title = model.name.removeprefix("models:/") if model.version else Path(model.name).name
    origin = f"Exported from the capsight bundle with the SHA-256 `{model.digest}`."
    return f"# {as_markdown(title)}\n\n{text}\n\n{origin}"
