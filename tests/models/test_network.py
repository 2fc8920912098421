import pytest
import torch

from capsight.config.loading import config_from_presets
from capsight.config.tokens import END, START, UNKNOWN
from capsight.errors import CapsightError
from capsight.models.architecture import Architecture
from capsight.models.hardware import choose_hardware, gpu_precision
from capsight.models.network import Network
from support import targets_of


def test_the_default_model_has_the_published_size():
    shape = Architecture(
        model=config_from_presets(["virtex"]).model,
        vocabulary_size=10000,
        max_length=30,
        image_size=224,
    )
    with torch.device("meta"):
        network = Network(shape)
    assert sum(parameter.numel() for parameter in network.parameters()) == 182_555_472


@torch.no_grad()
def test_a_captions_loss_does_not_depend_on_its_batch_mates(corpus):
    network = corpus.bundle().network.eval()
    images = torch.randn(2, 3, 48, 48, generator=torch.Generator().manual_seed(0))
    captions = [[START, 9, END], [START, 5, 6, 7, 8, 9, 10, END]]
    together = network(images, targets_of(network, captions[:1], captions[1:]))
    apart = [network(images[i : i + 1], targets_of(network, [captions[i]])) for i in (0, 1)]
    for name, total in together.items():
        torch.testing.assert_close(total, apart[0][name] + apart[1][name])


def test_unknown_tokens_are_scored(corpus):
    targets = targets_of(corpus.bundle().network, [[START, UNKNOWN, 7, END], [START, END]])
    assert targets.labels.tolist() == [[UNKNOWN, 7, END, END], [7, UNKNOWN, START, START]]
    assert targets.terms == 4


def test_the_image_is_projected_once_for_both_directions(corpus):
    network, calls = corpus.bundle().network, []
    network.textual.visual_projection.register_forward_hook(lambda *call: calls.append(call))
    losses = network(torch.zeros(2, 3, 48, 48), targets_of(network, *[[[START, 5, END]]] * 2))
    assert (len(losses), len(calls)) == (2, 1)


def test_precision_follows_the_hardware():
    assert [gpu_precision(c) for c in [(6, 1), (7, 5), (8, 0)]] == ["fp32", "fp16", "bf16"]
    assert choose_hardware().device.type == ("cuda" if torch.cuda.is_available() else "cpu")
    with pytest.raises(CapsightError, match="Unknown device"):
        choose_hardware("tpu")
