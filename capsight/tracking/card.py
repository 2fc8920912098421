"""A version's model card, which MLflow shows as its description."""

from collections.abc import Mapping

from mlflow.entities import Run

from capsight.bundle import Bundle
from capsight.markdown import as_markdown, table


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
    scores = (
        table([["", "with its 95% interval"], *results.items()]) if results else "Not evaluated."
    )
    return f"""\
{table([["About", ""], *facts.items()])}

**Results**

{scores}

**Use:** `capsight.load("{address}")`. **Rebuild:** `capsight lineage {address}`.

**Limits:** it knows only {as_markdown(settings.get("data.path", "its data"))}, and has that data's
gaps and biases. It was scored on nothing but the tasks above. The data's licence may bind it.
"""
