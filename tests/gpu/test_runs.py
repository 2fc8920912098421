"""Whole runs and their evaluation on the device."""

import pytest
import torch

from attempts import Run
from capsight.errors import ResourceError
from capsight.inference.bundle import Bundle
from capsight.inference.predictor import PredictionRequest, Predictor
from capsight.models.network import Network
from capsight.tracking.event_log import EventLog
from support import evaluated, tiny_config

pytestmark = pytest.mark.gpu
ON_GPU = {"runtime": {"device": "cuda", "workers": 0, "validate_every": 99}, "train.steps": 5}


def test_a_deterministic_run_resumes_bit_for_bit_and_logs_its_utilisation(corpus, tmp_path):
    exact = ON_GPU | {"train.deterministic": True, "train.precision": "bf16"}
    exact |= {"runtime.peak_tflops": 1, "images.decode_on_device": True}
    whole, broken = (Run.on(corpus, tmp_path, name, exact) for name in ("whole", "broken"))
    whole.attempt()
    broken.crash("step 4/")
    assert "Resuming from step 3," in broken.attempt()
    torch.testing.assert_close(broken.tensors(), whole.tensors(), rtol=0, atol=0)
    last = EventLog(whole.state.event_log).record().curves["train"][-1]
    assert 0 < last["data_wait_share"] < 1
    # About 12 million multiplications for each image, and twice as many again backwards.
    assert 3e7 < 1e12 * last["mfu"] / last["images_per_second"] < 3e8


@pytest.mark.parametrize(
    "task",
    [
        {"kind": "captions", "decoding": {"max_steps": 6}},
        {"kind": "captions", "decoding": {"max_steps": 6, "name": "nucleus_sampling"}},
        {"kind": "retrieval"},
        {"kind": "linear_probe", "l2_grid": [1.0], "untrained": False},
        {"kind": "knn"},
    ],
    ids=["beam search", "sampling", "retrieval", "probe", "knn"],
)
def test_a_score_equals_the_cpus(corpus, tmp_path, task):
    data = corpus.folder / ("labelled" if task["kind"] in ("linear_probe", "knn") else "prepared")
    cpu, gpu = (
        evaluated(
            corpus.bundle(),
            task | {"data": data},
            tmp_path / item,
            {"runtime.device": item, "runtime.workers": 0},
        )
        for item in ("cpu", "cuda")
    )
    assert gpu == pytest.approx(cpu, abs=1e-3 if "loss" in cpu else 0.11)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_frozen_tower_in_half_precision_gives_the_cpus_embeddings(corpus, monkeypatch, precision):
    bundle = corpus.bundle(tiny_config({"model.backbone.frozen": True}))
    files = sorted((corpus.folder / "captioned").rglob("*.png"))[:8]

    def embedded(predictor):
        rows = predictor.rows(files, PredictionRequest())
        return torch.stack([torch.from_numpy(row["embedding"]) for row in rows])

    exact = embedded(Predictor(bundle, "cpu"))
    monkeypatch.setenv("CAPSIGHT_TOWER_PRECISION", precision)
    half = embedded(predictor := Predictor(bundle, "cuda"))
    assert str(predictor.encoder).startswith(f"{precision} on ")
    assert torch.cosine_similarity(half, exact).min() > 0.999
    assert not torch.equal(half, exact)


@pytest.fixture
def small_memory(monkeypatch):
    """Gives the sizes of the passes. More than three images run out of memory."""
    plain, sizes = Network.forward, []

    def forward(network, images, targets):
        sizes.append(len(images))
        if len(images) > 3:
            torch.empty(2**50, device=images.device)
        return plain(network, images, targets)

    monkeypatch.setattr(Network, "forward", forward)
    return sizes


def test_out_of_memory_names_the_setting(corpus, tmp_path, small_memory):
    with pytest.raises(ResourceError, match=r"^Out of memory. Lower train.micro_batch_size"):
        Run.on(corpus, tmp_path, "run", ON_GPU).attempt()


def test_a_trial_finds_the_micro_batch_once_and_leaves_no_trace(corpus, tmp_path, small_memory):
    short = ON_GPU | {"train.steps": 1, "train.deterministic": True}
    found, given = (
        Run.on(corpus, tmp_path, str(size), short | {"train.micro_batch_size": size})
        for size in ("auto", 3)
    )
    assert "Micro-batches of 3 images" in found.attempt()
    assert small_memory == [10, 5, 3, 3, 3, 3, 2, 2]
    given.attempt()
    torch.testing.assert_close(found.tensors(), given.tensors(), rtol=0, atol=0)
    small_memory.clear()
    assert "Micro-batches of 3 images" in found.attempt()
    assert small_memory == []


@pytest.mark.gpu(real=True)
def test_cuda_graphs_train_as_plain_torch_does(corpus, tmp_path):
    plain = ON_GPU | {"model.head.dropout": 0.0, "optimizer.name": "sgd", "train.steps": 8}
    replayed = {"train.compile": "all", "train.cuda_graphs": True}
    runs = [
        Run.on(corpus, tmp_path, name, plain | value)
        for name, value in (("a", {}), ("b", replayed))
    ]
    for run in runs:
        run.attempt()
    weights = (Bundle.load(run.state.model).network.state_dict() for run in runs)
    torch.testing.assert_close(*weights, rtol=1e-2, atol=2e-3)
