"""Each against the plain way."""

import copy
import io

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.functional import conv2d
from torchvision.transforms import functional

from capsight.config.sections.images import ImagesConfig
from capsight.data.transforms.augmentation import Pixels, augment, finish, random_crop_box
from capsight.data.transforms.color_jitter import draw_jitter, jitter_each, jitter_together
from capsight.models.cpu_kernels import capabilities, im2col, onednn_linear, winograd
from capsight.models.hardware import choose_hardware
from capsight.training.execution import executing
from support import loss_on, tiny_config

ADJUSTMENTS = (
    functional.adjust_brightness,
    functional.adjust_contrast,
    functional.adjust_saturation,
    functional.adjust_hue,
)


def relative_error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("tile", [2, 3, 4])
@pytest.mark.parametrize("size", [(1, 1), (2, 2), (7, 7), (5, 12)])
def test_winograd_equals_the_convolution_and_both_its_gradients(tile, size):
    torch.manual_seed(0)
    inputs, weight = (torch.randn(*s, requires_grad=True) for s in ((3, 5, *size), (6, 5, 3, 3)))
    given = torch.randn(3, 6, *size)
    ours, plain = (
        (outputs, *torch.autograd.grad(outputs, (inputs, weight), given))
        for outputs in (winograd.convolve(inputs, weight, tile), conv2d(inputs, weight, padding=1))
    )
    assert max(map(relative_error, ours, plain)) < 1e-5


@pytest.mark.parametrize("stride", [1, 2, (2, 1)])
@pytest.mark.parametrize("size", [(1, 1), (2, 2), (7, 7), (5, 12)])
def test_an_unfolded_convolution_equals_the_plain_one_and_its_gradients(stride, size):
    torch.manual_seed(0)
    layer, inputs = torch.nn.Conv2d(5, 6, 3, stride, 1), torch.randn(3, 5, *size).requires_grad_()
    given = torch.randn_like(layer(inputs))
    ours, plain = (
        (outputs, *torch.autograd.grad(outputs, (inputs, *layer.parameters()), given))
        for outputs in (im2col.forward(layer, inputs), layer(inputs))
    )
    torch.testing.assert_close(ours, plain)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("has_bias", [False, True])
def test_a_linear_layer_by_onednn_equals_the_plain_one_and_its_gradients(monkeypatch, has_bias):
    multiplied, product = [], onednn_linear._product
    monkeypatch.setattr(capabilities, "mkl_lags", lambda: True)
    monkeypatch.setattr(
        onednn_linear, "_product", lambda *a: multiplied.append(a[0]) or product(*a)
    )
    torch.manual_seed(0)
    # Slices, as attention takes of its weights.
    rows, weight, bias = torch.randn(7, 41, 400)[..., 9:], torch.randn(900, 391), torch.randn(900)
    leaves = [item.requires_grad_() for item in (rows, weight, bias)[: 2 + has_bias]]
    arguments, given = (
        (rows, weight[300:], bias[300:] if has_bias else None),
        torch.randn(7, 41, 600),
    )
    ours, plain = (
        (outputs, *torch.autograd.grad(outputs, leaves, given, retain_graph=True))
        for outputs in (onednn_linear.linear(*arguments), torch.nn.functional.linear(*arguments))
    )
    assert [len(item) for item in multiplied] == [288, 288, 600]
    assert max(map(relative_error, ours, plain)) < 1e-5


@pytest.mark.parametrize("name", ["resnet18", "vgg11"])
@pytest.mark.parametrize(
    ("precision", "mkl_lags", "kernels", "tolerance"),
    [
        ("fp32", False, winograd, 1e-4),
        ("fp32", True, im2col, 1e-4),
        ("bf16", False, im2col, 0.05),
    ],
)
def test_a_backbone_in_training_takes_other_kernels_and_gives_the_same(
    corpus, monkeypatch, name, precision, mkl_lags, kernels, tolerance
):
    config = tiny_config({"model.backbone.name": name, "images.resolution": 64})
    torch.manual_seed(0)
    network = corpus.bundle(config).network.place(torch.device("cpu"))
    backbone, calls = network.backbone, []
    for layer in backbone.modules():
        if isinstance(layer, torch.nn.BatchNorm2d | torch.nn.Conv2d) and layer.bias is not None:
            torch.nn.init.uniform_(layer.weight if layer.weight.dim() == 1 else layer.bias)
    core = "convolve" if kernels is winograd else "linear"
    images, original = torch.randn(8, 3, 64, 64), getattr(kernels, core)
    monkeypatch.setattr(kernels, core, lambda *a: calls.append(a) or original(*a))
    monkeypatch.setattr(capabilities, "mkl_lags", lambda: mkl_lags)
    with (hardware := choose_hardware("cpu", precision)).autocast():
        plain = backbone(images).float()
        with executing(network, config.train, hardware):
            assert relative_error(backbone(images).float(), plain) < tolerance
    assert len(calls) >= 3


@pytest.mark.parametrize("recompute", [False, True])
def test_a_copy_made_during_training_runs_its_own_weights(corpus, recompute):
    config = tiny_config({"train.recompute": recompute})
    backbone = (network := corpus.bundle(config).network).backbone
    with executing(network, config.train, choose_hardware("cpu", "fp32")):
        copied = copy.deepcopy(backbone)
        copied(torch.randn(2, 3, 48, 48)).sum().backward()
    assert {parameter.grad is None for parameter in backbone.parameters()} == {True}
    assert {parameter.grad is None for parameter in copied.parameters()} == {False}


@pytest.mark.parametrize(
    ("jitter", "device"),
    [
        (jitter_each, "cpu"),
        (jitter_together, "cpu"),
        pytest.param(jitter_together, "cuda", marks=pytest.mark.gpu),
    ],
)
def test_jitter_equals_torchvisions(jitter, device):
    random = np.random.default_rng(0)
    images = torch.from_numpy(random.integers(256, size=(120, 3, 9, 9), dtype=np.uint8))
    images[:, :, 0], images[:, 1, 1], images[:, :, 2, 2] = images[:, :1, 0], images[:, 2, 1], 0
    jitters, expected = [draw_jitter(random) for _ in images], []
    for image, value in zip(images / 255, jitters, strict=True):
        for kind, amount in value:
            image = ADJUSTMENTS[kind](image, amount)
        expected.append(255 * image)
    found = jitter(images.to(device), jitters).cpu()
    torch.testing.assert_close(found, torch.stack(expected), rtol=0, atol=0.05)


def photograph(orientation=1):
    coarse = np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = orientation
    Image.fromarray(coarse).resize((803, 601) if orientation == 1 else (800, 600), 3).save(
        file, "JPEG", quality=95, exif=exif
    )
    return file.getvalue()


@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize("side", [48, 224])
def test_a_crop_decoded_at_reduced_size_shows_what_a_plain_one_does(orientation, side):
    config = ImagesConfig(resolution=side, train_transforms=("random_resized_crop", "normalize"))
    encoded = photograph(orientation)
    whole = Image.open(io.BytesIO(encoded)).rotate(-90 * (orientation == 6), expand=True)
    for seed in range(8):
        box = random_crop_box(*whole.size, 0.2, np.random.default_rng(seed))
        plain = np.asarray(whole.resize((side, side), Image.Resampling.BILINEAR, box), float)
        view = augment(encoded, config, np.random.default_rng(seed))
        assert np.abs(np.asarray(view.image) - plain).mean() < 2


def test_jitter_waits_for_the_device_only_where_the_order_cannot_matter(corpus):
    def finished(*names):
        config = ImagesConfig(
            resolution=32, train_transforms=("global_resize", *names, "normalize")
        )
        view = augment(photograph(), config, np.random.default_rng(0))
        images = finish(corpus.bundle().preprocessing, Pixels.of([view]), torch.device("cpu"))
        return bool(view.jitter), images

    (waits, late), (also_waits, early) = (
        finished("color_jitter"),
        finished("color_jitter", "center_crop"),
    )
    assert (waits, also_waits) == (True, False)
    torch.testing.assert_close(late, early, rtol=0, atol=0.01)
    assert (late - finished()[1]).abs().mean() > 0.1


def test_captions_that_share_an_image_equal_those_with_a_copy_each(corpus):
    network, feature_map = corpus.bundle().network, torch.randn(2, 64, 3, 3, requires_grad=True)
    captions = [[1, 5, 6, 7, 2], [1, 8, 2], [1, 9, 9, 2], [1, 4, 5, 2]]
    shared = loss_on(network, feature_map, captions[:3], captions[3:])
    copied = loss_on(network, feature_map[[0, 0, 0, 1]], *([caption] for caption in captions))
    torch.testing.assert_close(
        *((item, *torch.autograd.grad(item, feature_map)) for item in (shared, copied))
    )


def test_a_head_in_bf16_on_a_cpu_gives_the_loss_and_gradient_of_fp32(corpus):
    torch.manual_seed(0)
    config = tiny_config({"model.head.dropout": 0.0})
    network, feature_map = corpus.bundle(config).network, torch.randn(2, 64, 3, 3).requires_grad_()
    found = []
    for hardware in (choose_hardware("cpu", "bf16"), choose_hardware("cpu", "fp32")):
        with executing(network, config.train, hardware):
            with hardware.autocast():
                loss = loss_on(network, feature_map, [[1, 5, 6, 7, 2]], [[1, 8, 2]])
            found.append((loss, *torch.autograd.grad(loss, feature_map)))
    assert 0 < max(map(relative_error, *found)) < 0.03
