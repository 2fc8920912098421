"""The model card says what the model sees."""

from types import SimpleNamespace

import pytest

from capsight.tracking.card import model_card
from tiny_models import config_for, started


@pytest.mark.parametrize(
    ("tower", "seen"),
    [
        (("siglip",), "the whole image, resized to a square"),
        (("dinov2", "bert"), "a centre crop, after resizing the shorter side to 37"),
    ],
)
def test_its_input(corpus, hub, tower, seen):
    run = SimpleNamespace(data=SimpleNamespace(params={"train.steps": "1"}, tags={}))
    card = model_card("models:/a/1", started(corpus, config_for(hub, *tower)), run, {}, "1")
    assert f"32 pixels: {seen}" in card.replace("\\", "")
