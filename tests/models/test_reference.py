"""Every reference case, through `capsight import` and the trainer's own step."""

import numpy as np
import pytest
import torch

import reference_cases
from capsight.cli.main import main
from capsight.config.loading import config_from_presets, file_overrides
from capsight.config.tokens import MASK
from capsight.inference.bundle import Bundle
from capsight.models.cuda_settings import cuda_kernels
from capsight.models.family import Annotation
from capsight.models.hardware import choose_hardware, to_device
from capsight.models.virtex.masked_lm import masked_targets
from capsight.training.optim.optimizer import Optimizer
from capsight.training.step import training_step
from reference_cases import CASES


def case_targets(inputs, objective):
    if "masked_positions" in inputs:
        shown = [dict.fromkeys(positions, MASK) for positions in inputs["masked_positions"]]
        return masked_targets(inputs["captions"], shown)
    pairs = zip(inputs.get("captions", [[]] * 4), inputs.get("labels", [[]] * 4), strict=True)
    return objective.targets([[Annotation(*pair, seed=[0])] for pair in pairs])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", CASES)
@cuda_kernels()
def test_equals_the_original(name, device, tmp_path):
    checkpoint, yaml = reference_cases.write_original(CASES[name], tmp_path)
    out, expected = tmp_path / "bundle", CASES[name]["expected"]
    assert main(["import", str(checkpoint), "--config", str(yaml), "--out", str(out)]) == 0
    hardware = choose_hardware(device, "fp32")
    network = Bundle.load(out).network.place(hardware.device)
    images = reference_cases.images().to(device)
    targets = to_device(case_targets(CASES[name]["inputs"], network.objective), hardware.device)

    with torch.no_grad():
        feature_map, pooled = network.backbone.extract_features(images)
        parts = {k: total.item() / targets.terms for k, total in network(images, targets).items()}
    features = pooled[:, :8].cpu()
    np.testing.assert_allclose(features, expected["pooled_features_first_8"], rtol=1e-4)
    assert parts == pytest.approx(expected["eval_loss_parts"], rel=1e-4)
    assert sum(parts.values()) == pytest.approx(expected["eval_loss"], rel=1e-4)
    if "next_token_log_probs" in expected:
        # One row of logits per real token: none is computed for padding.
        logits = network.objective.logits(network, feature_map, targets)[
            "captioning_forward"
        ].detach()
        true = logits.log_softmax(1).gather(1, targets.labels[0][:, None])[:, 0].cpu()
        np.testing.assert_allclose(true, np.concatenate(expected["next_token_log_probs"]), 1e-4)

    config = config_from_presets([], file_overrides(yaml))
    optimizer = Optimizer(network.train(), config.optimizer, config.train.steps, hardware)
    steps = [training_step(network, optimizer, [(images, targets)], hardware) for _ in range(12)]
    assert [s["loss"].item() for s in steps] == pytest.approx(expected["train_losses"], rel=2e-3)
    norm = steps[0]["gradient_norm"].item()
    assert norm == pytest.approx(expected["first_gradient_norm"], rel=2e-3)
