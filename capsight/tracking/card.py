"""A version's model card, which MLflow shows as its description."""

from collections.abc import Mapping

from mlflow.entities import Run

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
        "parameters": f"{sum(parameter.numel() for parameter in bundle.network.parameters()):,}",
        "input": f"{pixels.size} pixels: {', '.join(pixels.transforms)}",
        "data": settings.get("data.path", ""),
        "training": f"step {step} of {settings['train.steps']}, at a batch of {batch_size}",
        "hardware": tags.get("hardware", ""),
        "commit": tags.get("mlflow.source.git.commit", "none")[:12],
        "uncommitted": tags.get("git.uncommitted", ""),
    }
    data = as_markdown(settings.get("data.path", "its data"))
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
        "nothing but the tasks above. The data's licence may bind it.",
    ]
    return "\n\n".join(filter(None, paragraphs))
