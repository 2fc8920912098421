"""One training step on the device: equal to the CPU's, in the right dtypes, and with no wait."""

from contextlib import contextmanager

import pytest
import torch

from capsight.config.loading import config_from_presets
from capsight.data.sampler import ExampleStream
from capsight.inference.bundle import Bundle
from capsight.models.hardware import choose_hardware
from capsight.models.network import Network
from capsight.plugins import OBJECTIVES
from capsight.training.execution import executing
from capsight.training.loading.transfers import Transfers
from capsight.training.step import training_step
from capsight.training.trainer import Job, optimizer_for
from support import tiny_config

pytestmark = pytest.mark.gpu
AUGMENTED = ["random_resized_crop", "horizontal_flip", "color_jitter", "normalize"]
ACCUMULATED = {"train.micro_batch_size": 4, "images.train_transforms": AUGMENTED}
# A published language model needs transformers, and is tested beside its family.
FROM_SCRATCH = [name for name in OBJECTIVES.built_in if not OBJECTIVES.load(name).language_model]
CASES = {name: {"model.objective": name} for name in FROM_SCRATCH} | {
    "sigmoid": {"model.objective": "contrastive", "model.contrastive.loss": "sigmoid"},
    "recipe": {
        "optimizer": {"name": "muon", "average_decay": 0.9},
        "train": {"captions_per_image": "all", "token_term": 0.5, "parallel_share": 0.3},
        "train.loss_chunk_size": 64,
        "train.recompute": True,
    },
}
BASELINES = {
    "resnet20": {"model.backbone.depth": 8, "images.statistics": "imagenet"},
    "resnet50_imagenet": {
        "model.backbone.depth": 18,
        "images": {"resolution": 32, "resize_to": 36},
    },
    "vgg": {"model.classifier.dropout": 0.0},
}


@contextmanager
def without_waits():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def job_for(corpus, name):
    if name in BASELINES:
        config = config_from_presets([name], BASELINES[name], {"train.batch_size": 4})
    else:
        config = tiny_config(ACCUMULATED, CASES[name])
    if OBJECTIVES.load(config.model.objective).uses_labels:
        images = corpus.shards("train", "classes")
        bundle = Bundle.untrained(config, None, images.classes)
        stream = ExampleStream(images, None, config.images, config.train)
    else:
        bundle, stream = corpus.bundle(config), corpus.stream(config)
    for module in bundle.network.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0  # The devices draw other masks.
    return config, Job.of(bundle, stream, config.train, config.optimizer)


def stepped(corpus, name, device, precision):
    """The step's metrics, and the dtypes that its layers gave."""
    (config, job), hardware, dtypes = (
        job_for(corpus, name),
        choose_hardware(device, precision),
        set(),
    )
    network = job.network.place(hardware.device).train()
    for layer in network.modules():
        if isinstance(layer, torch.nn.Conv2d | torch.nn.Linear):
            layer.register_forward_hook(lambda _, __, output: dtypes.add(output.dtype))
    optimizer, batch = optimizer_for(job, config.runtime, hardware), job.source(0)
    untimed = config.train.model_copy(update={"cudnn_benchmark": False})  # Timing kernels waits.
    with executing(network, untimed, hardware), without_waits():
        moved = Transfers(job.source, hardware.device)(batch)
        metrics = training_step(network, optimizer, moved, hardware)
    assert {item.dtype for item in metrics.values()} == {torch.float}
    assert {item.device.type for item in network.state_dict().values()} == {device}
    return {key: value.item() for key, value in metrics.items()}, dtypes


@pytest.mark.parametrize("name", [*CASES, *BASELINES])
def test_a_step_equals_the_cpus_and_never_waits(corpus, name):
    expected, _ = stepped(corpus, name, "cpu", "fp32")
    assert stepped(corpus, name, "cuda", "fp32") == (
        pytest.approx(expected, rel=5e-3),
        {torch.float},
    )
    found, dtypes = stepped(corpus, name, "cuda", "bf16")
    assert found["loss"] == pytest.approx(expected["loss"], rel=0.05)
    # A tagger's head stays in fp32.
    assert dtypes == {torch.bfloat16, torch.float if name == "tagging" else torch.bfloat16}


def test_fp16_scales_its_loss_without_a_wait(corpus):
    expected, _ = stepped(corpus, "bicaptioning", "cpu", "fp32")
    found, dtypes = stepped(corpus, "bicaptioning", "cuda", "fp16")
    assert (found["loss"], dtypes) == (pytest.approx(expected["loss"], rel=0.01), {torch.half})


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda maps: maps + torch.zeros(maps.shape), "same device"),
        (lambda maps: maps * maps.max().item(), "synchroniz"),
        (lambda maps: maps + maps[maps > 0].mean(), "synchroniz"),
        (lambda maps: maps + torch.ones(maps.shape).to(maps.device), "synchroniz"),
        (lambda maps: maps.clone().lerp_(maps.float(), 0.5), "dtype"),
    ],
    ids=["a tensor left on the host", "item", "a mask", "a blocking copy", "fp32 under autocast"],
)
def test_a_planted_mistake_fails_those_tests(corpus, monkeypatch, mistake, message):
    monkeypatch.setattr(Network, "on_grid", lambda _, maps: mistake(maps) if maps.is_cuda else maps)
    with pytest.raises(RuntimeError, match=message):
        stepped(corpus, "captioning", "cuda", "bf16")
