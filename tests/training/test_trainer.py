import pytest
import torch

from capsight.data.transforms.augmentation import finish
from capsight.errors import CapsightError
from capsight.models.hardware import choose_hardware
from capsight.training.loading.batches import TrainingBatches
from capsight.training.loading.data_loader import prefetch
from capsight.training.optim.optimizer import Optimizer
from capsight.training.step import training_step
from support import tiny_config

CPU = torch.device("cpu")


def test_runtime_settings_cannot_change_the_weights(corpus):
    dropout = {"model.head.dropout": 0.3}
    first, _ = corpus.train(dropout)
    runtime = {"workers": 2, "log_every": 1, "validate_every": 1, "eval_batch_size": 3}
    second, _ = corpus.train(dropout | {"runtime": runtime})
    torch.testing.assert_close(
        first.network.state_dict(), second.network.state_dict(), rtol=0, atol=0
    )


@pytest.mark.parametrize(
    ("device", "precision"),
    [
        ("cpu", "fp32"),
        ("cpu", "bf16"),
        *(pytest.param("cuda", p, marks=pytest.mark.gpu) for p in ("auto", "fp32", "fp16")),
    ],
)
def test_training_lowers_the_validation_loss(corpus, device, precision):
    settings = {"runtime.device": device, "train.precision": precision, "train.steps": 15}
    _, curves = corpus.train(settings)
    assert list(curves["train/loss"]) == [1, 2, 4, 6, 8, 10, 12, 14, 15]
    assert curves["val/loss"][15] < 0.8 * curves["val/loss"][3]


def test_any_split_of_a_batch_gives_the_same_update(corpus):
    def step(micro_batch_size):
        config = tiny_config({"train.micro_batch_size": micro_batch_size})
        bundle, hardware = corpus.bundle(config), choose_hardware("cpu", "fp32")
        batch = TrainingBatches(bundle, corpus.stream(config), config.train)(0)
        assert {part.inputs.values.dtype for part in batch} == {torch.uint8}
        passes = [(finish(bundle.preprocessing, pixels, CPU), t) for pixels, t, _ in batch]
        # In eval mode, because batch norm does see the split.
        optimizer = Optimizer(bundle.network.eval(), config.optimizer, 6, hardware)
        return len(passes), training_step(bundle.network, optimizer, passes, hardware)

    (one, whole), (three, split) = step(8), step(3)
    assert (one, three) == (1, 3)
    torch.testing.assert_close(whole, split)


def test_a_diverging_run_stops_with_advice(corpus):
    with pytest.raises(CapsightError, match=r"diverged.* at step \d.*optimizer\.lr"):
        corpus.train({"optimizer.lr": 1e30})


def refuse(index):
    raise CapsightError("a plain message")


def test_an_error_in_a_worker_arrives_as_it_was_raised():
    with pytest.raises(CapsightError, match=r"^a plain message$"):
        list(prefetch(refuse, range(2), 1, CPU))
