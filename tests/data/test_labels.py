import json
import shutil

import pytest

from capsight.config.schema import DataConfig
from capsight.data.readers import read_captioned
from capsight.errors import CapsightError


def read(folder):
    return read_captioned(DataConfig(path=str(folder), labels=True))


def test_labels_are_the_shapes_that_the_captions_name(corpus):
    source = read(corpus.folder / "captioned")
    for sample in source.splits["train"] + source.splits["val"]:
        named = set(sample.captions[0].split()) & set(source.classes)
        assert {source.classes[label] for label in sample.labels} == named


def test_real_coco_categories_are_numbered_from_one(shared_data):
    source = read(shared_data / "coco")
    assert (len(source.classes), source.classes[1], source.classes[80]) == (
        81,
        "person",
        "toothbrush",
    )
    kitchen = next(s for s in source.splits["val"] if s.key == "000000397133.jpg")
    assert {"person", "oven"} < {source.classes[label] for label in kitchen.labels}


def test_faults_in_the_instances_are_explained(corpus, tmp_path):
    folder = shutil.copytree(corpus.folder / "captioned", tmp_path / "set")
    path = folder / "annotations" / "instances_val.json"
    dataset = json.loads(path.read_text())
    dataset["annotations"][2]["category_id"] = 77
    path.write_text(json.dumps(dataset))
    with pytest.raises(CapsightError, match=r"instances_val\.json, annotations\.2"):
        read(folder)
    path.unlink()
    with pytest.raises(CapsightError, match=r"instances_val\.json does not exist"):
        read(folder)
