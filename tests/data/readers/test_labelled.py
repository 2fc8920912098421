import json
import shutil
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from capsight.config.sections.data import SourceConfig
from capsight.data.readers import open_source
from capsight.data.shards import Shards
from capsight.errors import CapsightError
from support import inspected, prepare_from, write_image
from writers import png, voc, write_json


def labels_by_name(found):
    return {s["image"].rpartition("/")[2]: s["labels"] for s in found["samples"]}


@pytest.mark.parametrize("splits", [("train/", "val/"), ("", "")])
def test_class_folders_read_alike_from_a_folder_and_a_tar(tmp_path, splits):
    folder, (train, val) = tmp_path / "set", splits
    names = [f"{train}train/1.png", f"{train}cat/deeper/2.JPG", f"{train}cat/._2.JPG"]
    for shade, name in enumerate([*names, f"{val}train/3.png"]):
        write_image(folder / name, (shade * 50, 0, 0))
    (folder / train / "cat/Thumbs.db").write_text("litter")
    (folder / train / "cat/no suffix").write_bytes(png(9))
    (folder / train / "cat/phone.HEIC").write_text("unreadable")
    with tarfile.open(tmp_path / "set.tar.gz", "w:gz") as archive:
        archive.add(folder, "set")
    (folder / train / "cat/loop").symlink_to(folder)
    for found in map(inspected, (folder, tmp_path / "set.tar.gz")):
        assert (found["format"], found["classes"], found["skipped"]) == ("class_folders", 2, 1)
        assert labels_by_name(found) == {
            **{"1.png": ["train"], "3.png": ["train"], "2.JPG": ["cat"], "no suffix": ["cat"]}
        }


def test_a_given_val_split_is_reported_on_so_nothing_is_chosen_on_it(tmp_path):
    for shade, name in enumerate(["train/a/0", "train/a/1", "train/b/2", "val/b/3"]):
        write_image(tmp_path / f"{name}.png", (shade, 0, 0))
    found = inspected(tmp_path)
    assert found["splits"] == {"train": 2, "val": 1, "test": 1}
    assert found["samples"][-1]["image"] == "val/b/3.png"
    write_image(tmp_path / "val/fox/4.png")
    with pytest.raises(CapsightError, match="fox is in the test split only"):
        inspected(tmp_path)


def test_voc(tmp_path):
    box = (1, 1, 10, 20)
    images = {"trainval": [[("person", False, box), ("dog", True, box)]] * 5, "test": [[]] * 2}
    root = voc(tmp_path / "set" / "VOCdevkit" / "VOC2007", images)
    (root / "Annotations/trainval002.xml").write_text("<annotation><object>")
    (root / "Annotations/trainval003.xml").write_text('<!DOCTYPE a [<!ENTITY b "c">]><a>&b;</a>')
    (root / "Annotations/trainval004.xml").write_text("<a>" * 100 + "</a>" * 100)
    (root / "Annotations/test001.xml").unlink()
    found = inspected(tmp_path / "set")
    assert (found["format"], found["classes"], found["skipped"]) == ("voc", 2, 4)
    assert labels_by_name(found) == {
        "trainval000": ["person"],
        "trainval001": ["person"],
        "test000": [],
    }
    for cause in ("002.xml: not a VOC", "entities", "nested deeper", "test001.xml: it does not"):
        assert cause in str(found["problems"])
    sample = next(open_source(str(root), SourceConfig()).records())
    assert sample.objects["instances"][1] == {
        **{"label": 0, "box": [0, 0, 10, 20], "area": 200, "ignored": True}
    }


def test_inaturalist(tmp_path):
    for split, ids in {"train": (0, 1, 2), "val": (3,)}.items():
        names = {i: f"train_val2018/Aves/{i % 2}/{i}.jpg" for i in ids}
        for i, name in names.items():
            write_image(tmp_path / name, (i * 60, 0, 0))
        dataset = {
            "images": [{"id": i, "file_name": name} for i, name in names.items()],
            "annotations": [{"id": i, "image_id": i, "category_id": i % 2} for i in ids],
            "categories": [{"id": 1, "name": "Pica pica"}, {"id": 0, "name": "Bubo bubo"}],
        }
        write_json(tmp_path / f"{split}2018.json", dataset)
    write_json(tmp_path / "test2018.json", {"images": [{"id": 9, "file_name": "9.jpg"}]})
    write_json(tmp_path / "categories.json", dataset["categories"])
    found = inspected(tmp_path)
    assert (found["format"], found["splits"]["test"]) == ("inaturalist", 1)
    assert labels_by_name(found) == {
        f"{i}.jpg": [["Bubo bubo", "Pica pica"][i % 2]] for i in range(4)
    }


def test_cifar_binary(tmp_path):
    planes = np.random.default_rng(0).integers(0, 256, (4, 3, 32, 32), np.uint8)
    records = [bytes([label]) + planes[i].tobytes() for i, label in enumerate((3, 0, 10, 9))]
    folder = tmp_path / "set" / "cifar-10-batches-bin"
    folder.mkdir(parents=True)
    (folder / "data_batch_1.bin").write_bytes(b"".join(records[:3]) + records[0][:99])
    (folder / "test_batch.bin").write_bytes(records[3])
    counts = prepare_from(tmp_path / "set", tmp_path / "out", max_skipped_share=0.5)
    test = Shards(tmp_path / "out", "test")
    assert (counts["skipped_images"], test.classes[test.value(0, "labels")[0]]) == (2, "truck")
    np.testing.assert_array_equal(test.image(0), planes[3].transpose(1, 2, 0))


def test_parquet_with_class_labels(tmp_path):
    rows = [{"img": {"bytes": png(i), "path": None}, "label": i % 3 - 1} for i in range(6)]
    features = {
        "img": {"_type": "Image"},
        "label": {"names": ["cat", "dog"], "_type": "ClassLabel"},
    }
    about = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pa.Table.from_pylist(rows, metadata=about), tmp_path / "train.parquet")
    found = inspected(tmp_path)
    assert sorted(s["labels"][0] for s in found["samples"]) == ["cat", "cat", "dog", "dog"]
    assert found["skipped"] == 2


def test_real_coco_instances(shared_data, tmp_path):
    found = inspected(shared_data / "coco/annotations/instances_val2017.json")
    assert (found["format"], found["images"], found["classes"]) == ("coco_instances", 50, 80)
    prepare_from(shared_data / "coco", tmp_path / "out", labels=True)
    shards = Shards(tmp_path / "out", "val")
    assert [shards.classes[i] for i in (0, 1, 80)] == ["background", "person", "toothbrush"]
    row = next(shards.column_by_shard("key")).index("000000397133.jpg")
    assert {"person", "oven"} < {shards.classes[label] for label in shards.value(row, "labels")}


def test_real_lvis_names_its_images_as_coco_2017_does(shared_data, tmp_path):
    write_image(tmp_path / "val2017/000000266409.jpg", size=(640, 480))
    path = shared_data / "lvis/lvis_val_100.json"
    for images in (tmp_path, tmp_path / "val2017"):
        found = inspected(path, images=str(images))
        assert (found["format"], found["images"], found["skipped"]) == ("lvis", 1, 99)
    write_image(tmp_path / "val2017/000000266409.jpg", size=(480, 640))
    assert "was annotated at 640 x 480" in str(inspected(path, images=str(tmp_path))["problems"])


def test_labels_are_the_shapes_that_the_captions_name(corpus):
    for sample in inspected(corpus.folder / "captioned", labels=True)["samples"]:
        assert sample["labels"]
        assert set(sample["labels"]) <= set(sample["captions"][0].split())


def test_faults_in_the_instances_are_explained(corpus, tmp_path):
    folder = shutil.copytree(corpus.folder / "captioned", tmp_path / "set")
    path = folder / "annotations" / "instances_val.json"
    dataset = json.loads(path.read_text())
    dataset["annotations"][2]["category_id"] = 77
    path.write_text(json.dumps(dataset))
    with pytest.raises(CapsightError, match=r"instances_val\.json, image id \d+: its category 77"):
        inspected(folder, labels=True)
    path.unlink()
    with pytest.raises(CapsightError, match=r"instances_val\.json does not exist"):
        inspected(folder, labels=True)
