import io
import struct

import numpy as np
import pytest
import torch
from PIL import Image, PngImagePlugin
from torchvision import transforms

from capsight.config.sections.images import ImagesConfig
from capsight.data import images
from capsight.data.images import open_image, open_reduced
from capsight.data.transforms.augmentation import augment, random_crop_box
from capsight.data.transforms.preprocessing import Preprocessing, fixed_transform, stack_pixels
from capsight.errors import CapsightError
from capsight.models.backbones.base import IMAGENET
from capsight.reporting.pages import fitted


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def noise(height, width):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))


@pytest.mark.parametrize(
    ("image", "kind", "colour"),
    [
        (Image.new("L", (4, 4), 90), "PNG", (90, 90, 90)),
        (Image.new("I;16", (4, 4), 0x8000), "PNG", (128, 128, 128)),
        (Image.new("RGBA", (4, 4), (0, 0, 0, 0)), "PNG", (255, 255, 255)),
        (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "TIFF", (255, 0, 0)),
        (Image.new("RGB", (4, 4), "blue").convert("P"), "GIF", (0, 0, 255)),
    ],
)
def test_every_mode_becomes_rgb(image, kind, colour):
    assert open_image(encoded(image, kind)).getpixel((0, 0)) == colour


def test_a_phone_photo_is_turned_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    assert open_image(encoded(noise(4, 8), "JPEG", exif=exif)).size == (4, 8)


def test_an_unreadable_image_is_named(tmp_path):
    (tmp_path / "text.jpg").write_text("hello")
    for name, cause in {"text.jpg": "not an image", "gone.jpg": "No such file"}.items():
        with pytest.raises(CapsightError, match=f"{name}: {cause}"):
            open_image(tmp_path / name)


def test_evaluation_preprocessing_equals_torchvision():
    ours = Preprocessing(size=32, transforms=ImagesConfig().eval_transforms, **IMAGENET._asdict())
    normalize = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    steps = [transforms.Resize(32), transforms.CenterCrop(32), transforms.ToTensor(), normalize]
    image = noise(50, 81)
    batch = ours.normalize(stack_pixels([ours.resize(image)] * 2), torch.device("cpu"))
    torch.testing.assert_close(batch[0], transforms.Compose(steps)(image))
    assert batch.is_contiguous(memory_format=torch.channels_last)


def test_crops_keep_to_the_published_ranges():
    random, areas = np.random.default_rng(0), []
    for width, height in [(100, 100)] * 500 + [(640, 427), (1000, 10), (3, 900)] * 20:
        left, top, right, bottom = random_crop_box(width, height, 0.2, random)
        assert 0 <= left < right <= width
        assert 0 <= top < bottom <= height
        assert 0.7499 <= (right - left) / (bottom - top) <= 1.3334
        areas.append((right - left) * (bottom - top) / (width * height))
    assert 0.2 <= min(areas[:500]) < 0.22
    assert max(areas[:500]) > 0.93


def test_flip_and_jitter_have_the_published_probabilities():
    image, random = noise(16, 16), np.random.default_rng(0)
    config = ImagesConfig(
        resolution=16,
        train_transforms=("center_crop", "horizontal_flip", "color_jitter", "normalize"),
    )
    plain = {False: image, True: image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)}
    views = [augment(encoded(image), config, random) for _ in range(600)]
    assert all(view.image.tobytes() == plain[view.mirrored].tobytes() for view in views)
    assert np.mean([view.mirrored for view in views]) == pytest.approx(0.5, abs=0.06)
    assert np.mean([bool(view.jitter) for view in views]) == pytest.approx(0.8, abs=0.05)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_the_size_that_prepare_records_is_the_upright_one(kind):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        content = encoded(noise(16, 48), kind, exif=exif)
        upright = (48, 16) if orientation < 5 else (16, 48)
        assert open_reduced(content, 1)[1] == open_image(content).size == upright


def test_odd_metadata_does_not_damage_a_picture():
    texts = PngImagePlugin.PngInfo()
    texts.add_text("workflow", "x" * 3_000_000, zip=True)
    sound = encoded(noise(4, 8), pnginfo=texts)
    for content in (
        sound,
        encoded(noise(4, 8), exif=b"Exif\0\0junk"),
        sound.replace(b"workflow", b"WORKFLOW"),
    ):
        assert open_image(content).tobytes() == noise(4, 8).tobytes()
    # Orientation 6, and a resolution that is text.
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + struct.pack("<HHII", 274, 3, 1, 6)
    exif += struct.pack("<HHI4sI", 282, 2, 3, b"72", 0)
    upright = open_image(encoded(noise(4, 8), "JPEG", exif=exif))
    assert upright.size == open_image(upright).size == (4, 8)


def test_heic_is_read_upright_or_its_extra_is_named(monkeypatch):
    assert images._reads_heic()
    exif = Image.Exif()
    exif[0x0112] = 6
    content = encoded(Image.new("RGB", (96, 64), "red"), "HEIF", exif=exif.tobytes())
    image, size = open_reduced(content, 1)
    assert image.size == size == (64, 96)
    assert image.getpixel((9, 9)) == pytest.approx((255, 0, 0), abs=6)
    monkeypatch.setattr(images, "_reads_heic", lambda: False)
    with pytest.raises(CapsightError, match=r"pip install .pillow-heif"):
        open_image(content)


@pytest.mark.parametrize("shape", [(3, 400), (401, 5), (50, 3333), (1, 97)])
def test_a_long_strip_is_cropped_as_if_it_had_been_enlarged_whole(shape, monkeypatch):
    monkeypatch.setattr("capsight.data.transforms.preprocessing._MOST_PIXELS_RESIZED", 0)
    view = Preprocessing(
        size=32, resize_to=37, transforms=ImagesConfig().eval_transforms, **IMAGENET._asdict()
    )
    whole = transforms.Compose([transforms.Resize(37), transforms.CenterCrop(32)])(noise(*shape))
    assert np.abs(np.asarray(view.resize(noise(*shape))).astype(int) - np.asarray(whole)).max() <= 1


@pytest.mark.parametrize("size", [(1, 500_000), (500_000, 1)])
def test_no_step_enlarges_a_long_strip_whole(size):
    strip = Image.new("RGB", size)
    assert max(fixed_transform("smallest_resize", strip, 224, None).size) < 33 * 224
    assert max(fitted(strip, 160).size) == 160
    assert augment(encoded(strip), ImagesConfig(), np.random.default_rng(0)).image.size == (
        224,
        224,
    )
