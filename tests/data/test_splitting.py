"""Validation chooses, the test split judges, and related images never straddle the two."""

import numpy as np
import pytest

from capsight.config.sections.data import DataConfig
from capsight.data.prepare.corrections import Correction, corrections_text, read_corrections
from capsight.data.prepare.pipeline import prepare
from capsight.data.readers import open_source
from capsight.data.records import RECORDS, read_records
from capsight.data.shards import Shards, read_groups, read_manifest
from capsight.errors import CapsightError
from pictures import EDITS, catalogue_row, picture, write_catalogue


class Prepared:
    def __init__(self, folder, rows, settings=None, **options):
        config = DataConfig(path=str(write_catalogue(folder, rows)), **(settings or {}))
        self.folder = folder / f"prepared-{len(list(folder.glob('prepared-*')))}"

        def approve(done):
            done.division.write_records(folder / RECORDS)
            self.pins = done.division.as_corrections()

        source = open_source(config.path, config)
        self.counts = prepare(
            source, self.folder, config, print, workers=1, approve=approve, **options
        )
        self.records = read_records(folder / RECORDS, "")
        shards = {name: Shards(self.folder, name) for name in read_manifest(self.folder)["splits"]}
        rows = [(name, of, row) for name, of in shards.items() for row in range(len(of))]
        self.split = {of.value(row, "key"): name for name, of, row in rows}
        self.captions = {of.value(row, "key"): of.value(row, "captions") for _, of, row in rows}

    def names(self, split):
        return {name for name, found in self.split.items() if found == split}


def numbered(numbers):
    return {f"{number}.jpg" for number in numbers}


@pytest.mark.parametrize("held_out", ["val", "test"])
def test_one_held_out_split_judges_and_a_part_of_training_chooses(tmp_path, held_out):
    rows = [catalogue_row(n, split=held_out if n < 8 else "train") for n in range(48)]
    done = Prepared(tmp_path, rows)
    assert done.names("test") == numbered(range(8))
    assert 0 < len(done.names("val")) < 10
    assert done.names("val") | done.names("train") == numbered(range(8, 48))


def test_three_given_splits_are_kept_and_validation_may_be_made_to_judge(tmp_path):
    rows = [catalogue_row(n, split=["train", "val", "test"][n % 3]) for n in range(12)]
    assert Prepared(tmp_path, rows).split == {row["image"]: row["split"] for row in rows}
    kept = Prepared(tmp_path, rows, {"test_split": False}).split
    assert kept == {row["image"]: row["split"] for row in rows if row["split"] != "test"}


def test_two_images_get_no_test_split(tmp_path):
    assert sorted(Prepared(tmp_path, [catalogue_row(0), catalogue_row(1)]).split.values()) == [
        "train",
        "val",
    ]


def test_copies_under_other_names_share_a_split_and_a_group(tmp_path):
    rows = [
        catalogue_row(n, image=f"{n}-{kind}.jpg", picture=edit(picture(n)))
        for n in range(50)
        for kind, edit in EDITS.items()
    ]
    done = Prepared(tmp_path, rows)
    assert [len({done.split[f"{n}-{kind}.jpg"] for kind in EDITS}) for n in range(50)] == [1] * 50
    assert set(done.split.values()) == {"train", "val", "test"}
    assert set(np.unique(read_groups(done.folder, "test"), return_counts=True)[1]) == {len(EDITS)}


@pytest.mark.parametrize(
    ("column", "settings"), [("patient_id", {}), ("SKU", {}), ("shop", {"group_column": "shop"})]
)
def test_a_columns_groups_are_never_divided(tmp_path, column, settings):
    rows = [catalogue_row(n, **{column: f"g{n % 30}"}) for n in range(90)]
    done = Prepared(tmp_path, rows, settings)
    assert [done.split[f"{n}.jpg"] for n in range(90)] == [
        done.split[f"{n}.jpg"] for n in range(30)
    ] * 3
    assert set(done.split.values()) == {"train", "val", "test"}


def test_a_group_column_of_two_classes_is_not_taken_unasked_and_explained_if_it_is(tmp_path):
    rows = [catalogue_row(n, group="ab"[n % 2], shop="one") for n in range(40)]
    assert {int(name[:-4]) % 2 for name in Prepared(tmp_path, rows).names("train")} == {0, 1}
    with pytest.raises(CapsightError, match=r"make 1 groups.*data\.group_column"):
        Prepared(tmp_path, rows, {"group_column": "shop"})


def test_similar_shots_share_a_split(tmp_path):
    def embed(shards):
        numbers = np.array([int(shards.value(row, "key")[:-4]) for row in range(len(shards))])
        scenes, noise = np.random.default_rng(0).normal(size=(2, 120, 64))
        return (scenes[numbers % 30] + 0.2 * noise[numbers]).astype(np.float32)

    done = Prepared(tmp_path, list(map(catalogue_row, range(120))), embed=embed)
    assert [done.split[f"{n}.jpg"] for n in range(120)] == [
        done.split[f"{n}.jpg"] for n in range(30)
    ] * 4


def test_a_training_copy_of_a_held_out_image_is_left_out_and_counted(tmp_path):
    rows = [catalogue_row(n, split="val" if n < 5 else "train") for n in range(30)]
    for n, edit in enumerate(EDITS.values()):
        rows.append(catalogue_row(100 + n, picture=edit(picture(n)), split="train"))
    done = Prepared(tmp_path, rows)
    assert (set(done.split), done.counts["duplicates_across_splits"]) == (numbered(range(30)), 5)
    assert "a copy of 1.jpg in the test split" in (done.folder / "problems.txt").read_text()


def test_an_image_keeps_its_split_as_copies_of_it_are_added_and_the_pins_rebuild_that(tmp_path):
    rows = list(map(catalogue_row, range(60)))
    before = Prepared(tmp_path, rows)
    rows += [catalogue_row(100 + n, picture=EDITS["halved"](picture(n))) for n in range(60)]
    rows += map(catalogue_row, range(200, 220))
    assert not before.split.items() <= Prepared(tmp_path, rows).split.items()
    after = Prepared(tmp_path, rows, earlier=before.records)
    assert before.split.items() <= after.split.items()
    assert all(after.split[f"{n}.jpg"] == after.split[f"{100 + n}.jpg"] for n in range(60))
    assert Prepared(tmp_path, rows, corrections=after.pins).split == after.split


def test_columns_are_typed_and_changing_one_changes_no_prepared_byte(tmp_path):
    def prepared(price):
        cells = {"barcode": "0042", "stock": "3", "new": "TRUE", "note": ""}
        rows = [
            catalogue_row(n, id=f"{n:03}", price=price if n else "2", **cells) for n in range(20)
        ]
        done = Prepared(tmp_path, rows)
        return done, {path.name: path.read_bytes() for path in done.folder.iterdir()}

    (first, files), (second, same) = prepared("1.5"), prepared("9.25")
    assert files == same
    assert second.records["columns"][1].as_py()["price"] == 9.25
    row = first.records.to_pylist()[0]
    assert (row["id"], ascii(row["columns"])) == (
        "000",
        ascii({"price": 2.0, "barcode": "0042", "stock": 3, "new": True, "note": None}),
    )


def test_corrections_drop_reword_and_regroup(tmp_path):
    rows = [catalogue_row(n, id=f"p{n}") for n in range(40)]
    rows.append(rows[3] | {"caption": "a second caption here"})
    lines = [
        "ID;Action;Value",
        "p0;drop",
        "1.jpg;Reword;a new caption",
        "p3;drop;a second caption here",
    ]
    lines += ["gone;drop", *(f"p{n};regroup;one shelf" for n in range(10, 30))]
    (file := tmp_path / "fix.csv").write_text("\r\n".join(lines), "utf-8-sig")
    done = Prepared(tmp_path / "data", rows, corrections=read_corrections(file))
    assert set(done.split) == numbered(range(1, 40))
    assert [done.captions[name] for name in ("1.jpg", "3.jpg")] == [
        ["a new caption"],
        [rows[3]["caption"]],
    ]
    assert len({done.split[name] for name in numbered(range(10, 30))}) == 1
    assert "line 5: no row has the id gone" in (done.folder / "problems.txt").read_text()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("p1,drop\np2,drop", "first line must be id,action,value"),
        ("id,action,value\np1,delete,", "line 2: there is no action 'delete'"),
        ("id,action,value\np1,reword,", "line 2: reword needs a value"),
        ("id,action,value\np1,reword,a cat, a dog", "line 2: .*put quotes"),
        ("id,action,value\np1,split,dev2", "line 2: the split is 'dev2'"),
    ],
)
def test_a_mistake_in_the_corrections_is_named(tmp_path, text, message):
    (tmp_path / "fix.csv").write_text(text)
    with pytest.raises(CapsightError, match=message):
        read_corrections(tmp_path / "fix.csv")


def test_written_corrections_stay_text_in_a_spreadsheet_and_read_back(tmp_path):
    written = [Correction("=1+1", "reword", '@a "b", c')]
    (tmp_path / "fix.csv").write_text(text := corrections_text(written))
    assert text.splitlines()[1].startswith(" =1+1,")
    assert [found[:3] for found in read_corrections(tmp_path / "fix.csv")] == [written[0][:3]]


def test_a_signed_url_in_another_column_loses_its_signature(tmp_path):
    rows = [
        catalogue_row(n, page=f"https://shop/p?id={n}&sig=a-secret", note="why?") for n in range(5)
    ]
    assert Prepared(tmp_path, rows).records["columns"][1].as_py() == {
        "page": "https://shop/p?id=1",
        "note": "why?",
    }
