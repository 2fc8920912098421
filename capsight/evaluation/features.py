"""Pooled features of a frozen backbone: one pass, shared by all tasks that need them."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import torch
from safetensors.torch import save
from torch import Tensor

from capsight.config.fingerprint import fingerprint
from capsight.data.transforms.preprocessing import Preprocessing
from capsight.errors import CapsightError
from capsight.evaluation.context import EvalContext, Part
from capsight.inference.bundle import Bundle
from capsight.models.weights import read_safetensors
from capsight.training.distributed.world import all_gather
from capsight.utils.files import write_atomically

_PASSES_KEPT = 32
_IMAGES_BETWEEN_REPORTS = 5000


class FeatureRows(NamedTuple):
    name: str
    """What they are to the task, such as `fitted`."""
    key: str
    values: Tensor


def feature_steps(
    name: str, bundle: Bundle, preprocessing: Preprocessing, part: Part, context: EvalContext
) -> Iterator[FeatureRows]:
    """This rank's share, in order."""
    key, stored = _key(bundle, preprocessing, part), None
    path = context.cache / "features" / f"{key}.safetensors"
    with suppress(CapsightError):
        stored = read_safetensors(path)["features"]
        path.touch()
    if all(all_gather(stored is not None, context.world)) and stored is not None:
        share = context.world.share(len(stored))
        yield FeatureRows(name, "", stored[share.start : share.stop].clone())
        return
    backbone, done = bundle.network.place(context.hardware.device).eval().backbone, 0
    for rows, images in context.batches(part, preprocessing):
        yield FeatureRows(name, key, backbone.extract_features(images).pooled.cpu())
        done += len(rows)
        if done % _IMAGES_BETWEEN_REPORTS < len(rows):
            context.report(f"features of {done:,} of {len(part.rows):,} images")


def gathered(steps: list[FeatureRows], context: EvalContext) -> dict[str, Tensor]:
    """All ranks' steps joined by name. What is new is cached."""
    joined, folder = {}, context.cache / "features"
    for name, key in dict.fromkeys((step.name, step.key) for step in steps):
        joined[name] = values = torch.cat([step.values for step in steps if step.name == name])
        if not values.isfinite().all():
            raise CapsightError("This backbone's features are not finite. Its training diverged.")
        if key and context.world.rank == 0:
            write_atomically(folder / f"{key}.safetensors", save({"features": values}))
            newest_first = sorted(folder.glob("*.safetensors"), key=lambda p: -p.stat().st_mtime_ns)
            for old in newest_first[_PASSES_KEPT:]:
                old.unlink(missing_ok=True)
    return {name: values.to(context.hardware.device) for name, values in joined.items()}


def _key(bundle: Bundle, preprocessing: Preprocessing, part: Part) -> str:
    backbone = bundle.network.architecture.model.backbone
    shape = fingerprint(backbone, "pretrained", "frozen")
    facts = (shape, fingerprint(preprocessing), part.shards.stamp(), part.rows)
    digest = hashlib.sha256(ascii(facts).encode())
    for tensor in bundle.network.backbone.state_dict().values():
        digest.update(tensor.cpu().contiguous().numpy().tobytes())
    return digest.hexdigest()[:32]
