import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools.coco import COCO
from sklearn.metrics import average_precision_score
from sklearn.model_selection import GridSearchCV
from sklearn.preprocessing import normalize
from sklearn.svm import LinearSVC

import capsight
from capsight.cli.main import main
from capsight.evaluation.caption_samples import Prediction, write_samples
from capsight.evaluation.tasks import recipes
from capsight.evaluation.tasks.retrieval import recalls
from support import evaluated, loss_on, targets_of, tiny_config, write_image
from writers import voc

TUNING = {"epochs": 2, "batch_size": 8, "checks": 2}
LABELLED = [
    {"kind": "linear_probe"},
    {"kind": "linear_probe", "rates": [0.01, 0.1]},
    {"kind": "knn"},
    {"kind": "low_shot", "shots": [1, 2], "draws": 2},
    {"kind": "svm", "resolution": 48},
    {"kind": "augmented_linear", **TUNING},
    {"kind": "finetune", **TUNING},
]


@pytest.fixture(scope="module")
def trained(corpus):
    return corpus.train({"train.steps": 20, "runtime.validate_every": 20})[0]


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    """Classes that any backbone can tell apart."""
    folder, random = tmp_path_factory.mktemp("colours"), np.random.default_rng(0)
    for split, count in (("train", 12), ("val", 2), ("test", 4)):
        for channel, name in enumerate(("red", "green", "blue")):
            for number in range(count):
                colour = random.integers(0, 50, 3) + 200 * np.eye(3, dtype=int)[channel]
                write_image(folder / split / name / f"{number}.png", tuple(colour.tolist()))
    return folder


@pytest.mark.parametrize("task", [*LABELLED, {"kind": "captions"}, {"kind": "retrieval"}], ids=str)
def test_no_result_depends_on_the_batch_size(corpus, trained, tmp_path, task):
    task = task | {"data": corpus.folder / ("classes" if task in LABELLED else "prepared")}
    small, large = (
        evaluated(trained, task, tmp_path / str(size), {"runtime.eval_batch_size": size})
        for size in (7, 64)
    )
    assert small == pytest.approx(large, rel=1e-4)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("task", LABELLED, ids=str)
def test_an_easy_task_is_solved_and_the_test_labels_decide_nothing(
    corpus, colours, tmp_path, task, device
):
    bundle, on_device = corpus.bundle(), {"runtime.device": device}
    before = {name: value.clone() for name, value in bundle.network.state_dict().items()}
    task = task | ({"epochs": 8} if "checks" in task else {})
    right = evaluated(bundle, task | {"data": colours}, tmp_path, on_device)
    headline = next(name for name in ("top1", "map", "top1_at_2") if name in right)
    assert right[headline] == 1
    torch.testing.assert_close(bundle.network.cpu().state_dict(), before, rtol=0, atol=0)

    swapped = shutil.copytree(colours, tmp_path / "swapped")
    for old, new in (("red", "x"), ("green", "red"), ("blue", "green"), ("x", "blue")):
        (swapped / "test" / old).rename(swapped / "test" / new)
    wrong = evaluated(bundle, task | {"data": swapped}, tmp_path, on_device)
    assert wrong[headline] < (0.5 if headline == "map" else 0.01)
    chosen = {"l2", "rate", "k", "best_step"} & set(right)
    assert [wrong[name] for name in chosen] == [right[name] for name in chosen]


def test_features_are_made_once_until_the_weights_the_view_or_the_data_change(
    corpus, colours, tmp_path
):
    bundle, seen, data = corpus.bundle(), [], shutil.copytree(colours, tmp_path / "data")
    bundle.network.backbone.register_forward_hook(lambda _, images, __: seen.append(len(images[0])))

    def images_seen(**task):
        seen.clear()
        evaluated(bundle, {"kind": "knn", "data": data} | task, tmp_path)
        return sum(seen)

    assert [images_seen(), images_seen(kind="low_shot"), images_seen(resolution=32)] == [54, 0, 54]
    bundle.network.backbone.conv1.weight.data[0] += 1
    assert images_seen() == 54
    write_image(data / "test/red/new.png")
    assert images_seen() == 1


def test_the_untrained_baseline_is_the_starting_backbone(corpus, tmp_path):
    bundle, task = corpus.bundle(), {"kind": "linear_probe", "data": corpus.folder / "labelled"}
    before = evaluated(bundle, task, tmp_path)
    assert before["top1"] == before["top1_untrained"]
    bundle.network.backbone.conv1.weight.data.zero_()
    after = evaluated(bundle, task, tmp_path)
    assert (after["top1"], after["top1_untrained"]) == (0.2, before["top1"])


@pytest.mark.parametrize(
    ("kind", "moves", "rates"),
    [("augmented_linear", False, [0.3, 0.15, 0.0073]), ("finetune", True, [0.025, 0.025, 0.00025])],
)
def test_the_two_trained_protocols(corpus, colours, tmp_path, monkeypatch, kind, moves, rates):
    jobs, train = [], recipes.train
    monkeypatch.setattr(recipes, "train", lambda job, *rest: jobs.append(job) or train(job, *rest))
    bundle, task = corpus.bundle(), {"kind": kind, "data": colours, "epochs": 2.5, "batch_size": 9}
    evaluated(bundle, task, tmp_path, {"runtime.log_every": 1})
    states = [n.backbone.state_dict().values() for n in (jobs[0].network, bundle.network)]
    assert {not torch.equal(*pair) for pair in zip(*states, strict=True)} == {moves}
    history = json.loads((tmp_path / "task/training.json").read_text())
    assert [history[step]["lr/head"] for step in (0, 5, 9)] == pytest.approx(rates, rel=0.01)
    assert jobs[0].optimizer.weight_decay == (1e-4 if moves else 0)


def test_the_voc07_protocol_equals_its_plain_rendering(corpus, tmp_path):
    random, box = np.random.default_rng(0), (1, 1, 9, 9)
    # 1 is there, -1 difficult, 0 absent.
    marks = {split: random.choice([1, 0, -1], (30, 2)) for split in ("trainval", "test")}
    objects = {
        split: [
            [(name, mark < 0, box) for name, mark in zip("ab", row, strict=True) if mark]
            for row in value
        ]
        for split, value in marks.items()
    }
    root = voc(tmp_path / "VOC2007", objects)
    for path in (root / "JPEGImages").iterdir():
        Image.fromarray(random.integers(0, 256, (3, 4, 3), np.uint8)).resize((60, 40)).save(path)
    (root / "ImageSets/Main/trainval.txt").rename(root / "ImageSets/Main/train.txt")
    keys = (root / "ImageSets/Main/train.txt").read_text().split()
    (root / "ImageSets/Main/train.txt").write_text("\n".join(keys[:20]))
    (root / "ImageSets/Main/val.txt").write_text("\n".join(keys[20:]))
    found = evaluated(corpus.bundle(), {"kind": "svm", "data": root}, tmp_path)

    corpus.bundle(tiny_config({"images": {"resolution": 224, "resize_to": 256}})).save(
        tmp_path / "b"
    )
    model = capsight.load(tmp_path / "b", device="cpu")
    train, test = (normalize(model.embed(sorted(root.glob(f"JPEGImages/{s}*")))) for s in marks)
    precisions = []
    for in_train, in_test in zip(marks["trainval"].T, marks["test"].T, strict=True):
        svm = LinearSVC(class_weight={1: 2, 0: 1}, max_iter=2000, random_state=0)
        search = GridSearchCV(svm, {"C": [0.01, 0.1, 1, 10]}, scoring="average_precision", cv=3)
        scores = search.fit(train, (in_train == 1).astype(int)).decision_function(test)
        precisions.append(average_precision_score(in_test[in_test >= 0], scores[in_test >= 0]))
    assert found["map"] == pytest.approx(np.mean(precisions))
    assert found["map_low"] < found["map"] < found["map_high"]


def test_captions_are_saved_as_coco_results(corpus, trained, tmp_path):
    metrics = evaluated(
        trained, {"kind": "captions", "data": corpus.folder / "captioned"}, tmp_path
    )
    assert metrics["bleu1"] > metrics["bleu4"] > 0 < metrics["rouge_l"]
    truth = COCO(corpus.folder / "captioned/annotations/captions_val.json")
    truth.dataset.setdefault("info", {})
    results = truth.loadRes(str(tmp_path / "task/coco_results.json"))
    predictions = json.loads((tmp_path / "task/predictions.json").read_text())
    assert {
        truth.imgs[a["image_id"]]["file_name"]: a["caption"] for a in results.anns.values()
    } == {entry["image"]: entry["caption"] for entry in predictions}


def test_users_text_stays_text_on_the_samples_page(tmp_path):
    markup = '"><script>alert(1)</script>'
    write_samples([(Image.new("RGB", (4, 4)), Prediction(markup, markup, [markup] * 2))], tmp_path)
    page = (tmp_path / "samples.html").read_text()
    assert ("<script>" in page, page.count("&#34;&gt;&lt;script&gt;")) == (False, 4)


@torch.no_grad()
def test_a_captions_likelihood_is_minus_its_loss(trained):
    captions, network = [[1, 9, 8, 2], [1, 7, 2], [1, 5, 6, 7, 8, 2]], trained.network
    feature_map = torch.randn(1, 64, 3, 3, generator=torch.Generator().manual_seed(0))
    losses = [loss_on(network, feature_map, [c]) for c in captions]
    found = network.objective.log_likelihoods(
        network, feature_map[0], targets_of(network, captions)
    )
    torch.testing.assert_close(found, -torch.stack(losses))


def test_recall():
    owners = torch.arange(24) // 2
    right = (owners == torch.arange(12)[:, None]).float()
    # However much likelier some captions are for every image.
    common = 100 * torch.arange(24.0)

    def at(likelihoods):
        found = recalls(likelihoods, owners)
        return [found[f"{way}_r{k}"] for way in ("image_to_text", "text_to_image") for k in (1, 5)]

    assert at(right + common) == [1, 1, 1, 1]
    assert at(0 * right + common) == [0, 0, 0, 0]
    assert at(right + 2 * right.roll(1, dims=0)) == [0, 1, 0, 1]


def test_the_command_compares_any_bundles(corpus, trained, colours, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    trained.save(tmp_path / "a|b")
    torch.save(trained.network.backbone.state_dict(), "weights.pt")
    assert (
        main(
            [
                "import",
                "weights.pt",
                "--out",
                "bare",
                "--set",
                "model.backbone.name=narrow_resnet8",
                "--set",
                "images.resolution=48",
            ]
        )
        == 0
    )
    (tmp_path / "tasks.yaml").write_text(
        f"evaluate:\n  near: {{kind: knn, data: {colours}}}\n"
        f"  said: {{kind: captions, data: {corpus.folder / 'prepared'}}}\n"
    )
    flags = ["--tasks", "tasks.yaml", "--cache", "cache", "--out", "out"]
    capsys.readouterr()
    assert main(["evaluate", "a|b", "bare", "--untrained", "--json", *flags]) == 0
    out, said = capsys.readouterr()
    results = json.loads(out)
    assert {model: list(tasks) for model, tasks in results.items()} == {
        **{"untrained": ["near", "said"], "a|b": ["near", "said"], "bare": ["near"]}
    }
    assert results["a|b"]["near"] == results["bare"]["near"]
    assert results["a|b"]["said"]["loss"] < results["untrained"]["said"]["loss"]
    assert "said passes over bare" in said
    table = (tmp_path / "out/results.md").read_text()
    assert "a\\|b" in table
    assert "100.0% (100.0 to 100.0)" in table
    assert (tmp_path / "out/2-bare/near/confusion.png").exists()

    for wrong, message in [
        (["--task", "said", *flags], "said can score no model"),
        (["--task", "naer", *flags], "Did you mean near?"),
        (
            ["--set", f"evaluate.far={{kind: detection, data: {colours}}}", *flags],
            "holds classes, but",
        ),
        (["--set", "evaluate.near.kind=kn", *flags], "Did you mean knn?"),
        (["--set", "evaluate.near.data=absent", *flags], "absent does not exist"),
        ([], "There are no tasks here"),
    ]:
        assert main(["evaluate", "bare", *wrong]) == 1
        assert message in capsys.readouterr().err
