"""A version's model card, which MLflow shows as its description."""

from collections.abc import Mapping

from mlflow.entities import Run

from capsight.config.sections.towers import TowerConfig
from capsight.inference.bundle import Bundle
from capsight.reporting.markdown import as_markdown

HEADING = "**Model card, written by capsight**"


def model_card(
    address: str, bundle: Bundle, run: Run, results: Mapping[str, str], step: str
) -> str:
    model, settings, tags = bundle.network.architecture.model, run.data.params, run.data.tags
    pixels, batch_size = bundle.preprocessing, settings.get("train.batch_size")
    facts = {
        "backbone": f"{model.backbone.name}, {bundle.network.feature_size} features",
        "objective": model.objective,
        **(
            {f"{part.replace('_', ' ')} started from": own for part, own in bundle.origins.items()}
            or {"started from": "random weights"}
        ),
        **({"backbone training": _adaptation(model.backbone, tags)} if bundle.is_adapted else {}),
        "parameters": f"{sum(parameter.numel() for parameter in bundle.network.parameters()):,}",
        "input": f"{pixels.size} pixels: {', '.join(pixels.transforms)}",
        **({"deep images": str(pixels.pixel_range)} if pixels.pixel_range else {}),
        "data": settings.get("data.path", ""),
        "training": f"step {step} of {settings['train.steps']}, at a batch of {batch_size}",
        "hardware": tags.get("hardware", ""),
        "commit": tags.get("mlflow.source.git.commit", "none")[:12],
        "uncommitted": tags.get("git.uncommitted", ""),
    }
    data = as_markdown(settings.get("data.path", "its data"))
    if bundle.origins:
        data += " and what its starting weights were trained on"
    # Lists, since MLflow draws tables with no room between their cells.
    about, scores = (
        "\n".join(f"- {as_markdown(name)}: {as_markdown(value)}" for name, value in own.items())
        for own in (facts, results)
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


def _adaptation(config: TowerConfig, tags: Mapping[str, str]) -> str:
    blocks = f"the last {config.trained_blocks} blocks" if config.trained_blocks else "all blocks"
    how = f"LoRA of rank {config.lora_rank} on {blocks}, merged" if config.lora_rank else blocks
    share = f"; interpolated at {tags['interpolation']}" if "interpolation" in tags else ""
    return ("none, frozen" if config.frozen else how) + share
