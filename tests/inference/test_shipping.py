"""ONNX towers and Hugging Face folders, used as their readers would, with none of capsight."""

import json
import re
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import sentencepiece
import torch
import transformers

import capsight
from capsight.api.session import Session
from capsight.data.images import open_image
from capsight.data.transforms.preprocessing import Preprocessing, stack_pixels
from capsight.errors import CapsightError
from capsight.inference.convert import onnx_export
from support import sh, tiny_config
from tiny_models import config_for, started

TEXTS = ["a photo of a dog", "a red square", "The small blue ring is left of the cross."]


def saved(bundle, folder):
    """With projections that are not the identity that they start as."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        for weight in (
            bundle.network.contrastive.parameters() if bundle.family.offers("encode_text") else ()
        ):
            weight.data += 0.2 * torch.randn_like(weight)
    bundle.save(folder)
    return folder


def tokens(folder, how, texts):
    if how["library"] == "transformers":
        return dict(
            transformers.AutoTokenizer.from_pretrained(folder)(
                texts, **how["arguments"], return_tensors="np"
            )
        )
    pieces = sentencepiece.SentencePieceProcessor(str(next(folder.glob("*.model"))))
    rows = [
        [how["start"], *pieces.encode(text.lower())[: how["max_length"] - 2], how["end"]]
        for text in texts
    ]
    padding = [[0] * (max(map(len, rows)) - len(row)) for row in rows]
    return {
        "input_ids": np.array([row + pad for row, pad in zip(rows, padding, strict=True)]),
        "attention_mask": np.array(
            [[1] * len(row) + pad for row, pad in zip(rows, padding, strict=True)]
        ),
    }


@pytest.mark.parametrize("towers", [("siglip",), ("clip",), ("dinov2", "bert"), ("resnet", "own")])
def test_onnx_runtime_gives_the_same_scores(corpus, hub, tmp_path, towers):
    model = saved(started(corpus, config_for(hub, *towers)), tmp_path / "model")
    made = Session.here().export(
        model, "onnx", tmp_path / "out.onnx", int8=corpus.folder / "captioned"
    )
    how = json.loads((tmp_path / "out.preprocessing.json").read_text())
    view = Preprocessing(**how["image"])
    for ending, tolerance in (("onnx", 1e-4), ("int8.onnx", 0.15)):
        image, text = (
            onnxruntime.InferenceSession(tmp_path / f"out.{item}{ending}") for item in ("", "text.")
        )
        for count in (1, 3):
            paths, texts = corpus.val_images()[:count], TEXTS[-count:]
            pixels = view.normalize(
                stack_pixels([view.resize(open_image(path)) for path in paths]), torch.device("cpu")
            )
            (images,) = image.run(["image_embedding"], {"images": pixels.contiguous().numpy()})
            (words,) = text.run(None, tokens(tmp_path / "out.tokenizer", how["text"], texts))
            np.testing.assert_allclose(
                images @ words.T, capsight.load(model).similarity(paths, texts), atol=tolerance
            )
    assert all(0.9 < item["least_cosine"] < 1 for item in made.int8.values())


CARD_READER = """
import json, sys
sys.modules["capsight"] = None
IMAGE, found = sys.argv[1], []
for FOLDER, code in json.loads(sys.argv[2]):
    cosines = None
    exec(code)
    found.append([embedding.tolist(), None if cosines is None else cosines.tolist()])
print(json.dumps(found))
"""


def test_each_cards_code_gives_the_models_embeddings(corpus, hub, tmp_path):

    bundles = {
        "siglip": started(corpus, config_for(hub, "siglip")),
        "clip": started(corpus, config_for(hub, "clip", overrides={"model.contrastive.hidden": 8})),
        "bert": started(corpus, config_for(hub, "vit", "bert")),
        "dinov2": started(
            corpus,
            config_for(
                hub, "dinov2", preset="scenes", overrides={"model.backbone.pretrained": True}
            ),
        ),
        "convnext": started(
            corpus,
            config_for(
                hub, "convnext", preset="scenes", overrides={"model.backbone.pretrained": True}
            ),
        ),
        "torchvision": corpus.bundle(tiny_config({"model.backbone.name": "resnet18"})),
        "timm": corpus.bundle(tiny_config({"model.backbone.name": "timm/test_resnet"})),
    }
    cards, image = [], tmp_path / "wide.png"
    open_image(corpus.val_images()[0]).resize((101, 67)).save(image)
    for name, bundle in bundles.items():
        Session.here().export(saved(bundle, tmp_path / name), "hf", out := tmp_path / "hub" / name)
        cards.append(
            (
                str(out),
                re.search("```python\n(.*)```", (out / "README.md").read_text(), re.DOTALL)[1],
            )
        )
    offline = {"HF_HUB_OFFLINE": "1", "HF_MODULES_CACHE": str(tmp_path / "modules")}
    said = sh(
        sys.executable, "-c", CARD_READER, image, json.dumps(cards), cwd=tmp_path, env=offline
    ).stdout
    for name, (embedding, cosines) in zip(bundles, json.loads(said), strict=True):
        ours = capsight.load(tmp_path / name)
        np.testing.assert_allclose(embedding, ours.embed(image), atol=2e-3, err_msg=name)
        if bundles[name].family.offers("encode_text"):
            np.testing.assert_allclose(
                cosines, ours.similarity(image, TEXTS[:2]), atol=2e-3, err_msg=name
            )


PIPELINE_USER = """
import json, sys
sys.modules["capsight"] = None
import transformers
found = []
for folder, task in json.loads(sys.argv[2]):
    for place in (folder, folder + "-saved"):
        pipeline = transformers.pipeline(task, place, trust_remote_code=True)
        if task == "image-feature-extraction":
            found.append(pipeline(sys.argv[1], pool=True)[0])
        else:
            answer = pipeline(sys.argv[1], ["Red square", "a blue ring"], hypothesis_template="{}")
            found.append({row["label"]: row["score"] for row in answer})
        pipeline.save_pretrained(folder + "-saved")
print(json.dumps(found))
"""


def test_the_pipeline_that_a_card_declares_works_and_is_saved_again(corpus, hub, tmp_path):
    pretrained = {"model.backbone.pretrained": True}
    timm = {"name": "timm/test_resnet", "pretrained": False, "folder": None}
    bundles = {
        "siglip": started(corpus, config_for(hub, "siglip")),
        "bert": started(corpus, config_for(hub, "vit", "bert")),
        "timm and bert": started(
            corpus,
            config_for(hub, "vit", "bert", {"model.backbone": timm, "train.interpolation": []}),
        ),
        "dinov2": started(corpus, config_for(hub, "dinov2", None, pretrained, "scenes")),
        "timm": corpus.bundle(tiny_config({"model.backbone.name": "timm/test_resnet"})),
    }
    image, asked = corpus.val_images()[0], []
    for name, bundle in bundles.items():
        Session.here().export(saved(bundle, tmp_path / name), "hf", out := tmp_path / "hub" / name)
        asked.append(
            (str(out), re.search("pipeline_tag: (.*)", (out / "README.md").read_text())[1])
        )
    offline = {"HF_HUB_OFFLINE": "1", "HF_MODULES_CACHE": str(tmp_path / "modules")}
    command = (sys.executable, "-c", PIPELINE_USER, image, json.dumps(asked))
    found = iter(json.loads(sh(*command, cwd=tmp_path, env=offline).stdout))
    for name, bundle in bundles.items():
        ours = capsight.load(tmp_path / name)
        if bundle.family.offers("encode_text"):
            labels = ["Red square", "a blue ring"]
            wanted = ours.classify_with_scores(image, labels, templates="{}")[0].scores
        else:
            wanted = ours.embed(image)[0].tolist()
        assert [next(found), next(found)] == [pytest.approx(wanted, abs=5e-3)] * 2, name


def test_a_large_model_keeps_its_weights_beside_it_and_int8_cannot_saturate(
    corpus, hub, tmp_path, monkeypatch
):
    monkeypatch.setattr(onnx_export, "LARGEST_FILE", 0)
    model, image = (
        saved(started(corpus, config_for(hub)), tmp_path / "model"),
        corpus.val_images()[0],
    )
    out, images = tmp_path / "out/a.onnx", corpus.folder / "captioned"
    made = Session.here().export(model, "onnx", out, int8=images)
    assert set(made.files) == set(map(str, out.parent.iterdir()))
    moved, view = out.parent.rename(tmp_path / "moved"), Preprocessing(**made.preprocessing)
    pixels = view.normalize(stack_pixels([view.resize(open_image(image))]), torch.device("cpu"))
    for name, tolerance in (("a.onnx", 1e-4), ("a.int8.onnx", 0.1)):
        assert (moved / f"{name}.data").stat().st_size
        session = onnxruntime.InferenceSession(moved / name)
        (found,) = session.run(["image_embedding"], {"images": pixels.contiguous().numpy()})
        np.testing.assert_allclose(found, capsight.load(model).embed(image), atol=tolerance)
    # Without VNNI, two products of an activation (to 255) and a weight are summed in 16 bits.
    tensors = map(onnx.numpy_helper.to_array, onnx.load(moved / "a.int8.onnx").graph.initializer)
    largest = max(np.abs(t.astype(int)).max() for t in tensors if t.dtype == np.int8)
    assert 2 * 255 * largest < 2**15


def test_what_no_library_could_load_is_refused_and_leaves_nothing(corpus, tmp_path):
    corpus.bundle().save(tmp_path / "model")
    with pytest.raises(CapsightError, match=r"narrow_resnet8.*--format onnx"):
        Session.here().export(tmp_path / "model", "hf", tmp_path / "out")
    with pytest.raises(CapsightError, match="not an empty folder"):
        Session.here().export(tmp_path / "model", "hf", tmp_path / "model")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
