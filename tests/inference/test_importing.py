import json
import os

import pytest
import timm
import torch
import torchvision
from safetensors.torch import save_file

import capsight
import reference_cases
from capsight.cli.main import main
from capsight.inference.bundle import Bundle
from capsight.inference.bundle_header import read_header
from capsight.models.weights import distinct_weights
from reference_cases import CASES


@pytest.fixture(scope="module")
def original():
    return reference_cases.original_state(CASES["bicaptioning"])


def bring(content, folder, *flags):
    torch.save(content, folder / "in.pth")
    return main(["import", str(folder / "in.pth"), "--out", str(folder / "out"), *map(str, flags)])


@pytest.mark.parametrize("prefix", ["", "module."])
@pytest.mark.parametrize("wrapper", [None, "model"])
def test_wrapped_or_bare_with_or_without_a_prefix(original, tmp_path, prefix, wrapper):
    state = {prefix + name: tensor for name, tensor in original.items()}
    assert bring({wrapper: state, "iteration": 3} if wrapper else state, tmp_path) == 0
    loaded = distinct_weights(Bundle.load(tmp_path / "out").network)
    torch.testing.assert_close(loaded, {name: original[name] for name in loaded}, rtol=0, atol=0)


def test_with_no_config_the_shapes_speak_and_guesses_are_said(tmp_path, capsys):
    assert bring(reference_cases.original_state(CASES["captioning_prenorm"]), tmp_path) == 0
    model = read_header(tmp_path / "out").architecture.model
    assert (model.objective, model.backbone.name) == ("captioning", "resnet18")
    assert (model.head.layers, model.head.norm, model.head.heads) == (2, "pre", 1)
    notes = capsys.readouterr().err
    assert "Assuming model.head.heads=1" in notes
    assert "masked_lm has the same keys" in notes
    with pytest.raises(capsight.CapsightError, match="--tokenizer"):
        capsight.load(tmp_path / "out").caption(
            torchvision.transforms.ToPILImage()(torch.zeros(3, 9, 9))
        )


def test_every_missing_extra_and_misshapen_key_is_listed(original, tmp_path, capsys):
    state = original | {"textual.stray": torch.zeros(1), "visual.cnn.bn1.bias": torch.zeros(3)}
    del state["backward_textual.output.bias"], state["visual.cnn.layer2.0.conv1.weight"]
    assert bring(state, tmp_path) == 1
    assert capsys.readouterr().err.splitlines()[-4:] == [
        "  missing: visual.cnn.layer2.0.conv1.weight",
        "  missing: backward_textual.output.bias",
        "  extra: textual.stray",
        "  misshapen: visual.cnn.bn1.bias is [3], not [64]",
    ]
    assert not (tmp_path / "out").exists()


def test_shared_tensors_that_differ_and_a_wrong_tokenizer_are_refused(
    original, tmp_path, capsys, corpus
):
    assert bring(original | {"textual.output.weight": torch.zeros(200, 64)}, tmp_path) == 1
    assert "textual.output.weight differs from" in capsys.readouterr().err
    assert (
        bring(original, tmp_path, "--tokenizer", corpus.folder / "vocabulary/tokenizer.model") == 1
    )
    assert "90 pieces and the model 200" in capsys.readouterr().err


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_arbitrary_unpickling_is_refused(tmp_path, capsys):
    assert bring({"model": {}, "extra": MakesAFolder(tmp_path / "ran")}, tmp_path) == 1
    assert "refused" in capsys.readouterr().err
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([1], "no state dict"),
        ({"epoch": 3}, "epoch should be named tensors"),
        ({"blocks.0.weight": torch.zeros(1)}, "timm/NAME"),
    ],
)
def test_other_content_is_explained(tmp_path, capsys, content, message):
    assert bring(content, tmp_path) == 1
    assert message in capsys.readouterr().err


def test_a_cut_file_and_a_full_folder_are_refused(tmp_path, capsys):
    torch.save({"a": torch.zeros(999)}, tmp_path / "in.pth")
    for length in (0, 5, 600):
        (tmp_path / "cut.pth").write_bytes((tmp_path / "in.pth").read_bytes()[:length])
        assert main(["import", str(tmp_path / "cut.pth"), "--out", str(tmp_path / "out")]) == 1
        assert "cut.pth: not a whole" in capsys.readouterr().err
    assert main(["import", str(tmp_path / "in.pth"), "--out", str(tmp_path)]) == 1
    assert "not an empty folder" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["resnet34", "mobilenet_v3_small", "regnet_x_400mf"])
def test_a_torchvision_classifier_is_recognised(tmp_path, name):
    state = torchvision.models.get_model(name).state_dict()
    # As torchvision's oldest files are.
    old = {key: tensor for key, tensor in state.items() if "num_batches" not in key}
    assert bring(old, tmp_path) == 0
    network = Bundle.load(tmp_path / "out").network
    assert network.architecture.model.backbone.name == name
    body = {k: v for k, v in state.items() if not k.startswith(("fc.", "classifier."))}
    torch.testing.assert_close(dict(network.backbone.state_dict()), body)


def test_a_timm_vit_from_a_hub_folder(tmp_path, corpus):
    model = timm.create_model("test_vit").eval()
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(
        json.dumps({"architecture": "test_vit", "pretrained_cfg": {}})
    )
    assert (
        main(["import", str(tmp_path / "model.safetensors"), "--out", str(tmp_path / "out")]) == 0
    )
    preprocessing = read_header(tmp_path / "out").preprocessing
    assert (preprocessing.size, preprocessing.mean) == (160, (0.5, 0.5, 0.5))
    ours, images = capsight.load(tmp_path / "out", device="cpu"), torch.randn(2, 3, 160, 160)
    torch.testing.assert_close(
        ours.backbone(images).flatten(2).mT, model.forward_features(images)[:, 1:]
    )
    with pytest.raises(capsight.CapsightError, match="a backbone alone"):
        ours.caption(corpus.val_images()[0])
