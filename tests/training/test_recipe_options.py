import math

import pytest
import torch
from torch.nn import Conv2d, Linear

from capsight.config.sections.optimizer import OptimizerConfig
from capsight.config.tokens import MASK
from capsight.errors import CapsightError
from capsight.models.backbones.base import Features
from capsight.models.family import Annotation
from capsight.models.hardware import choose_hardware
from capsight.models.virtex.captioning import inverse_frequencies, token_bags
from capsight.training.loading.batches import TrainingBatches
from capsight.training.optim.ema import EMA
from capsight.training.optim.muon import Muon, hidden_weights
from capsight.training.optim.optimizer import Optimizer
from support import targets_of, tiny_config, validation_loss


def batches(corpus, overrides, steps=1):
    config = tiny_config(overrides)
    build = TrainingBatches(corpus.bundle(config), corpus.stream(config), config.train)
    return [build(step)[0] for step in range(steps)]


@pytest.mark.parametrize("wanted", [2, "all"])
def test_an_image_brings_several_of_its_captions_each_once(corpus, wanted):
    fixed = {"images.train_transforms": ["global_resize", "normalize"]}
    stream = corpus.stream(tiny_config(fixed | {"train.captions_per_image": wanted}))
    examples = list(map(stream.example, range(20)))
    assert max(len(example.captions) for example in examples) > 1
    for example in examples:
        found = corpus.shards("train", "tokens").value(example.row, "tokens")
        assert len(example.captions) == (len(found) if wanted == "all" else min(2, len(found)))
        assert all(example.captions.count(c) <= found.count(c) for c in example.captions)


def test_the_resolution_rises_in_even_stages(corpus):
    rising = {"images": {"start_resolution": 16, "rise_share": 0.5}, "train.steps": 8}
    sides = [batch.inputs.values.shape[1] for batch in batches(corpus, rising, 8)]
    assert sides == [16, 16, 32, 32, 48, 48, 48, 48]


def test_parallel_prediction_hides_whole_captions_and_keeps_their_labels(corpus):
    size = {"train": {"batch_size": 400, "micro_batch_size": 400}}
    (plain,), (hidden,) = (batches(corpus, size | {"train.parallel_share": s}) for s in (0.0, 0.25))
    grid = hidden.targets.layout.captions
    masks = grid.padded((hidden.targets.inputs == MASK).T.float()).sum(dim=1)
    shares = masks / grid.is_real.sum(dim=1, keepdim=True)
    assert set(shares.flatten().tolist()) == {0, 1}
    assert shares.mean().item() == pytest.approx(0.25, abs=0.06)
    assert torch.equal(plain.targets.labels, hidden.targets.labels)


def test_the_token_term_is_a_cross_entropy_that_favours_rare_tokens(corpus):
    captions = [[1, 4, 5, 6, 2], [1, 4, 5, 2], [1, 4, 2]]
    rarity = inverse_frequencies(captions, 90)
    assert rarity[[1, 4, 5, 6]] == pytest.approx([0, 0, math.log(4 / 3), math.log(2)])
    network, feature_map = corpus.bundle().network, torch.randn(1, 64, 2, 2)
    bags = token_bags([[Annotation(captions[0], [], (0,))]], rarity, 0.5)
    targets = targets_of(network, captions[:1])._replace(bags=bags)
    wanted = torch.zeros(90)
    wanted[5:7] = torch.from_numpy(rarity[5:7] / rarity[5:7].sum())
    logits = network.textual.project(feature_map).mean(dim=1)[0] @ network.textual.output.weight.T
    found = network.loss_sums(Features.averaged(feature_map), targets)["tokens"] / targets.terms
    torch.testing.assert_close(found, 0.5 * torch.nn.functional.cross_entropy(logits, wanted))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_muon_equals_torchs_on_a_matrix_and_adamw_on_the_rest(dtype):
    torch.manual_seed(0)
    start = [torch.randn(8, 3, 3, 4).permute(0, 3, 1, 2), torch.randn(8)]
    ours = [item.clone().requires_grad_() for item in start]
    theirs = [item.clone().requires_grad_() for item in (start[0].flatten(1), start[1])]
    rates = {"lr": 0.1, "weight_decay": 0.2}
    optimizers = [
        Muon([{"params": ours, **rates}], {ours[0]}, (0.9, 0.999), dtype),
        torch.optim.Muon(theirs[:1], adjust_lr_fn="match_rms_adamw", **rates),
        torch.optim.AdamW(theirs[1:], **rates),
    ]
    for _ in range(3):
        for value, other in zip(ours, theirs, strict=True):
            value.grad = torch.randn_like(value)
            other.grad = value.grad.reshape(other.shape).clone()
        for optimizer in optimizers:
            optimizer.step()
    # torch's iterates in bf16.
    torch.testing.assert_close(ours[0].flatten(1), theirs[0], rtol=0, atol=0.005)
    torch.testing.assert_close(ours[1], theirs[1])


def test_muon_leaves_the_first_and_last_layers_to_adamw(corpus):
    network = corpus.bundle().network
    hidden = hidden_weights(network)
    left = [
        name
        for name, value in network.named_parameters()
        if value.dim() > 1 and value not in hidden
    ]
    embeddings = [f"textual.embedding.{name}.weight" for name in ("words", "positions")]
    assert left == ["visual.cnn.conv1.weight", *embeddings]


def test_muon_leaves_matrices_beyond_its_largest_side_to_adamw():
    layers = [Conv2d(4, 8, 3), Conv2d(4, 9, 3), Conv2d(8, 90, 1), Linear(9, 90), Linear(90, 8)]
    network = torch.nn.Sequential(*layers)
    config = OptimizerConfig(name="muon", muon_max_side=8, lookahead={"enabled": False})
    optimizer = Optimizer(network, config, 10, choose_hardware(precision="fp32"))
    optimizer.backward(sum(parameter.sum() for parameter in network.parameters()))
    optimizer.update()
    by_muon = {key for key in optimizer.state() if key.startswith("momentum_buffer/")}
    assert by_muon == {f"momentum_buffer/{number}.weight" for number in (0, 2, 4)}
    assert {"exp_avg/1.weight", "exp_avg/3.weight"} < optimizer.state().keys()


def test_the_average_is_exponential_and_lends_itself_to_a_check():
    layer = torch.nn.BatchNorm1d(1)
    average = EMA(layer, 0.15)
    for step, value in enumerate((11.0, 20.0), start=1):
        layer.running_var.fill_(value)
        average.after_update(step)
    with average.applied():
        assert layer.running_var.item() == pytest.approx(0.15 * (0.1 * 1 + 0.9 * 11) + 0.85 * 20)
    assert layer.running_var.item() == 20


def test_the_average_is_what_is_validated_and_kept_but_not_what_is_trained(corpus):
    (_, plain), (bundle, averaged) = (
        corpus.train({"optimizer.average_decay": d}) for d in (None, 0.9)
    )
    assert averaged["train/loss"] == plain["train/loss"]
    assert averaged["val/loss"][6] != plain["val/loss"][6]
    assert validation_loss(bundle, corpus.folder / "prepared") == pytest.approx(
        averaged["val/loss"][6]
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.objective": "masked_lm", "train.token_term": 1}, "does not use train.token_term"),
        ({"train": {"single_caption": True, "captions_per_image": "all"}}, "allows one caption"),
        ({"images.start_resolution": 48}, "must be below resolution"),
    ],
)
def test_an_option_that_could_have_no_effect_is_refused(overrides, message):
    with pytest.raises(CapsightError, match=message):
        tiny_config(overrides)


def test_validation_leaves_the_ema_and_lookahead_on_the_live_weights(corpus):
    # RepViT has depthwise 1x1 kernels, which torch copies whenever it is asked for channels-last.
    settings = {
        "model.backbone.name": "timm/repvit_m0_9",
        "images.resolution": 32,
        "train.steps": 4,
    }
    settings |= {"optimizer.average_decay": 0.9, "optimizer.lookahead.steps": 2}
    seldom, often = (corpus.train(settings | {"runtime.validate_every": n})[0] for n in (9, 1))
    torch.testing.assert_close(
        often.network.state_dict(), seldom.network.state_dict(), rtol=0, atol=0
    )
