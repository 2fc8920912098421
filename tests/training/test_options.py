import pytest
import torch

from capsight.config.schema import StartConfig
from capsight.errors import CapsightError
from capsight.models.backbones.base import PixelStatistics
from capsight.training.initial_weights import continue_from
from support import Curves, tiny_config


def visits(corpus, overrides, count=300):
    stream = corpus.stream(
        tiny_config({"images.train_transforms": ["global_resize", "normalize"]} | overrides)
    )
    return {(e.row, tuple(e.captions[0])) for e in map(stream.example, range(count))}


def test_single_caption_fixes_one_caption_per_image(corpus):
    single = {"train.single_caption": True}
    seen = visits(corpus, single)
    assert len(seen) == 48 < len(visits(corpus, {}))
    assert seen == visits(corpus, single, count=48)
    assert seen != visits(corpus, single | {"train.seed": 1})


def test_a_percentage_is_stable_under_the_seed_and_nested(corpus):
    def rows(percentage, seed=0):
        return {
            row for row, _ in visits(corpus, {"train.percentage": percentage, "train.seed": seed})
        }

    assert (len(rows(25)), len(rows(50)), len(rows(0.1))) == (12, 24, 1)
    assert rows(25) < rows(50)
    assert rows(25) != rows(25, seed=1)


def test_a_frozen_backbone_does_not_move_nor_does_its_batch_norm(corpus):
    trained, _ = corpus.train({"model.backbone.frozen": True})
    start = corpus.bundle().network
    torch.testing.assert_close(
        trained.network.backbone.state_dict(), start.backbone.state_dict(), rtol=0, atol=0
    )
    assert not torch.equal(trained.network.textual.output.weight, start.textual.output.weight)


@pytest.mark.parametrize(
    "backbone", ["blind", "timm/test_vit", "timm/test_convnext", "squeezenet1_1"]
)
def test_other_backbones_train(corpus, backbone):
    _, curves = corpus.train({"model.backbone.name": backbone, "optimizer.backbone_lr": 1e-4})
    assert curves["train/loss"][6] < 0.8 * curves["train/loss"][1]


@pytest.mark.parametrize(
    "change",
    [
        {"optimizer.name": "sgd"},
        {"optimizer.beta2": 0.5},
        {"optimizer.clip_norm": 0.01},
        {"optimizer.lookahead.enabled": False},
        {"optimizer.lookahead.alpha": 0.9},
        {"optimizer.no_decay": ".*"},
        {"optimizer.schedule": {"name": "multistep", "milestones": [2]}},
        {"train.micro_batch_size": 4},
        {"model.label_smoothing": 0.1},
    ],
    ids=str,
)
def test_each_setting_takes_effect(corpus, change):
    plain, changed = (corpus.train(o)[0].network.textual.output.weight for o in ({}, change))
    assert not torch.equal(plain, changed)


@pytest.mark.parametrize("deterministic", [True, False])
def test_the_determinism_flags_reach_cudnn_for_the_training_alone(
    corpus, monkeypatch, deterministic
):
    cudnn, seen = torch.backends.cudnn, []
    monkeypatch.setattr(
        Curves, "log", lambda *_: seen.append((cudnn.deterministic, cudnn.benchmark))
    )
    before = cudnn.deterministic, cudnn.benchmark
    # A task that trains has flags of its own, which must not outlast it.
    tuning = {
        "kind": "finetune",
        "data": str(corpus.folder / "classes"),
        "epochs": 1,
        "batch_size": 8,
    }
    checks = {"every": 1, "tasks.tuned": tuning}
    corpus.train({"train": {"deterministic": deterministic, "steps": 2, "checks": checks}})
    assert set(seen) == {(deterministic, not deterministic)}
    assert (cudnn.deterministic, cudnn.benchmark) == before


def test_a_run_starts_from_a_bundle_whole_or_from_its_backbone(corpus):
    earlier = corpus.train()[0].normalizing(PixelStatistics((0.5,) * 3, (0.25,) * 3))
    whole = continue_from(earlier, corpus.bundle(), StartConfig(path="there"))
    torch.testing.assert_close(whole.network.state_dict(), earlier.network.state_dict())
    assert whole.preprocessing.std == (0.25,) * 3

    other_head = corpus.bundle(tiny_config({"model.objective": "captioning"}))
    with pytest.raises(CapsightError, match="extra: backward_textual"):
        continue_from(earlier, other_head, StartConfig(path="there"))
    part = continue_from(earlier, other_head, StartConfig(path="there", backbone_only=True))
    torch.testing.assert_close(
        part.network.backbone.state_dict(), earlier.network.backbone.state_dict()
    )
    with pytest.raises(
        CapsightError, match=r"model\.head\.heads is 4, but there was trained with 8"
    ):
        continue_from(
            earlier, corpus.bundle(tiny_config({"model.head.heads": 4})), StartConfig(path="there")
        )
