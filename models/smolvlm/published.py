"""Reads SmolVLM as transformers has it, which calls its architecture Idefics3."""

from typing import Any

import torch

from capsight.errors import CapsightError
from capsight.models.published.sources import WeightsSource
from capsight.models.published.transformers_models import Repository, library

MODEL_TYPE = "idefics3"
WHOLE = "Idefics3ForConditionalGeneration"


def whole_model(source: WeightsSource, with_weights: bool) -> Any:
    repository = Repository.of(source)
    with source.explained():
        if (config := repository.load("AutoConfig")).model_type != MODEL_TYPE:
            raise CapsightError(
                f"{source.key}.name: {source.tower.name} is a {config.model_type} model, which "
                "writes no captions. Give one such as HuggingFaceTB/SmolVLM-256M-Instruct."
            )
        if not with_weights:
            with library() as transformers:
                return transformers.AutoModelForImageTextToText.from_config(
                    config, dtype=torch.float32
                )
        model, outcome = repository.load(WHOLE, dtype=torch.float32, output_loading_info=True)
    if missing := sorted(outcome["missing_keys"]):
        raise CapsightError(f"{repository.place} has no weights for {missing[0]}. Fetch it again.")
    return model


def one_tile_processor(repository: Repository) -> Any:
    """The processor, set to show an image as one tile. Its default of 17 costs 17 times as much."""
    processor = repository.load("AutoProcessor")
    processor.image_processor.do_image_splitting = False
    return processor
