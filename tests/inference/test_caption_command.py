import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import capsight
from capsight.cli.main import main
from capsight.models.virtex.attention_maps import maps_by_word
from capsight.reporting.attention import draw_attention
from support import sh


@pytest.fixture(scope="module")
def bundle(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle")
    corpus.train({"train.steps": 40, "runtime.validate_every": 40})[0].save(folder)
    return str(folder)


@pytest.fixture
def caption(bundle, capsys):
    def call(*arguments):
        assert main(["caption", bundle, *map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return call


def test_files_and_folders_in_the_order_given(caption, bundle, corpus, tmp_path):
    (tmp_path / "deep").mkdir()
    paths = [corpus.val_images()[5], tmp_path / "a.PNG", tmp_path / "deep" / "b.png"]
    for source, target in zip(
        corpus.val_images(), [*paths[1:], tmp_path / "._a.png"], strict=False
    ):
        shutil.copy(source, target)
    (tmp_path / "notes.pdf").write_text("litter")
    expected = capsight.load(bundle).caption_with_scores(paths)
    assert caption(paths[0], tmp_path) == [
        {"image": str(path), "caption": text, "log_prob": log_prob}
        for path, (text, log_prob) in zip(paths, expected, strict=True)
    ]
    assert (
        main(["embed", bundle, str(paths[0]), str(tmp_path), "--out", str(tmp_path / "f.npy")]) == 0
    )
    np.testing.assert_array_equal(np.load(tmp_path / "f.npy"), capsight.load(bundle).embed(paths))


def test_a_sample_depends_on_the_seed_and_not_on_its_place(caption, corpus):
    def sample(images, seed):
        return [e["caption"] for e in caption(*images, "--nucleus-size", 0.9, "--seed", seed)]

    images = corpus.val_images()
    assert sample(images, 1)[::-1] == sample(images[::-1], 1)
    assert sample(images, 1) != sample(images, 2)


def test_a_terminal_that_lacks_a_script_does_not_end_the_command(bundle, corpus, tmp_path):
    shutil.copy(corpus.val_images()[0], tmp_path / "犬.png")
    done = sh("capsight", "caption", bundle, ".", cwd=tmp_path, env={"PYTHONIOENCODING": "ascii"})
    assert done.stdout.startswith("\\u72ac.png\t")


def test_a_reader_that_stops_early_is_no_error(bundle, corpus):
    done = sh(
        "sh", "-c", 'capsight caption "$0" . | true', bundle, cwd=corpus.val_images()[0].parent
    )
    assert done.stderr == ""


def test_a_prompt_and_a_limit(caption, corpus):
    image = corpus.val_images()[0]
    assert caption(image, "--prompt", "A Red")[0]["caption"].startswith("a red")
    assert caption(image, "--prompt", "A Red", "--max-steps", 1)[0]["caption"] == "a red"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["absent.png"], "absent.png does not exist"),
        (["--prompt", "犬"], "in no training caption"),
        (["--prompt", "a " * 40], "Shorten it"),
        (["--beam-size", "0"], "beam_size cannot be 0"),
        (["--nucleus-size", "2"], "nucleus_size cannot be 2"),
    ],
)
def test_mistakes_are_explained(bundle, corpus, capsys, flags, message):
    assert main(["caption", bundle, str(corpus.val_images()[0]), *flags]) == 1
    assert message in capsys.readouterr().err


def test_attention_draws_one_picture_per_image(caption, corpus, tmp_path):
    image = corpus.val_images()[0]
    results = caption(image, image, "--attention", tmp_path / "maps")
    assert sorted(map(str, (tmp_path / "maps").iterdir())) == [r["attention"] for r in results]


def test_a_word_is_lit_where_its_pieces_looked():
    maps = torch.tensor([[[1.0, 0], [0, 0]], [[0, 1], [0, 0]], [[0, 0], [0, 1]]])
    words = maps_by_word([" a", " ri", "ng"], maps)
    assert [(word, m.tolist()) for word, m in words] == [
        ("a", [[1, 0], [0, 0]]),
        ("ring", [[0, 0.5], [0, 0.5]]),
    ]
    sheet = draw_attention(np.array(Image.new("RGB", (8, 8), "red")), "a ring", words)
    left, right = (sheet.getpixel((sheet.width - x, 100))[0] for x in (190, 30))
    assert left < 40 < 250 < right


def test_links_that_lead_in_a_circle_give_each_image_once(caption, corpus, tmp_path):
    photos, other = tmp_path / "photos", tmp_path / "other"
    for folder, image in zip((photos, other), corpus.val_images(), strict=False):
        folder.mkdir()
        shutil.copy(image, folder / "a.png")
    (photos / "more").symlink_to(other)
    (other / "back").symlink_to(photos)
    found = [row["image"] for row in caption(photos)]
    assert found == [str(photos / "a.png"), str(photos / "more/a.png")]


def test_a_files_name_adds_no_line_or_column_to_the_output(bundle, corpus, tmp_path, capsys):
    shutil.copy(corpus.val_images()[0], tmp_path / "a\tb\n\x1b[2J.png")
    assert main(["caption", bundle, str(tmp_path)]) == 0
    (line,) = capsys.readouterr().out.splitlines()
    assert line.split("\t")[0] == rf"{tmp_path}/a\tb\n\x1b[2J.png"
