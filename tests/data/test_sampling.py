from capsight.config.schema import ScenesConfig
from capsight.data import sampler as sampling
from capsight.data.scenes import generate_scenes
from capsight.data.shards import Shards
from capsight.data.text.normalization import mirror_caption
from capsight.data.transforms.augmentation import AugmentedImage
from capsight.utils.files import folder_digest
from support import prepare_from, tiny_config


def test_each_epoch_visits_every_image_once_in_a_new_order(corpus):
    stream = corpus.stream(tiny_config())
    size = stream.epoch_size
    first, second = ([stream.example(e * size + i).row for i in range(size)] for e in (0, 1))
    assert sorted(first) == sorted(second) == list(range(48))
    assert first != second


def test_an_example_depends_on_seed_and_position_alone(corpus):
    used, fresh = corpus.stream(tiny_config()), corpus.stream(tiny_config())
    for position in range(200):
        used.example(position)
    assert used.example(70) == fresh.example(70)
    assert corpus.stream(tiny_config({"train.seed": 1})).example(70) != fresh.example(70)


def test_no_two_visits_share_an_augmentation_seed(corpus, monkeypatch):
    draws = []

    def recording(image, config, random, pixel_range):
        draws.append(random.random())
        return AugmentedImage(image, False, ())

    monkeypatch.setattr(sampling, "augment", recording)
    stream = corpus.stream(tiny_config())
    assert len({stream.example(position).seed for position in range(150)}) == len(set(draws)) == 150


def test_the_caption_is_mirrored_exactly_when_the_image_is(corpus):
    stream, shards = corpus.stream(tiny_config()), corpus.shards("train")
    tokenizer, seen = corpus.bundle().tokenizer, set()
    for position in range(200):
        example = stream.example(position)
        captions = shards.value(example.row, "captions")
        if " of " in captions[0]:
            mirrored = example.view.image.tobytes() != shards.image(example.row).tobytes()
            true = [mirror_caption(text) if mirrored else text for text in captions]
            seen.add((mirrored, true.index(tokenizer.decode(example.captions[0]))))
    assert seen == {(False, 0), (False, 1), (True, 0), (True, 1)}


def test_scenes_are_reproducible_and_validation_scenes_are_unseen(tmp_path):
    config = ScenesConfig(train_images=300, val_images=60, probe_images=30, resolution=24)
    for name in "ab":
        generate_scenes(config, tmp_path / name)
    assert folder_digest(tmp_path / "a") == folder_digest(tmp_path / "b")
    prepare_from(tmp_path / "a" / "captioned", tmp_path / "out")
    train, val = (set(Shards(tmp_path / "out", split).captions()) for split in ("train", "val"))
    assert not val & (train | set(map(mirror_caption, train)))
