"""More than 8 bits, floats and extra bands: one mapping for a dataset, and for its model."""

import base64
import io
import shutil

import imagecodecs
import numpy as np
import pandas as pd
import pytest
import tifffile
import torch
from PIL import Image

import capsight
from capsight.cli.main import main
from capsight.data.deep_images import decode_deep
from capsight.data.images import open_image
from capsight.data.pixel_range import PixelRange
from capsight.data.shards import Shards, read_manifest
from capsight.errors import CapsightError
from capsight.inference.bundle import Bundle
from capsight.utils.files import read_json
from support import evaluated, inspected, prepare_from, run_stages, set_flags

RAMP = np.tile(np.arange(256), (8, 1))
COLOURS = np.dstack([RAMP, RAMP[:, ::-1], RAMP // 2])
TWELVE_BITS = PixelRange(low=(0, 0, 0), high=(4080,) * 3)


def tiff(values, **options):
    tifffile.imwrite(encoded := io.BytesIO(), values, **options)
    return encoded.getvalue()


def prepared(folder, images, **settings):
    """The first is the validation image."""
    folder.mkdir(exist_ok=True)
    for number, content in enumerate(images):
        (folder / f"{number}.tif").write_bytes(content)
    rows = (f"{n}.tif,Picture {n},{'train' if n else 'val'}" for n in range(len(images)))
    (folder / "x.csv").write_text("\n".join(["image,text,split", *rows]))
    prepare_from(folder / "x.csv", folder / "out", 1, keep_copies=True, **settings)
    return Shards(folder / "out", ["val", "train"])


def with_hole(values, marker):
    values = values.copy()
    values[:2] = marker
    return values


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (tiff((RAMP * 16).astype("u2")), RAMP),
        (tiff((RAMP * 16).astype(">u2"), compression="lzw"), RAMP),
        (tiff((RAMP * 12 - 1000).astype("i2")), RAMP),
        (tiff(RAMP.astype("u4")), RAMP),
        (tiff((RAMP + 2**31).astype("u4")), RAMP),
        (tiff((RAMP * 1j).astype("c8")), RAMP),
        (tiff(RAMP.astype("u2"), photometric="miniswhite"), 255 - RAMP),
        (tiff(RAMP / 250 - 0.5), RAMP),
        (tiff((COLOURS * 16).astype("u2"), photometric="rgb"), COLOURS),
        (
            tiff(
                (COLOURS * 16).astype("f4").transpose(2, 0, 1),
                photometric="rgb",
                planarconfig="separate",
            ),
            COLOURS,
        ),
        (
            tiff(np.stack([RAMP * 16, RAMP]).astype("u2"), imagej=True, metadata={"axes": "ZYX"}),
            RAMP,
        ),
        (
            tiff(
                np.dstack([COLOURS, RAMP, RAMP]).astype("u1"),
                photometric="minisblack",
                planarconfig="contig",
            ),
            COLOURS,
        ),
        (imagecodecs.png_encode((COLOURS * 16).astype("u2")), COLOURS),
        (imagecodecs.png_encode((RAMP * 4).astype("u2")), RAMP),
    ],
    ids=range(14),
)
def test_a_deep_image_keeps_its_picture(tmp_path, content, expected):
    found = np.asarray(prepared(tmp_path, [content] * 2).image(0)).astype(int)
    assert np.abs(found - np.atleast_3d(expected)).max() <= 1
    assert read_manifest(tmp_path / "out")["format_version"] == 2


@pytest.mark.parametrize(
    ("content", "settings", "hole"),
    [
        (tiff(with_hole(RAMP / 255, np.nan).astype("f4")), {}, 128),
        (tiff(with_hole(RAMP / 255, -np.inf)), {}, 128),
        (tiff(with_hole(RAMP / 255, np.finfo("f4").min).astype("f4")), {}, 128),
        (tiff(with_hole(RAMP, -9999).astype("i2")), {}, 128),
        (tiff(with_hole(RAMP, 9000).astype("u2"), extratags=[(42113, "s", 0, "9000")]), {}, 128),
        (tiff(with_hole(RAMP, 9000).astype("u2")), {"no_data": 9000}, 128),
        (tiff(with_hole(RAMP + 20000, 0).astype("u2")), {}, 0),
        (tiff(with_hole(RAMP, 65535).astype("u2")), {}, 255),
    ],
    ids=range(8),
)
def test_missing_pixels_do_not_decide_the_range(tmp_path, content, settings, hole):
    found = np.asarray(prepared(tmp_path, [content] * 2, pixels=settings).image(0))[..., 0]
    assert np.abs(found.astype(int) - with_hole(RAMP, hole)).max() <= 1


def test_one_range_comes_from_the_training_split_without_its_outliers(tmp_path):
    hot = (RAMP * 16).astype("f4")
    hot[0, 0] = 1e6
    images = [RAMP * 900.0, RAMP * 4.0, RAMP * 1e5, hot, *[RAMP * 16.0] * 20]
    shards = prepared(tmp_path, list(map(tiff, images)), report=tmp_path / "report")
    assert shards.pixel_range == TWELVE_BITS
    assert [np.asarray(shards.image(row)).max() for row in (1, 4)] == [64, 255]
    assert "0 to 4080 as black to white" in (tmp_path / "report/report.html").read_text()


def test_bands_and_ends_can_be_set_and_shrinking_keeps_them(tmp_path):
    bands = np.stack([np.full((40, 60), 100 * item, "u2") for item in range(1, 6)])
    pixels = {"bands": [5, 1, 2], "low": 0, "high": [1000, 1000, 200]}
    shards = prepared(
        tmp_path, [tiff(bands, photometric="minisblack")] * 2, pixels=pixels, shrink_to=20
    )
    assert (shards.image(0).size, shards.image(0).getpixel((3, 3))) == ((30, 20), (128, 26, 255))
    found = inspected(tmp_path / "x.csv", pixels={"bands": [6]})
    assert "it has 5 bands, but band 6 is needed" in found["problems"][0]
    assert "2 of 2 images come out flat" in str(inspected(tmp_path / "x.csv")["warnings"])


def test_infrared_that_is_marked_as_alpha_can_be_chosen(tmp_path):
    content = tiff(np.full((4, 4, 4), (10, 20, 30, 40), "u1"), photometric="rgb", extrasamples=[2])
    assert prepared(tmp_path, [content] * 2, pixels={"bands": [4, 1, 2]}).image(0).getpixel(
        (0, 0)
    ) == (40, 10, 20)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_deep_tiff_is_turned_as_an_ordinary_one_is(orientation):
    values, tag = np.arange(12).reshape(3, 4), [(274, "H", 1, orientation)]
    deep = decode_deep(io.BytesIO(tiff(values.astype("u2"), extratags=tag)))
    ordinary = open_image(tiff(values.astype("u1"), extratags=tag))
    np.testing.assert_array_equal(deep.values[..., 0], np.asarray(ordinary)[..., 0])


def test_a_model_without_a_range_takes_that_of_the_type():
    holed = np.asarray(open_image(tiff(with_hole(RAMP / 255, np.nan).astype("f4"))))[..., 0]
    assert np.abs(holed.astype(int) - with_hole(RAMP, 128)).max() <= 1
    np.testing.assert_array_equal(
        open_image(tiff((COLOURS / 255).astype("f4"), photometric="rgb")), COLOURS
    )


def test_a_model_maps_every_kind_of_input_as_it_was_trained_to(corpus, tmp_path):
    from capsight.serving.mlflow_model import _load_pyfunc

    corpus.bundle().with_pixel_range(TWELVE_BITS).save(tmp_path / "model")
    model, deep = capsight.load(tmp_path / "model", device="cpu"), (RAMP * 16).astype("u2")
    (tmp_path / "a.tif").write_bytes(tiff(deep))
    inputs = [
        tmp_path / "a.tif",
        tiff(deep),
        Image.fromarray(deep),
        deep,
        torch.tensor(RAMP * 16.0),
        RAMP / 255,
    ]
    (expected,) = model.embed(RAMP.astype("u1"))
    np.testing.assert_allclose(model.embed(inputs), [expected] * len(inputs), atol=1e-5)
    request = pd.DataFrame({"image": [base64.b64encode(tiff(deep))]})
    served = _load_pyfunc(str(tmp_path / "model")).predict(request)["embedding"][0]
    np.testing.assert_allclose(served, expected, atol=1e-5)


def deep_copy(folder, to):
    """Each picture as 12 bits in a 16-bit TIFF, under its old name."""
    shutil.copytree(folder, to)
    for path in to.rglob("*.png"):
        path.write_bytes(tiff(np.asarray(open_image(path)).astype("u2") * 16, photometric="rgb"))
    return to


def test_a_task_sees_deep_data_through_the_models_range_if_it_has_one(corpus, tmp_path):
    deep, bundle = deep_copy(corpus.folder / "captioned", tmp_path / "deep"), corpus.bundle()

    def loss(item, data):
        task = {"kind": "captions", "data": data, "decoding": {"max_steps": 1}}
        return evaluated(item, task, tmp_path)["loss"]

    expected = loss(bundle, corpus.folder / "captioned")
    assert loss(bundle.with_pixel_range(TWELVE_BITS), deep) == pytest.approx(expected, abs=1e-6)
    dark = bundle.with_pixel_range(PixelRange(low=(0, 0, 0), high=(65535,) * 3))
    assert abs(loss(dark, deep) - expected) > abs(loss(bundle, deep) - expected)


def test_a_model_learns_as_well_from_12_bits_as_from_8(tmp_path):
    """Its classes differ in brightness alone, which a stretch of each image would remove."""
    random, accuracies = np.random.default_rng(0), {}
    for number in range(240):
        label, split = number % 4, "train" if number < 160 else "test"
        (folder := tmp_path / "8" / split / str(label)).mkdir(parents=True, exist_ok=True)
        values = random.integers(0, 100, (16, 16, 3)) + 50 * label
        Image.fromarray(values.astype("u1")).save(folder / f"{number}.png")
    deep_copy(tmp_path / "8", tmp_path / "12")
    for bits in ("8", "12"):
        root = tmp_path / f"from {bits}"
        settings = {
            "train.epochs": 8,
            "train.batch_size": 16,
            "images.resolution": 16,
            "runtime.workers": 0,
        }
        flags = set_flags(
            settings | {"images.train_transforms": ["center_crop", "horizontal_flip", "normalize"]}
        )
        assert (
            main(
                [
                    "init",
                    str(root),
                    "--data",
                    str(tmp_path / bits),
                    *flags,
                ]
            )
            == 0
        )
        run_stages(root, "prepare", "vocabulary", "tokenize", "pretrain", "evaluate test")
        accuracies[bits] = read_json(root / "artifacts/evaluation/test.json")["top1"]
    assert accuracies["8"] >= 0.9
    assert accuracies["12"] >= accuracies["8"] - 0.03
    assert Bundle.load(root / "artifacts/model").preprocessing.pixel_range.high == (249 * 16,) * 3


def test_an_image_past_a_limit_is_refused_by_its_header(monkeypatch):
    monkeypatch.setattr("capsight.data.deep_images.MAX_DECODED_BYTES", 1000)
    with pytest.raises(CapsightError, match="when decoded"):
        open_image(tiff(RAMP.astype("u2")), None, TWELVE_BITS)
