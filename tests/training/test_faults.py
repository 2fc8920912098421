import multiprocessing
import resource

import pytest
import torch

from attempts import EVENTFUL, Run
from capsight.errors import CapsightError, ResourceError, TransientError
from capsight.models.network import Network
from capsight.training.loading.batches import TrainingBatches
from support import tiny_config


@pytest.fixture
def run(corpus, tmp_path):
    return Run.on(corpus, tmp_path)


def test_a_disk_that_fills_leaves_the_last_good_checkpoint(run):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill(line):
        if line.startswith("step 8/"):
            while run.saved_steps()[:1] != [6]:
                pass  # It is written in the background.
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, before[1]))

    try:
        with pytest.raises(ResourceError, match=r"step-0+9: .*step 6 is kept. Free some disk"):
            run.attempt(on_report=fill)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert len(list(run.state.checkpoints.iterdir())) == 2
    assert "Resuming from step 6," in run.attempt()


@pytest.mark.parametrize(
    ("spoil", "name"),
    [
        (lambda loss: loss * torch.nan, "loss"),
        (lambda loss: loss + (loss - loss.detach()).sqrt(), "gradient_norm"),
    ],
    ids=["loss", "gradient"],
)
def test_a_step_that_is_not_finite_is_named_with_its_samples(run, corpus, monkeypatch, spoil, name):
    plain, steps = Network.forward, iter(range(1, 99))

    def forward(*arguments):
        is_spoilt = next(steps) == 9
        return {
            part: spoil(value) if is_spoilt else value for part, value in plain(*arguments).items()
        }

    monkeypatch.setattr(Network, "forward", forward)
    with pytest.raises(CapsightError, match=rf"train/{name} is (nan|inf) at step 9,") as caught:
        run.attempt()
    config = tiny_config(EVENTFUL)
    (batch,) = TrainingBatches(corpus.bundle(config), corpus.stream(config), config.train)(8)
    names = [corpus.shards("train").value(row, "key") for row in batch.rows]
    assert f"holds {', '.join(names[:8])} and 2 more" in str(caught.value)
    assert (run.state.folder / "diverged.txt").read_text().splitlines() == names
    assert (run.saved_steps(), run.state.model.exists()) == ([6, 3], False)


def test_a_loader_worker_that_dies_fails_the_run(run):
    others = set(multiprocessing.active_children())

    def kill_a_worker(line):
        if line.startswith("step 4/"):
            (set(multiprocessing.active_children()) - others).pop().kill()

    with pytest.raises(TransientError, match=r"A loader worker died.*runtime\.workers"):
        run.attempt({"runtime.workers": 2, "train.steps": 10**6}, on_report=kill_a_worker)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("in_training", "setting"),
    [(True, "train.micro_batch_size"), (False, "runtime.eval_batch_size")],
)
def test_out_of_memory_names_the_setting(run, monkeypatch, device, in_training, setting):
    plain = Network.features

    def features(network, *arguments):
        if network.training == in_training:
            torch.empty(2**50, device=device)
        return plain(network, *arguments)

    monkeypatch.setattr(Network, "features", features)
    with pytest.raises(ResourceError, match=f"^Out of memory. Lower {setting}"):
        run.attempt({"runtime.device": device})
