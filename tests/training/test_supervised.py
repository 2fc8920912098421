import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from capsight.config.loading import config_from_presets
from capsight.config.schema import StartConfig
from capsight.data.images import encode_pixels
from capsight.data.sampler import ExampleStream
from capsight.data.shards import Shards
from capsight.data.transforms.augmentation import augment
from capsight.data.transforms.preprocessing import stack_pixels
from capsight.errors import CapsightError
from capsight.inference.bundle import Bundle
from capsight.models.hardware import choose_hardware
from capsight.training.initial_weights import continue_from, with_per_pixel_statistics
from capsight.training.trainer import Job, train
from support import Curves

CPU = torch.device("cpu")
SHORT = {
    "model.backbone.depth": 8,
    "images.resolution": 16,
    "train": {"steps": 4, "batch_size": 6},
    "runtime.log_every": 1,
}


@pytest.fixture(scope="module")
def shards(corpus):
    return Shards(corpus.folder / "classes", "test")


def trained(shards, *changes, start=None, watch=None, device="cpu"):
    config = config_from_presets(["resnet20"], SHORT, *changes)
    bundle, curves = Bundle.untrained(config, None, shards.classes), Curves()
    if start:
        bundle = continue_from(start, bundle, config.start_from)
    job = Job.of(
        bundle,
        ExampleStream(shards, None, config.images, config.train),
        config.train,
        config.optimizer,
    )
    if watch:
        watch(bundle.network)
    optimizer = train(job, config.runtime, choose_hardware(device, "fp32"), [curves])
    return replace(bundle, optimizer_state=optimizer.state()), curves, job


@pytest.mark.parametrize(
    "sgd",
    [
        {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 1e-4},
        {"lr": 0.03, "momentum": 0.5, "nesterov": False, "dampening": 0.3, "weight_decay": 0.1},
    ],
)
def test_the_rate_and_all_else_reach_every_weight_as_in_plain_pytorch(shards, sgd):
    copies = []
    bundle, _, job = trained(
        shards, {"optimizer": sgd}, watch=lambda n: copies.append(copy.deepcopy(n))
    )
    (plain,) = copies
    optimizer = torch.optim.SGD(plain.parameters(), **sgd)
    for step in range(4):
        ((pixels, _, rows),) = job.source(step)
        pooled = plain.backbone(job.source.on_device(pixels, CPU)).mean(dim=(2, 3))
        labels = torch.tensor([shards.value(row, "labels")[0] for row in rows])
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(plain.textual.output(pooled), labels).backward()
        optimizer.step()
    torch.testing.assert_close(
        bundle.network.state_dict(), plain.state_dict(), atol=1e-4, rtol=1e-3
    )


@pytest.mark.parametrize(
    ("schedule", "by_epoch"),
    [
        ({"drop_epochs": [1, 3]}, [0.1, 0.01, 0.01, 0.001]),
        ({"drop_every_epochs": 2, "gamma": 0.5}, [0.1, 0.1, 0.05, 0.05]),
        ({"warmup_epochs": 2, "max_lr": 0.5, "drop_epochs": [3]}, [0.1, 0.3, 0.5, 0.05]),
    ],
)
def test_schedules_in_epochs(shards, schedule, by_epoch):
    _, curves, _ = trained(
        shards, {"train": {"epochs": 4, "batch_size": 15}, "optimizer.schedule": schedule}
    )
    assert (len(curves["lr/head"]), curves["train/epoch"][8]) == (8, 4)
    for part in ("backbone", "head"):
        assert [curves[f"lr/{part}"][step] for step in (1, 3, 5, 7)] == pytest.approx(by_epoch)


def test_a_double_rate_doubles_the_first_update(shards):
    def bias(changes):
        return trained(shards, {"train.steps": 1}, changes)[0].network.textual.output.bias

    start = bias({"optimizer.lr": 0})
    torch.testing.assert_close(
        bias({"optimizer.double_rate": ".*bias"}) - start, 2 * (bias({}) - start)
    )


@pytest.mark.parametrize(
    "optimizer", [{}, {"name": "adamw", "lookahead": {"enabled": True, "steps": 3}}]
)
def test_a_snapshot_with_its_optimiser_goes_on_as_if_unbroken(shards, tmp_path, optimizer):
    recipe = {"optimizer": optimizer} if optimizer else {}
    whole, _, _ = trained(shards, recipe)
    trained(shards, recipe, {"train.steps": 2})[0].save(tmp_path)
    start, on = Bundle.load(tmp_path), {"start_from": {"path": "x", "optimizer": True}}
    resumed, curves, _ = trained(shards, recipe, on, start=start)
    assert list(curves["train/loss"]) == [3, 4]
    torch.testing.assert_close(
        resumed.network.state_dict(), whole.network.state_dict(), rtol=0, atol=0
    )

    _, afresh, _ = trained(shards, recipe, {"start_from.path": "x"}, start=start)
    assert list(afresh["train/loss"]) == [1, 2, 3, 4]
    for change, message in [
        ({"train.steps": 2}, "is at step 2"),
        ({"optimizer.lookahead.enabled": not optimizer}, "does not fit this optimiser"),
    ]:
        with pytest.raises(CapsightError, match=message):
            trained(shards, recipe, on, change, start=start)
    with pytest.raises(CapsightError, match="holds no optimiser state"):
        continue_from(
            replace(start, optimizer_state=None), whole, StartConfig(path="x", optimizer=True)
        )


def test_recomputing_stores_less_and_changes_nothing(shards):
    def run(recompute):
        stored = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: stored.append(t.numel()) or t, lambda t: t
        ):
            return trained(shards, {"train.recompute": recompute})[0].network.state_dict(), sum(
                stored
            )

    (plain, more), (recomputed, less) = run(False), run(True)
    torch.testing.assert_close(recomputed, plain, rtol=0, atol=0)
    assert less < more / 2


@pytest.mark.parametrize(
    ("device", "backend"),
    [
        ("cpu", "aot_eager"),  # The same graph, without a minute in the C++ compiler.
        pytest.param("cpu", None, marks=pytest.mark.slow),
        pytest.param("cuda", None, marks=pytest.mark.gpu(real=True)),
    ],
)
def test_a_compiled_backbone_trains_alike(shards, device, backend):
    small = {"model.backbone.name": "narrow_resnet8", "images.resolution": 32, "train.steps": 2}
    both = {"train": {"compile": True, "recompute": True}}
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    with torch.compiler.set_stance(force_backend=backend):
        plain, compiled = (trained(shards, small, c, device=device)[0].network for c in ({}, both))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] >= 1
    torch.testing.assert_close(compiled.state_dict(), plain.state_dict(), atol=2e-3, rtol=1e-2)


def test_bigdls_pixels_and_view():
    preprocessing = Bundle.blank(
        config_from_presets(["resnet50_imagenet"], {"model.backbone.depth": 18}), 2
    ).preprocessing
    image = Image.new("RGB", (256, 256), "white")
    image.paste((10, 20, 30), (16, 16, 240, 240))
    values = preprocessing.normalize(stack_pixels([preprocessing.resize(image)]), CPU)
    expected = torch.tensor([30 - 104, 20 - 117, 10 - 123]) / 128
    torch.testing.assert_close(values[0], expected[:, None, None].expand(3, 224, 224))


def test_per_pixel_statistics_standardise_the_training_set_and_are_stored(shards, tmp_path):
    blank = Bundle.blank(config_from_presets(["resnet20"], SHORT), 5)
    with_per_pixel_statistics(blank, shards).save(tmp_path)
    preprocessing = Bundle.load(tmp_path).preprocessing
    pixels = stack_pixels([preprocessing.resize(shards.image(row)) for row in range(len(shards))])
    std, mean = torch.std_mean(preprocessing.normalize(pixels, CPU), dim=0, correction=0)
    varies = pixels.float().std(dim=0).permute(2, 0, 1) > 2
    assert max(mean.abs().max(), (std[varies] - 1).abs().max()) < 1e-3


def test_a_padded_crop_shifts_by_up_to_the_padding():
    change = {"images": {"train_transforms": ["padded_crop", "normalize"], "crop_padding": 2}}
    config, image = config_from_presets(["resnet20"], change).images, Image.new("RGB", (32, 32))
    image.putpixel((16, 16), (255, 0, 0))
    encoded = encode_pixels(np.asarray(image))
    views = (augment(encoded, config, np.random.default_rng(seed))[0] for seed in range(300))
    assert {view.getbbox()[:2] for view in views} == {
        (x, y) for x in range(14, 19) for y in range(14, 19)
    }
