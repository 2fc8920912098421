"""Each format, read by its real consumer where that installs."""

import json
import pickle
import re

import numpy as np
import onnxruntime
import pytest
import timm
import torch
import torchvision

import capsight
import reference_cases
from capsight.cli.main import main
from capsight.config.params_writer import render_params
from capsight.config.schema import Config
from capsight.inference.bundle_header import read_header
from reference_cases import CASES
from support import tiny_config


def imported(name, folder):
    checkpoint, yaml = reference_cases.write_original(CASES[name], folder)
    flags = [
        "--config",
        str(yaml),
        "--set",
        "images.resolution=96",
        "--out",
        str(folder / "bundle"),
    ]
    assert main(["import", str(checkpoint), *flags]) == 0
    return folder / "bundle"


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    return imported("bicaptioning", tmp_path_factory.mktemp("resnet"))


def export(bundle, format_name, path):
    assert main(["export", str(bundle), "--format", format_name, "--out", str(path)]) == 0
    return path


@torch.no_grad()
def test_torchvision_and_timm_give_the_originals_features(resnet, tmp_path):
    state = torch.load(export(resnet, "torchvision", tmp_path / "out.pth"), weights_only=True)
    plain = torchvision.models.resnet18()
    plain.fc = torch.nn.Identity()
    for consumer in (plain, timm.create_model("resnet18", num_classes=0)):
        consumer.load_state_dict(state)
        features = consumer.eval()(reference_cases.images())[:, :8]
        expected = CASES["bicaptioning"]["expected"]["pooled_features_first_8"]
        np.testing.assert_allclose(features, expected, atol=1e-4)


@pytest.mark.parametrize("backbone", ["resnet", "narrow_resnet8", "timm/test_vit"])
@torch.no_grad()
def test_onnxruntime_agrees_at_any_batch_size(backbone, resnet, corpus, tmp_path):
    bundle = resnet
    if backbone != "resnet":
        bundle = tmp_path / "bundle"
        corpus.bundle(tiny_config({"model.backbone.name": backbone})).save(bundle)
    session = onnxruntime.InferenceSession(export(bundle, "onnx", tmp_path / "out.onnx"))
    size = json.loads(session.get_modelmeta().custom_metadata_map["preprocessing"])["size"]
    ours = capsight.load(bundle, device="cpu").backbone
    for count in (1, 3):
        images = reference_cases.images()[:count, :, :size, :size]
        (feature_map,) = session.run(["feature_map"], {"images": images.numpy()})
        np.testing.assert_allclose(feature_map, ours(images), atol=1e-4)


@torch.no_grad()
def test_a_timm_backbone_goes_back_to_timm(corpus, tmp_path):
    bundle = corpus.bundle(tiny_config({"model.backbone.name": "timm/test_vit"}))
    bundle.save(tmp_path)
    consumer = timm.create_model("test_vit", num_classes=0, img_size=48).eval()
    consumer.load_state_dict(torch.load(export(tmp_path, "torchvision", tmp_path / "out.pth")))
    images = reference_cases.images()[:, :, :48, :48]
    ours = bundle.network.eval().backbone(images).flatten(2).mT
    np.testing.assert_allclose(consumer.forward_features(images)[:, 1:], ours, atol=1e-4)


def test_torchvision_reads_a_model_whose_design_has_versions(corpus, tmp_path):
    corpus.bundle(tiny_config({"model.backbone.name": "mnasnet0_5"})).save(tmp_path)
    state = torch.load(export(tmp_path, "torchvision", tmp_path / "out.pth"))
    consumer = torchvision.models.mnasnet0_5()
    consumer.classifier = torch.nn.Identity()
    consumer.load_state_dict(state)
    torch.testing.assert_close(consumer.state_dict(), state)


@pytest.mark.parametrize("suffix", [".pkl", ".pth"])
def test_detectron2_names(resnet, tmp_path, suffix):
    path = export(resnet, "detectron2", tmp_path / f"out{suffix}")
    content = pickle.loads(path.read_bytes()) if suffix == ".pkl" else torch.load(path)
    assert content["matching_heuristics"]
    assert content["__author__"] == "capsight"
    ours = capsight.load(resnet, device="cpu").backbone.state_dict()
    assert len(content["model"]) == len(ours)
    for theirs, name in {
        "stem.conv1.weight": "conv1.weight",
        "stem.conv1.norm.running_var": "bn1.running_var",
        "res2.1.conv2.norm.bias": "layer1.1.bn2.bias",
        "res3.0.shortcut.weight": "layer2.0.downsample.0.weight",
        "res5.0.shortcut.norm.weight": "layer4.0.downsample.1.weight",
    }.items():
        np.testing.assert_array_equal(content["model"][theirs], ours[name])


@pytest.mark.parametrize("name", CASES)
def test_virtex_gives_back_the_original_checkpoint(name, tmp_path):
    bundle = imported(name, tmp_path)
    path = export(bundle, "virtex", tmp_path / "out.pth")
    original = reference_cases.original_state(CASES[name])
    torch.testing.assert_close(torch.load(path)["model"], original, rtol=0, atol=0)
    again = tmp_path / "again"
    assert main(["import", str(path), "--config", f"{path}.yaml", "--out", str(again)]) == 0
    assert (again / "bundle.json").read_text() == (bundle / "bundle.json").read_text()


def test_virtex_carries_the_tokenizer(corpus, tmp_path):
    corpus.bundle(tiny_config({"model.backbone.name": "resnet18"})).save(tmp_path / "first")
    path = export(tmp_path / "first", "virtex", tmp_path / "out.pth")
    assert (
        main(["import", str(path), "--config", f"{path}.yaml", "--out", str(tmp_path / "second")])
        == 0
    )
    first, second = (
        capsight.load(tmp_path / name).caption_with_scores(corpus.val_images())
        for name in ("first", "second")
    )
    assert first == second


@pytest.mark.parametrize("format_name", ["torchvision", "detectron2", "virtex"])
def test_a_backbone_that_the_consumer_lacks_is_refused(corpus, tmp_path, capsys, format_name):
    corpus.bundle().save(tmp_path)
    assert (
        main(["export", str(tmp_path), "--format", format_name, "--out", str(tmp_path / "out")])
        == 1
    )
    assert "cannot build narrow_resnet8. Use --format onnx" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_key_that_a_params_file_leaves_out_is_imported_with_its_default(corpus, tmp_path):
    head = {"width": 96, "heads": Config().model.head.heads}  # No shape tells the heads.
    config = tiny_config({"model.backbone.name": "resnet18", "model.head": head})
    corpus.bundle(config).save(tmp_path / "first")
    path = export(tmp_path / "first", "virtex", tmp_path / "out.pth")
    (params := tmp_path / "params.yaml").write_text(
        re.sub(r" *heads:.*\n", "", render_params(config))
    )
    assert main(["import", str(path), "--config", str(params), "--out", str(tmp_path / "to")]) == 0
    assert read_header(tmp_path / "to").architecture.model == config.model
