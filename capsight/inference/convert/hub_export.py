"""A bundle as a folder that transformers or timm loads, with no capsight installed."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import nn

from capsight.data.transforms.preprocessing import Preprocessing
from capsight.errors import CapsightError
from capsight.inference.bundle import Bundle
from capsight.models.family import ImageTowerExport
from capsight.models.published import transformers_models
from capsight.utils.files import read_json, write_json

_WITH_TIMM = """\
import timm
from PIL import Image

model = timm.create_model("local-dir:" + FOLDER, pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
embedding = model(transform(Image.open(IMAGE).convert("RGB"))[None])"""
_WITH_TRANSFORMERS = """\
from PIL import Image
from transformers import {kind}, AutoImageProcessor

model = {kind}.from_pretrained(FOLDER{options})
processor = AutoImageProcessor.from_pretrained(FOLDER)
pixels = processor(Image.open(IMAGE).convert("RGB"), return_tensors="pt")
embedding = model(**pixels{arguments}).{output}"""


def export_for_the_hub(bundle: Bundle, folder: Path, card: str) -> None:
    """`card` is Markdown on where the model comes from."""
    network, view = bundle.network.cpu().eval(), bundle.preprocessing
    if view.bgr or view.per_pixel:
        raise CapsightError(
            "No image processor supports this model's normalisation. Use --format onnx."
        )
    image_tower = ImageTowerExport(
        partial(_image_tower, bundle), _image_arguments(bundle), _processing(view)
    )
    library, notes = "transformers" if network.towers.image else "timm", list[str]()
    if whole := bundle.family.export_to_hub(folder, image_tower):
        library, (task, usage) = "transformers", whole
    else:
        task, loading = "image-feature-extraction", image_tower.save(folder)
        usage = _usage(bundle, loading) if network.towers.image else _WITH_TIMM
        if network.has_head:
            notes.append("This is the backbone, without the head that it was trained with.")
    notes += [f"Deep images must first be mapped to 8 bits: {view.pixel_range}."] * bool(
        view.pixel_range
    )
    header = f"---\nlibrary_name: {library}\npipeline_tag: {task}\ntags: [capsight]\n---"
    use = f"`FOLDER` is this folder, and `IMAGE` a file.\n\n```python\n{usage}\n```"
    (folder / "README.md").write_text("\n\n".join([header, card, *notes, use]) + "\n", "utf-8")


def _image_tower(bundle: Bundle, folder: Path) -> dict[str, Any]:
    """Saves the image tower, and returns the transformers class that loads it, with options."""
    backbone, view = bundle.network.backbone, bundle.preprocessing
    if tower := bundle.network.towers.image:
        import transformers

        if tower.model.main_input_name != "pixel_values":
            raise CapsightError(
                "transformers cannot run this image tower without its language model. "
                "Use --format onnx."
            )
        transformers_models.save(
            folder, tower.model, transformers.BitImageProcessor(**_processing(view))
        )
        return transformers_models.loading_options(tower.model)
    import timm

    name = bundle.network.architecture.model.backbone.name
    model = backbone.library_module if backbone.library == "timm" else None
    if backbone.library == "torchvision":
        # timm has the ResNets and some others under the same names, and with the same weights.
        with suppress(RuntimeError):
            same = timm.create_model(name.removeprefix("torchvision/"), num_classes=0)
            same.load_state_dict(backbone.library_state())
            model = same
    if model is None or not _gives_the_same(bundle, model):
        raise CapsightError(
            f"Neither transformers nor timm has {name} as this model uses it. Use --format onnx."
        )
    processing = _processing(view)
    seen: dict[str, Any] = {
        "input_size": (3, view.size, view.size),
        "interpolation": view.interpolation,
    }
    seen |= {
        "mean": processing["image_mean"],
        "std": processing["image_std"],
        "crop_mode": "squash" if "height" in processing["size"] else "center",
    }
    # timm rounds down the side that it computes from this.
    side = next(iter(processing["size"].values()))
    seen["crop_pct"] = view.size / (side + 0.001) if side > view.size else 1.0
    timm.models.save_for_hf(model, folder, data_config=seen, safe_serialization=True)
    # transformers passes this argument itself, and timm finds it beside them.
    config = read_json(folder / "config.json")
    config.get("model_args", {}).pop("num_classes", None)
    write_json(folder / "config.json", config)
    return {"class": "AutoModel", "options": {}}


@torch.no_grad()
def _gives_the_same(bundle: Bundle, model: nn.Module) -> bool:
    size = bundle.preprocessing.size
    images = torch.randn(1, 3, size, size, generator=torch.Generator().manual_seed(0))
    theirs, ours = model.eval()(images), bundle.network.backbone.extract_features(images).pooled
    return theirs.shape == ours.shape and torch.allclose(theirs, ours, rtol=1e-3, atol=1e-4)


def _processing(view: Preprocessing) -> dict[str, Any]:
    is_cropped, side = "center_crop" in view.transforms, view.resize_to or view.size
    size = {"shortest_edge": side}
    if "global_resize" in view.transforms:
        size = {"height": view.size, "width": view.size}
    elif view.squash:
        size = {"height": side, "width": side}
    is_normalized = "normalize" in view.transforms
    return {
        "size": size,
        "do_center_crop": is_cropped,
        "crop_size": {"height": view.size, "width": view.size},
        "resample": int(Image.Resampling[view.interpolation.upper()]),
        "image_mean": list(view.mean) if is_normalized else [0.0] * 3,
        "image_std": list(view.std) if is_normalized else [1.0] * 3,
    }


def _image_arguments(bundle: Bundle) -> dict[str, bool]:
    tower = bundle.network.towers.image
    return tower.arguments_at(bundle.preprocessing.size) if tower else {}


@torch.no_grad()
def _usage(bundle: Bundle, loading: dict[str, Any]) -> str:
    tower = bundle.network.towers.image
    size = bundle.preprocessing.size
    arguments = _image_arguments(bundle)
    assert tower
    found = tower.model(torch.zeros(1, 3, size, size), **arguments)
    output = "last_hidden_state" + (
        ".mean(dim=(2, 3))" if found.last_hidden_state.ndim == 4 else "[:, 0]"
    )
    output = next(
        (f"{key}.flatten(1)" for key in ("image_embeds", "pooler_output") if key in found), output
    )
    options, extra = (
        "".join(f", {k}={v}" for k, v in options.items())
        for options in (loading["options"], arguments)
    )
    return _WITH_TRANSFORMERS.format(
        kind=loading["class"], options=options, arguments=extra, output=output
    )
