import json
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import capsight
from capsight.inference.model import Model
from support import sh


@pytest.fixture
def saved(corpus, tmp_path):
    bundle, _ = corpus.train()
    bundle.save(tmp_path)
    return Model(bundle, "cpu"), tmp_path


def test_a_new_process_gives_identical_outputs_without_training_code(saved, corpus):
    model, folder = saved
    images = [str(path) for path in corpus.val_images()]
    program = """
import json, sys, capsight
model, images = capsight.load(".", device="cpu"), sys.argv[1:]
print(json.dumps([model.caption_with_scores(images), model.embed(images).tolist()]))
assert not {"capsight.training", "dvc", "mlflow", "prefect"} & set(sys.modules)
"""
    captions, features = json.loads(sh(sys.executable, "-c", program, *images, cwd=folder).stdout)
    assert captions == [list(caption) for caption in model.caption_with_scores(images)]
    assert features == model.embed(images).tolist()


def test_images_come_as_paths_bytes_or_pictures(saved, corpus):
    model, _ = saved
    path = corpus.val_images()[0]
    features = model.embed([path, str(path), path.read_bytes(), Image.open(path)], batch_size=3)
    np.testing.assert_allclose(features, np.repeat(model.embed(path), 4, axis=0), atol=1e-5)
    assert model.embed([]).shape == (0, 64)
    assert model.caption([]) == []
    assert model.backbone(torch.zeros(1, 3, 48, 48)).shape == (1, 64, 3, 3)


def test_images_come_as_arrays_tensors_and_folders(saved, corpus):
    model, paths = saved[0], corpus.val_images()
    pixels, expected = (
        np.stack([np.asarray(Image.open(path)) for path in paths]),
        model.embed(paths),
    )
    tensors = torch.from_numpy(pixels).permute(0, 3, 1, 2)
    forms = (pixels, list(pixels), pixels / 255, pixels.astype(np.uint16) * 257, tensors.numpy())
    for given in (*forms, tensors, tensors / 255, list(tensors), paths[0].parent, np.array(paths)):
        np.testing.assert_array_equal(model.embed(given), expected)
    grey = Image.open(paths[0]).convert("L")
    np.testing.assert_array_equal(model.embed(np.asarray(grey)), model.embed(grey))
    assert model.caption(tensors[0]) == model.caption(paths[0])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (torch.full((3, 8, 8), -1.5), "Give them unnormalised"),
        (np.full((8, 8, 3), 200.0), "not within 0 to 1"),
        (np.full((8, 8, 3), np.nan), "not within 0 to 1"),
        (np.zeros((8, 8, 8)), "shape .* is not an image"),
        ([7], "int is not an image"),
    ],
)
def test_what_is_no_image_is_explained(saved, given, message):
    with pytest.raises(capsight.CapsightError, match=message):
        saved[0].embed(given)


@pytest.mark.gpu
def test_cuda_agrees_with_the_cpu(saved, corpus):
    model, folder = saved
    on_gpu, images = capsight.load(folder, device="cuda"), corpus.val_images()
    np.testing.assert_allclose(on_gpu.embed(images), model.embed(images), atol=1e-2)
    scores = [[c.log_prob for c in m.caption_with_scores(images)] for m in (on_gpu, model)]
    np.testing.assert_allclose(*scores, atol=0.1)


def test_loading_is_strict_and_lists_every_fault(saved):
    _, folder = saved
    weights = load_file(folder / "weights.safetensors")
    weights["stray"] = weights.pop("visual.cnn.bn1.bias")
    weights["textual.output.bias"] = torch.zeros(3)
    save_file({k: v.clone() for k, v in weights.items()}, folder / "other")
    (folder / "other").replace(folder / "weights.safetensors")
    with pytest.raises(capsight.CapsightError) as error:
        capsight.load(folder)
    assert str(error.value).splitlines()[1:] == [
        "  missing: visual.cnn.bn1.bias",
        "  extra: stray",
        "  misshapen: textual.output.bias is [3], not [90]",
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("bundle.json", '{"format_version": 99}', "Upgrade capsight"),
        ("bundle.json", '{"format_version": 1}', "architecture: Field required"),
        ("weights.safetensors", "junk", "unreadable weights"),
        ("tokenizer.model", "junk", "not a SentencePiece model"),
    ],
)
def test_a_damaged_bundle_is_explained(saved, name, content, message):
    _, folder = saved
    (folder / name).write_text(content)
    with pytest.raises(capsight.CapsightError, match=f"{name}.*{message}"):
        capsight.load(folder)


def test_a_wrong_address_is_explained(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for address, message in {
        "absent": "is not a bundle",
        "models:/capsight": "expected models:/NAME@ALIAS",
        "models:/capsight@candidate": "no registry here",
    }.items():
        with pytest.raises(capsight.CapsightError, match=message):
            capsight.load(address)
    assert not list(tmp_path.iterdir())
