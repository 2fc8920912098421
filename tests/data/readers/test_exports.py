"""What other tools write, read as they mean it."""

import json
import shutil
import unicodedata

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from capsight.config.sections.data import DataConfig, SourceConfig
from capsight.data.prepare import chunks
from capsight.data.prepare.rows import Rules, check
from capsight.data.prepare.source_paths import hashable
from capsight.data.prepare.splits import with_expected_splits
from capsight.data.readers import open_source
from capsight.data.samples import Sample
from capsight.data.shards import Shards
from capsight.errors import CapsightError
from capsight.utils.files import folder_digest
from support import inspected, prepare_from
from writers import csv_text, label_studio, png, write_tar, write_tree, write_workbook, zipped

BOAT, PEARS = "A green boat at a post", "Three pears on a plate"
CAPTIONED = {"a.png": ("train", [BOAT]), "b.png": ("train", [PEARS])}
CAPTIONS_BY_SPLIT = {"a.png": ("train", [BOAT]), "b.png": ("val", [PEARS])}
LABELLED = {"a.png": ("train", ["cat"]), "b.png": ("train", ["dog"])}
LABELS_BY_SPLIT = {"a.png": ("train", ["cat"]), "b.png": ("val", ["dog"])}
BOTH = ["a.png", "b.png"]


def table(*rows):
    return csv_text(rows)


def coco(name, category, categories):
    return {
        "images": [{"id": 1, "file_name": name}],
        "annotations": [{"image_id": 1, "category_id": category, "bbox": [1, 1, 4, 4]}],
        "categories": [{"id": key, "name": value} for key, value in categories.items()],
    }


def chat(image, answer):
    turns = [("human", "<image>\nWhat is it?"), ("gpt", answer), ("human", "Sure?"), ("gpt", "Yes")]
    return {
        "id": "x1",
        "image": image,
        "conversations": [{"from": f, "value": v} for f, v in turns],
    }


def messages(image, answer):
    said = [{"type": "text", "text": answer}]
    turns = [
        {"role": "user", "content": [{"type": "image"}]},
        {"role": "assistant", "content": said},
    ]
    return json.dumps({"images": [image], "messages": turns})


def task(image, kind, value):
    result = {"type": kind, "from_name": "what", "value": value}
    return {"data": {"image": image}, "annotations": [{"result": [result]}]}


def voc_xml(name):
    box = "<xmin>1</xmin><ymin>1</ymin><xmax>5</xmax><ymax>5</ymax>"
    return f"<annotation><object><name>{name}</name><bndbox>{box}</bndbox></object></annotation>"


EXPORTS = {
    "FiftyOne's COCO, each split with its own ids": (
        "coco_instances",
        [
            *("train/data/a.png", ("train/labels.json", coco("a.png", 0, {0: "cat"}))),
            *("validation/data/b.png", ("validation/labels.json", coco("b.png", 0, {0: "dog"}))),
        ],
        LABELS_BY_SPLIT,
    ),
    "FiftyOne's classifications": (
        "keyed_json",
        [
            "data/a.png",
            "data/b.png",
            ("labels.json", {"classes": ["dog", "cat"], "labels": {"a": 1, "b": 0}}),
        ],
        LABELLED,
    ),
    "CVAT's COCO": (
        "coco_instances",
        [
            *("images/Train/a.png", "images/Validation/b.png"),
            ("annotations/instances_Train.json", coco("a.png", 1, {1: "cat", 2: "dog"})),
            ("annotations/instances_Validation.json", coco("b.png", 2, {1: "cat", 2: "dog"})),
        ],
        LABELS_BY_SPLIT,
    ),
    "Ultralytics' YOLO": (
        "yolo",
        [
            *("images/train/a.png", ("labels/train/a.txt", "1 0.5 0.5 0.2 0.2\n")),
            *("images/val/b.png", ("labels/val/b.txt", "0 0.1 0.1 0.5 0.1 0.3 0.6\n")),
            ("data.yaml", "names:\n  0: dog\n  1: cat\n"),
        ],
        LABELS_BY_SPLIT,
    ),
    "Roboflow's YOLO": (
        "yolo",
        [
            *("train/images/a.png", ("train/labels/a.txt", "0 0.5 0.5 0.2 0.2")),
            *("valid/images/b.png", ("valid/labels/b.txt", "1 0.5 0.5 0.2 0.2")),
            *[("data.yaml", "nc: 2\nnames: ['cat', 'dog']\n"), ("README.roboflow.txt", "About")],
        ],
        LABELS_BY_SPLIT,
    ),
    "Darknet's YOLO": (
        "yolo",
        [
            *(
                "obj/a.png",
                ("obj/a.txt", "0 .5 .5 .2 .2"),
                "obj/b.png",
                ("obj/b.txt", "1 .5 .5 .2 .2 0.9"),
            ),
            *[
                ("obj.names", "cat\ndog\n"),
                ("train.txt", "data/obj/a.png"),
                ("valid.txt", "data/obj/b.png"),
            ],
        ],
        LABELS_BY_SPLIT,
    ),
    "Roboflow's VOC": (
        "voc",
        [
            "train/a.png",
            ("train/a.xml", voc_xml("cat")),
            "valid/b.png",
            ("valid/b.xml", voc_xml("dog")),
        ],
        LABELS_BY_SPLIT,
    ),
    "Roboflow's column for each class": (
        "csv",
        [
            *("train/a.png", ("train/_classes.csv", "filename, cat, dog\na.png, 1, 0\n")),
            *("valid/b.png", ("valid/_classes.csv", "filename, cat, dog\nb.png, 0, 1\n")),
        ],
        LABELS_BY_SPLIT,
    ),
    "Label Studio's choices": (
        "label_studio",
        [
            *("pics/a.png", "pics/b.png"),
            (
                "export.json",
                [
                    task(f"/data/local-files/?d=mine/pics/{n}", "choices", {"choices": value})
                    for n, (_, value) in LABELLED.items()
                ],
            ),
        ],
        LABELLED,
    ),
    "Label Studio's CSV": (
        "csv",
        [
            *BOTH,
            (
                "project-1.csv",
                table(
                    ("annotation_id", "annotator", "said", "captioning", "created_at", "lead_time"),
                    (
                        1,
                        "a@example.org",
                        BOAT,
                        "/data/upload/1/1f0e9c2a-a.png",
                        "2024-03-01T10:00:00Z",
                        3.5,
                    ),
                    (
                        2,
                        "a@example.org",
                        json.dumps({"text": [PEARS]}),
                        "/data/upload/1/0f0e9c2a-b.png",
                        "2024-03-01T10:00:00Z",
                        3,
                    ),
                ),
            ),
        ],
        CAPTIONED,
    ),
    "LLaVA": (
        "jsonl",
        [*BOTH, ("chat.json", [chat("a.png", BOAT), chat("b.png", PEARS)])],
        CAPTIONED,
    ),
    "chat messages": (
        "jsonl",
        [*BOTH, ("chat.jsonl", f"{messages('a.png', BOAT)}\n{messages('b.png', PEARS)}")],
        CAPTIONED,
    ),
    "a list under a key": (
        "jsonl",
        [
            *BOTH,
            (
                "x.json",
                {
                    "version": 1,
                    "annotations": [
                        {"image_id": "a", "caption": BOAT},
                        {"image_id": "b", "caption": PEARS},
                    ],
                },
            ),
        ],
        CAPTIONED,
    ),
    "labels by image": (
        "keyed_json",
        [*BOTH, ("x.json", {"a.png": {"class": "cat"}, "b.png": {"class": "dog"}})],
        LABELLED,
    ),
    "JSON beside each image": (
        "sidecars",
        [*BOTH, ("a.json", {"prompt": BOAT, "seed": 1}), ("b.json", {"prompt": PEARS})],
        CAPTIONED,
    ),
    "a label beside each image": (
        "sidecars",
        [*BOTH, ("a.json", {"label": "cat"}), ("b.cls", "dog")],
        LABELLED,
    ),
    "captions in a twin folder": (
        "sidecars",
        ["Images/a.png", "Images/b.png", ("Captions/a.txt", BOAT), ("Captions/b.txt", PEARS)],
        CAPTIONED,
    ),
    "text files in wrapped split folders": (
        "sidecars",
        [
            "test data/Train Set/a.png",
            ("test data/Train Set/a.txt", BOAT),
            "test data/val_images/b.png",
            ("test data/val_images/b.txt", PEARS),
        ],
        CAPTIONS_BY_SPLIT,
    ),
    "metadata deep in split folders": (
        "csv",
        [
            *(
                "train/may/a.png",
                ("train/may/metadata.csv", table(("file_name", "text"), ("a.png", BOAT))),
            ),
            *(
                "val/june/b.png",
                ("val/june/metadata.csv", table(("file_name", "text"), ("b.png", PEARS))),
            ),
        ],
        CAPTIONS_BY_SPLIT,
    ),
    "bare names above split folders": (
        "csv",
        [
            "images/train/a.png",
            "images/val/b.png",
            ("all.csv", table(("id", "text"), ("a", BOAT), ("b", PEARS))),
        ],
        CAPTIONS_BY_SPLIT,
    ),
    "one COCO file above split folders": (
        "coco",
        [
            *("train/a.png", "val/b.png"),
            (
                "captions.json",
                {
                    "images": [
                        {"id": 1, "file_name": "train/a.png"},
                        {"id": 2, "file_name": "val/b.png"},
                    ],
                    "annotations": [
                        {"image_id": 1, "caption": BOAT},
                        {"image_id": 2, "caption": PEARS},
                    ],
                },
            ),
        ],
        CAPTIONS_BY_SPLIT,
    ),
    "folders in another case and form": (
        "csv",
        [
            *(unicodedata.normalize("NFD", "Été/Forêt/a.png"), "PICS/b.png"),
            (
                "data.csv",
                table(("image", "text"), ("été/forêt/a.png", BOAT), ("pics/B.png", PEARS)),
            ),
        ],
        CAPTIONED,
    ),
    "URLs whose files are at hand": (
        "csv",
        [*BOTH, ("data.csv", f"url,text\ns3://gone/x/a.png,{BOAT}\ns3://gone/b.png,{PEARS}")],
        CAPTIONED,
    ),
    "a zip with a folder in it": (
        "csv",
        [
            ("photos.zip", zipped("photos/a.png", "photos/b.png", "__MACOSX/._a.png")),
            ("data.csv", table(("image", "text"), ("a.png", BOAT), ("b.png", PEARS))),
        ],
        CAPTIONED,
    ),
    "a zip for each split": (
        "class_folders",
        [("train.zip", zipped("cat/a.png", "dog/c.png")), ("val.zip", zipped("dog/b.png"))],
        LABELS_BY_SPLIT | {"c.png": ("train", ["dog"])},
    ),
    "Kaggle's": (
        "csv",
        [
            *("train/a.png", "train/b.png", "test/c.png", ("test.csv", "id\nc\n")),
            *[
                ("train.csv", "id,species\na,cat\nb,dog\n"),
                ("sample_submission.csv", "id,species\nc,cat\n"),
            ],
        ],
        LABELLED,
    ),
    "fastai's": (
        "csv",
        [*BOTH, ("x.csv", "path,label,is_valid\na.png,cat,False\nb.png,dog,True")],
        LABELS_BY_SPLIT,
    ),
    "Tiny ImageNet": (
        "tiny_imagenet",
        [
            *(
                "t/train/n01/images/a.png",
                "t/train/n02/images/c.png",
                "t/val/images/b.png",
                "t/test/images/d.png",
            ),
            *[
                ("t/train/n01/n01_boxes.txt", "a.png\t0\t0\t5\t5"),
                ("t/words.txt", "n01\tcat, true cat\nn02\tdog\n"),
            ],
            ("t/val/val_annotations.txt", "b.png\tn02\t0\t0\t5\t5\n"),
        ],
        LABELS_BY_SPLIT | {"c.png": ("train", ["dog"])},
    ),
    "splits that repeat their name": (
        "class_folders",
        [
            "seg_train/seg_train/cat/a.png",
            "seg_train/seg_train/dog/c.png",
            "seg_val/seg_val/Dog/b.png",
        ],
        LABELS_BY_SPLIT | {"c.png": ("train", ["dog"])},
    ),
    "splits with the dataset's name": (
        "class_folders",
        ["pets_train/cat/a.png", "pets_train/dog/c.png", "pets_valid/dog/b.png"],
        LABELS_BY_SPLIT | {"c.png": ("train", ["dog"])},
    ),
    "a zip that stands for a folder": (
        "csv",
        [
            ("pics.zip", zipped(*BOTH)),
            ("x.csv", f"```csv\nimage,text\npics/a.png,{BOAT}\npics/b.png,{PEARS}\n```"),
        ],
        CAPTIONED,
    ),
    "Flickr8k's two archives, unpacked side by side": (
        "flickr",
        [
            "Flicker8k_Dataset/a.png",
            "Flicker8k_Dataset/b.png",
            ("Flickr8k_text/x.token.txt", f"a.png#0\t{BOAT}\nb.png#0\t{PEARS}"),
        ],
        CAPTIONED,
    ),
    "split folders further down": (
        "csv",
        [
            "x/y/p_train/a.png",
            "x/y/p_val/b.png",
            (
                "x.csv",
                table(("file", "text"), ("x/y/p_train/a.png", BOAT), ("x/y/p_val/b.png", PEARS)),
            ),
        ],
        CAPTIONS_BY_SPLIT,
    ),
    "a validation folder alone": (
        "csv",
        [
            "valid/a.png",
            "val/b.png",
            ("x.csv", table(("file", "text"), ("valid/a.png", BOAT), ("val/b.png", PEARS))),
        ],
        CAPTIONS_BY_SPLIT,
    ),
    "splits in a column of any name": (
        "csv",
        [*BOTH, ("x.csv", "file,labels,data set\na.png,cat,train\nb.png,dog,valid")],
        LABELS_BY_SPLIT,
    ),
    "pandas' columns": (
        "keyed_json",
        [
            *BOTH,
            ("x.json", {"image": {"0": "a.png", "1": "b.png"}, "text": {"0": BOAT, "1": PEARS}}),
        ],
        CAPTIONED,
    ),
    "a list for each column": (
        "keyed_json",
        [*BOTH, ("x.json", {"images": BOTH, "text": [BOAT, PEARS]})],
        CAPTIONED,
    ),
    "keyed under a key": (
        "keyed_json",
        [*BOTH, ("x.json", {"all": {"a.png": BOAT, "b.png": PEARS}})],
        CAPTIONED,
    ),
    "Caffe's list": (
        "csv",
        [*BOTH, "c.png", "d.png", ("train.txt", "a.png 0\nb.png 1\nc.png 1\nd.png 1\n")],
        {f"{name}.png": ("train", [label]) for name, label in zip("abcd", "0111", strict=True)},
    ),
    "splits inside classes": (
        "class_folders",
        ["cat/train/a.png", "dog/train/c.png", "dog/val/b.png"],
        LABELS_BY_SPLIT | {"c.png": ("train", ["dog"])},
    ),
}


def read(path, labelled=False, config=None):
    source = open_source(str(path), config or SourceConfig(), labelled)
    records = list(source.records())
    assert all(isinstance(record, Sample) and record.image.is_file() for record in records), records
    assert source.splits == {record.split for record in records}
    return source.format, {
        record.image.name: (
            record.split,
            [*record.captions, *(source.classes[n] for n in record.labels)],
        )
        for record in records
    }


@pytest.mark.parametrize("name", EXPORTS)
def test_an_export(tmp_path, name):
    format, files, expected = EXPORTS[name]
    assert read(write_tree(tmp_path, files)) == (format, expected)


@pytest.mark.parametrize("name", [name for name in EXPORTS if "zip" not in name])
def test_an_export_as_it_was_downloaded(tmp_path, name):
    format, files, expected = EXPORTS[name]
    archive = shutil.make_archive(
        tmp_path / "got/export", "zip", write_tree(tmp_path / "set", files)
    )
    assert read(archive) == read(tmp_path / "got") == (format, expected)


def test_label_studio_with_the_original_files_and_open_tasks(tmp_path):
    path = label_studio(tmp_path)
    path.write_text(
        json.dumps([{"data": {"photo": "x.png"}, "annotations": []}, *json.loads(path.read_text())])
    )
    found = inspected(tmp_path)
    assert (found["format"], found["images"], found["captions"], found["skipped"]) == (
        "label_studio",
        4,
        5,
        0,
    )
    assert found["problems"] == [f"{path}, item 0: this task has no annotation"]


REGION = {"x": 25, "y": 25, "width": 50, "height": 50, "rectanglelabels": ["cat"]}


@pytest.mark.parametrize(
    "annotations",
    [
        [("a.txt", "0 0.5 0.5 0.5 0.5"), ("classes.txt", "cat")],
        [("a.txt", "0 0.25 0.25 0.75 0.25 0.75 0.75"), ("classes.txt", "cat")],
        [
            ("a.txt", "0 0.5 0.5 0.5 0.5 0.1 0.1 2 0.9 0.9 2"),
            ("x.yaml", "kpt_shape: [2, 3]\nnames: [cat]"),
        ],
        [("x.json", [task("a.png", "rectanglelabels", REGION)])],
        [("x.csv", table(("image", "label"), ("a.png", json.dumps([REGION]))))],
        [("x.csv", "filename,width,height,class,xmin,ymin,xmax,ymax\na.png,20,12,cat,5,3,15,9")],
    ],
)
def test_boxes_arrive_in_pixels(tmp_path, annotations):
    source = open_source(str(write_tree(tmp_path / "set", ["a.png", *annotations])), SourceConfig())
    row, _ = check(next(source.records()), Rules(source.kind))
    (thing,) = json.loads(row["objects"])["instances"]
    assert (source.kind, source.classes, thing["box"], thing["area"]) == (
        "objects",
        ["cat"],
        [5, 3, 10, 6],
        60,
    )


def test_faults_in_yolo_files_are_listed_by_line(tmp_path):
    lines = {
        "a": "0 .5 .5 .1 .1\n7 .5 .5 .1 .1",
        "b": "0 50 50 10 10",
        "c": "0 .5 .5 .1 .1",
        "d": "",
    }
    files = [
        *(f"{name}.png" for name in "abcde"),
        *((f"{n}.txt", value) for n, value in lines.items()),
    ]
    found = inspected(write_tree(tmp_path, [*files, ("classes.txt", "cat")]))
    assert sorted(sample["labels"] for sample in found["samples"]) == [[], [], ["cat"]]
    assert [problem.removeprefix(f"{tmp_path}/")[:37] for problem in found["problems"]] == [
        "a.txt, line 2: its class is 7, but on",
        "b.txt, line 1: its numbers are not sh",
    ]


def test_roboflows_project_is_no_class(tmp_path):
    about = coco("a.png", 1, {0: "pets", 1: "cat"})
    for category, above in zip(about["categories"], ("none", "pets"), strict=True):
        category["supercategory"] = above
    write_tree(tmp_path, ["a.png", ("_annotations.coco.json", about)])
    assert open_source(str(tmp_path), SourceConfig()).classes == ["cat"]


def test_img2dataset_is_read_from_disk_also_by_its_table(tmp_path):
    write_tree(tmp_path, ["00000/000000000.png", ("00000/000000000.txt", BOAT)])
    rows = [
        {"caption": BOAT, "url": "s3://gone/0.jpg", "key": "000000000", "status": "success"},
        {
            "caption": PEARS,
            "url": "s3://gone/1.jpg",
            "key": "000000001",
            "status": "failed_to_download",
        },
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "00000.parquet")
    for found in map(inspected, (tmp_path, tmp_path / "00000.parquet")):
        assert ([sample["captions"] for sample in found["samples"]], found["skipped"]) == (
            [[BOAT]],
            0,
        )


@pytest.mark.parametrize("packing", ["csv", "parquet", "webdataset"])
def test_captions_with_labels_serve_both_and_the_probe_is_tested_on_unseen_images(
    tmp_path, packing
):
    rows = [(f"{n}.png", f"Picture number {n} of them", str(10 - n % 3)) for n in range(60)]
    path = (
        write_tree(tmp_path, [(name, png(n)) for n, (name, *_) in enumerate(rows)]) / f"x.{packing}"
    )
    if packing == "csv":
        path.write_text(table(("image", "caption", "label"), *rows))
    elif packing == "parquet":
        found = [
            {"image": {"bytes": png(n), "path": r[0]}, "text": r[1], "label": int(r[2])}
            for n, r in enumerate(rows)
        ]
        pq.write_table(pa.Table.from_pylist(found), path)
    else:
        parts = (
            (f"{n}.{kind}", value)
            for n, r in enumerate(rows)
            for kind, value in (("png", png(n)), ("txt", r[1].encode()), ("cls", r[2].encode()))
        )
        path = write_tar(tmp_path / "x.tar", parts)
    captioned, labelled = (
        with_expected_splits(
            open_source(str(path), SourceConfig(), item), SourceConfig(validation_share=0.2)
        )
        for item in (False, True)
    )
    assert (captioned.kind, labelled.kind, labelled.classes) == (
        "captions",
        "classes",
        ["8", "9", "10"],
    )
    assert {s.key: labelled.classes[s.labels[0]] for s in labelled.records()} == {
        n: value for n, _, value in rows
    }
    tested = {record.key for record in labelled.records() if record.split == "test"}
    assert tested
    assert tested == {record.key for record in captioned.records() if record.split == "test"}
    assert packing == "webdataset" or inspected(path, label_column="label")["classes"] == 3


def test_several_labels_for_an_image(tmp_path):
    write_tree(
        tmp_path / "set", [*BOTH, ("x.csv", "image,labels\na.png,cat|dog\nb.png,dog\nb.png,fox")]
    )
    assert read(tmp_path / "set")[1] == {
        "a.png": ("train", ["cat", "dog"]),
        "b.png": ("train", ["dog", "fox"]),
    }
    assert open_source(str(tmp_path / "set"), SourceConfig()).kind == "objects"


def test_a_missing_image_is_not_replaced_by_its_namesake_in_another_split(tmp_path):
    write_tree(tmp_path, ["train/1.png", "val/0.png", "val/COCO_val_2.png"])
    for name in ("0.png", "C:/mine/train/0.png"):
        rows = (("image", "text"), (name, BOAT), ("1.png", PEARS), ("COCO_val_2.png", BOAT))
        (tmp_path / "train.csv").write_text(table(*rows))
        found = inspected(tmp_path / "train.csv")
        assert (found["images"], found["skipped"]) == (2, 1)


def test_nor_by_one_further_up(tmp_path):
    rows = table(("image", "text"), ("a.png", BOAT), ("b.png", PEARS), ("more/c.png", PEARS))
    found = inspected(
        write_tree(tmp_path, ["a.png", "day/b.png", "more/c.png", ("day/x.csv", rows)])
    )
    assert (found["images"], found["skipped"]) == (2, 1)


def test_a_table_beside_a_zip_is_watched_with_it(tmp_path):
    write_tree(tmp_path, EXPORTS["a zip with a folder in it"][1])
    path = str(tmp_path / "data.csv")
    _, config = hashable(path, DataConfig(), open_source(path, DataConfig()))
    assert config.images == str(tmp_path / "photos.zip")
    assert read(path, config=config)[1] == CAPTIONED


def test_a_zip_is_packed_alike_by_any_number_of_processes(tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "IMAGES_PER_SHARD", 4)
    (tmp_path / "x.zip").write_bytes(zipped(*(f"{n % 2}/{n}.png" for n in range(40))))
    for workers in (1, 2):
        prepare_from(tmp_path / "x.zip", tmp_path / str(workers), workers)
    assert folder_digest(tmp_path / "1") == folder_digest(tmp_path / "2")
    assert len(Shards(tmp_path / "2", ["train", "val", "test"])) == 40


def test_a_damaged_zip_is_named(tmp_path):
    content = zipped("cat/a.png", "dog/b.png")
    (tmp_path / "x.zip").write_bytes(content[:-30])
    with pytest.raises(CapsightError, match=r"x\.zip: this is not a whole zip file"):
        inspected(tmp_path / "x.zip")
    (tmp_path / "x.zip").write_bytes(content.replace(b"IHDR", b"IHDX", 1))
    assert "cat/a.png: Bad CRC" in inspected(tmp_path / "x.zip")["problems"][0]


def test_the_sheets_of_a_workbook(tmp_path):
    write_tree(tmp_path, BOTH)
    first, second = ([("image", "text"), item] for item in (("a.png", BOAT), ("b.png", PEARS)))
    assert (
        read(write_workbook(tmp_path / "x.xlsx", Train=first, Validation=second))[1]
        == CAPTIONS_BY_SPLIT
    )
    path = write_workbook(tmp_path / "x.xlsx", Old=first, New=second)
    with pytest.raises(CapsightError, match=r"sheet Old or New.*--sheet"):
        inspected(path)
    assert read(path, config=SourceConfig(sheet="new"))[1] == {"b.png": CAPTIONED["b.png"]}
    write_workbook(path, far=[*first, *[()] * 2000, [None] * 16000 + ["stray"]])
    with pytest.raises(CapsightError, match="over the limit of 20,000,000 cells"):
        inspected(path)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(CapsightError, match=r"x\.xlsx: this workbook cannot be read"):
        inspected(path)


def test_real_land_use_classes(shared_data):
    source = with_expected_splits(
        open_source(str(shared_data / "ucm_classes.csv"), SourceConfig(), True), SourceConfig()
    )
    tested = [record for record in source.records() if record.split == "test"]
    assert (len(source.classes), len(tested), all(item.image.is_file() for item in tested)) == (
        21,
        210,
        True,
    )
