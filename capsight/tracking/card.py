"""A version's model card, which MLflow shows as its description."""

from collections.abc import Mapping, Sequence

from mlflow.entities import Run

from capsight.config.sections.towers import TowerConfig
from capsight.data.transforms.preprocessing import Preprocessing
from capsight.inference.bundle import Bundle
from capsight.reporting.markdown import as_markdown
from capsight.tracking.record import PUBLISHED_TAG

HEADING = "**Model card, written by capsight**"
_FORCED = "**Forced to be champion**"


def model_card(
    address: str, bundle: Bundle, run: Run, results: Mapping[str, str], step: str
) -> str:
    model, settings, tags = bundle.network.architecture.model, run.data.params, run.data.tags
    pixels, batch_size = bundle.preprocessing, settings.get("train.batch_size")
    facts = {
        "backbone": f"{model.backbone.name}, {bundle.network.feature_size} features",
        "objective": model.objective,
        **(
            {
                f"{part.replace('_', ' ')} started from": origin
                for part, origin in bundle.origins.items()
            }
            or {"started from": "random weights"}
        ),
        **({"backbone training": _adaptation(model.backbone, tags)} if bundle.is_adapted else {}),
        "parameters": f"{sum(parameter.numel() for parameter in bundle.network.parameters()):,}",
        "input": f"{pixels.size} pixels: {_view(pixels)}",
        **({"deep images": str(pixels.pixel_range)} if pixels.pixel_range else {}),
        "data": settings.get("data.path", ""),
        "training": f"step {step} of {settings['train.steps']}, at a batch of {batch_size}",
        "hardware": tags.get("hardware", ""),
        "commit": tags.get("mlflow.source.git.commit", "none")[:12],
        "uncommitted": tags.get("git.uncommitted", ""),
    }
    if PUBLISHED_TAG in tags:
        facts |= {"training": "none, it is as published"}
    data = as_markdown(settings.get("data.path", "its data"))
    if bundle.origins:
        data += " and what its starting weights were trained on"
    # Lists, since MLflow draws tables with no room between their cells.
    about, scores = (
        "\n".join(f"- {as_markdown(name)}: {as_markdown(value)}" for name, value in entries.items())
        for entries in (facts, results)
    )
    paragraphs = [
        HEADING,
        about,
        "**Results**, with 95% intervals" if results else "Not evaluated.",
        scores,
        f'**Use:** `capsight.load("{address}")`',
        f"**Rebuild:** `capsight lineage {address}`",
        f"**Limits:** it knows only {data}, and has that data's gaps and biases. It was scored on "
        "nothing but the tasks above. The data's licence may bind it"
        + (", and so may that of its starting weights." if bundle.origins else "."),
    ]
    return "\n\n".join(filter(None, paragraphs))


def forcing_note(reason: str, failed_gates: Sequence[str]) -> str:
    failed, why = (as_markdown(text[:500]) for text in (", ".join(failed_gates), reason))
    return f"{_FORCED}, although it failed {failed}. The reason given: {why}"


def forcing_notes(card: str) -> list[str]:
    return [paragraph for paragraph in card.split("\n\n") if paragraph.startswith(_FORCED)]


def with_notes(card: str, notes: Sequence[str]) -> str:
    """The notes follow its first paragraph."""
    first, _, rest = card.partition("\n\n")
    return "\n\n".join(filter(None, [first, *notes, rest]))


def _view(pixels: Preprocessing) -> str:
    """What the model sees of an image."""
    is_squashed = pixels.squash or "global_resize" in pixels.transforms
    is_enlarged = "global_resize" not in pixels.transforms and (pixels.resize_to or 0) > pixels.size
    if is_squashed and not is_enlarged:
        return "the whole image, resized to a square"
    if "smallest_resize" not in pixels.transforms:
        return "the centre of the image, not resized"
    side = "both sides" if is_squashed else "the shorter side"
    return f"a centre crop, after resizing {side} to {pixels.resize_to or pixels.size}"


def _adaptation(config: TowerConfig, tags: Mapping[str, str]) -> str:
    blocks = f"the last {config.trained_blocks} blocks" if config.trained_blocks else "all blocks"
    how = f"LoRA of rank {config.lora_rank} on {blocks}, merged" if config.lora_rank else blocks
    share = f"; interpolated at {tags['interpolation']}" if "interpolation" in tags else ""
    return ("none, frozen" if config.frozen else how) + share
