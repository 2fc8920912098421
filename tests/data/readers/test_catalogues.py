"""Catalogues and photo libraries: relatives of the shared inputs, one or more of each kind."""

import json

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from capsight.config.sections.data import ImagesOnly, SourceConfig
from capsight.data.io import json_files
from capsight.data.io.locations import Location
from capsight.data.readers import open_source
from capsight.errors import CapsightError
from capsight.prediction.sources import open_images
from writers import png, write_tar, write_tree

MUG, BOARD = "A wide mug with a glaze", "A long board with a hole"
ABC = ["a.png", "b.png", "c.png"]
PETS = [f"{label}/{label}{n}.png" for label in ("cat", "dog") for n in range(3)]


def samples(folder, files, given="", **settings):
    source = open_source(str(write_tree(folder, files) / given), SourceConfig(**settings))
    found = list(source.records())
    assert all(hasattr(record, "image") for record in found), found
    return source, {record.image.below(Location.of(folder)): record for record in found}


def said(folder, files, given="", **settings):
    source, found = samples(folder, files, given, **settings)
    return {
        name: "+".join([*record.captions, *(source.classes[n] for n in record.labels)])
        for name, record in found.items()
    }


def xmp(description):
    return (
        '<x:xmpmeta xmlns:x="adobe:ns:meta/" xmlns:rdf="r" xmlns:dc="http://purl.org/dc/elements/1.1/">'
        f'<dc:description><rdf:Alt><rdf:li xml:lang="de">Ding</rdf:li><rdf:li xml:lang="x-default">'
        f"{description}</rdf:li></rdf:Alt></dc:description></x:xmpmeta>"
    )


SEVERAL = {
    "objects": (
        "x.json",
        [
            {
                "sku": "m",
                "description": MUG,
                "photos": [{"src": "a.png", "w": 1}, {"src": "b.png"}],
            },
            {"sku": "o", "description": BOARD, "photos": [{"src": "c.png"}]},
        ],
    ),
    "numbered": ("x.csv", f"Photo 1,Photo 2,text\na.png,b.png,{MUG}\nc.png,,{BOARD}"),
    "additional": (
        "x.csv",
        f"image_link,additional_image_link,text\na.png,b.png,{MUG}\nc.png,,{BOARD}",
    ),
    "bars": ("x.csv", f"text,images\n{MUG},a.png | b.png\n{BOARD},c.png"),
    "a printed list": ("x.csv", f"text,images\n{MUG},\"['a.png', 'b.png']\"\n{BOARD},['c.png']"),
    "a repeated key": (
        "x.csv",
        f"sku,text,size,image\nm,{MUG},S,a.png\nm,,M,b.png\nm,,L,a.png\nm,,XL,\no,{BOARD},,c.png",
    ),
    "a blank key": ("x.csv", f"code,text,image\nm,{MUG},a.png\n,,b.png\no,{BOARD},c.png"),
    "variations": (
        "x.csv",
        f"text,images,Parent\n{MUG},a.png;b.png,\nA mug in size S,,id:1\n{BOARD},c.png,",
    ),
}


@pytest.mark.parametrize("kind", SEVERAL)
def test_a_records_images_share_its_text_and_one_group(tmp_path, kind):
    _, found = samples(tmp_path, [*ABC, SEVERAL[kind]])
    assert {name: record.captions for name, record in found.items()} == {
        "a.png": (MUG,),
        "b.png": (MUG,),
        "c.png": (BOARD,),
    }
    first, second, other = (found[name] for name in ABC)
    assert (first.id, bool(first.group), first.group) == (second.id, True, second.group)
    assert first.group != other.group


def test_a_missing_caption_is_not_taken_from_the_row_above(tmp_path):
    for head in ("patient", "kind"):
        table = f"{head},image,text\np,a.png,{MUG}\np,b.png,\nq,c.png,{BOARD}\nr,d.png,{BOARD}"
        assert said(tmp_path / head, [*ABC, "d.png", ("x.csv", table)])["b.png"] == ""


def test_merged_text_makes_a_record_and_a_merged_category_does_not(tmp_path):
    sheet = (book := openpyxl.Workbook()).active
    for row in (
        ["kind", "text", "image"],
        ["all", MUG, "a.png"],
        [None, None, "b.png"],
        [None, BOARD, "c.png"],
    ):
        sheet.append(row)
    for cells in ("A2:A4", "B2:B3"):
        sheet.merge_cells(cells)
    book.save(tmp_path / "x.xlsx")
    found = samples(tmp_path, ABC)[1].values()
    assert [(r.captions[0], r.columns["kind"], r.group) for r in found] == [
        (MUG, "all", "a.png"),
        (MUG, "all", "a.png"),
        (BOARD, "all", None),
    ]


def test_an_id_without_its_zeros_finds_its_image_at_any_depth(tmp_path):
    table = f"price,Article no.,text\n9,7,{MUG}\n9,120,{BOARD}"
    files = ["x/y/z/00007.png", "w/00120.png", "w/00009.png", ("x.csv", table)]
    assert said(tmp_path, files, "x.csv") == {"x/y/z/00007.png": MUG, "w/00120.png": BOARD}


@pytest.mark.parametrize(
    ("cells", "classes"),
    [
        (["red apple", "green apple", "red pepper", "green pepper"], 4),
        (["tench, Tinca tinca", "goldfish, Carassius", "tench, Tinca tinca"], 2),
        (["cat", "cat,dog", "dog,bird", "bird"], 3),
        (["sun", "sun sea", "sea sand", "sand", "sun sand"], 3),
    ],
)
def test_tags_are_split_only_where_their_parts_recur(tmp_path, cells, classes):
    table = "image,label\n" + "".join(f'{n}.png,"{cell}"\n' for n, cell in enumerate(cells))
    files = [*(f"{n}.png" for n in range(len(cells))), ("x.csv", table)]
    assert len(samples(tmp_path, files)[0].classes) == classes


def test_contents_outrank_names_and_an_option_names_several(tmp_path):
    table = "image,text,set,size,tone\na.png,yes,,S,warm\nb.png,no,yes,M,warm\nc.png,yes,yes,S,cold"
    files = [*ABC, ("x.csv", table)]
    assert list(said(tmp_path, files).values()) == ["text", "set", "text+set"]
    assert said(tmp_path, files, label_column="size, tone")["c.png"] == "size=S+tone=cold"


def test_an_odd_cell_does_not_hide_its_class(tmp_path):
    cells = ["1.00E+00", "\N{MINUS SIGN}1", "NaN", "#N/A"]
    table = "image,hat,scarf\n" + "".join(
        f"{n}.png,{cell},{n % 2}\n" for n, cell in enumerate(cells)
    )
    folder = write_tree(tmp_path, [*(f"{n}.png" for n in range(4)), ("x.csv", table)])
    *sound, odd = open_source(str(folder), SourceConfig()).records()
    assert [record.labels for record in sound] == [(0,), (1,), ()]
    assert odd.cause == "3.png: its hat is '#N/A', not 1 or 0"


def test_html_becomes_text_but_a_quoted_tag_stays(tmp_path):
    texts = [
        "<ul><li>Oak</li><li>w<b>id</b>e&nbsp;board</li></ul>",
        "The tag <b>bold</b> &amp; more",
        MUG,
    ]
    rows = [{"image": name, "text": text} for name, text in zip(ABC, texts, strict=True)]
    rows += [{"image": f"{n}.png", "text": MUG} for n in range(2)]
    found = said(tmp_path, [*(row["image"] for row in rows), ("x.json", rows)])
    assert (found["a.png"], found["b.png"]) == ("Oak wide board", texts[1])


def test_a_sidecar_is_any_file_that_begins_with_the_images_name(tmp_path):
    long = "x" * 50
    sidecars = {
        "a.png": ("a.png.suppl.json", {"title": "a.png", "description": "The first one"}),
        "a(1).png": ("a.png.supplemental-metadata(1).json", {"description": "Its namesake too"}),
        f"{long}.png": (f"{long[:46]}.json", {"description": "A long name"}),
        "b.png": ("b.xmp", xmp("Cups &amp; saucers")),
        "c.png": ("c_caption.json", {"caption": "", "title": "Only a title"}),
    }
    assert said(tmp_path, [*sidecars, *sidecars.values()]) == {
        "a.png": "The first one",
        "a(1).png": "Its namesake too",
        f"{long}.png": "A long name",
        "b.png": "Cups & saucers",
        "c.png": "Only a title",
    }


@pytest.mark.parametrize(
    ("descriptions", "format"), [([MUG, BOARD], "xmp"), (["DIGITAL CAMERA"] * 2, "class_folders")]
)
def test_embedded_captions_win_unless_a_camera_wrote_them(tmp_path, descriptions, format):
    for folder, text in zip("xy", descriptions, strict=True):
        (tmp_path / folder).mkdir()
        Image.new("RGB", (9, 9)).save(tmp_path / folder / "a.jpg", xmp=xmp(text).encode())
    assert samples(tmp_path, [])[0].format == format


BOXES = {
    "CreateML": (
        "x.json",
        [
            {
                "image": "a.png",
                "annotations": [
                    {"label": "cat", "coordinates": {"x": 5, "y": 4, "width": 6, "height": 4}}
                ],
            }
        ],
    ),
    "LabelMe": (
        "a.json",
        {"shapes": [{"label": "cat", "shape_type": "polygon", "points": [[2, 2], [8, 2], [5, 6]]}]},
    ),
    "CVAT": (
        "x.xml",
        '<annotations><image name="a.png"><box label="cat" xtl="2" ytl="2" xbr="8" ybr="6"/>'
        "</image></annotations>",
    ),
}


@pytest.mark.parametrize("tool", BOXES)
def test_boxes_are_in_pixels_from_the_top_left(tmp_path, tool):
    source, found = samples(tmp_path, ["a.png", BOXES[tool]])
    objects = found["a.png"].objects
    assert (source.classes, objects["instances"][0]["box"]) == (["cat"], [2, 2, 6, 4])
    assert "is_relative" not in objects


def test_prepare_and_predict_pass_over_the_same_masks_and_bins(tmp_path):
    others = ["cat/cat0_mask.png", "@Recycle/x.png", "dog/masks/d.png"]
    kept = [*PETS, "dog/images/d.png", "mask/worn.png"]
    assert sorted(said(tmp_path, [*kept, *others])) == sorted(kept)
    assert sorted(i.name for i in open_images(str(tmp_path), ImagesOnly()).items) == sorted(kept)


@pytest.mark.parametrize(
    ("files", "named"),
    [
        ([("x.yaml", "".join(f"{name[4:-4]}: tabby\n" for name in PETS))], "x.yaml"),
        ([("x.csv", "file,by\n" + "".join(f"{name},Ann\n" for name in PETS[:3]))], "x.csv"),
        ([(f"{name}.json", {"mood": "calm"}) for name in PETS], ".json file"),
    ],
)
def test_folders_do_not_win_over_what_is_not_understood(tmp_path, files, named):
    with pytest.raises(CapsightError, match=f"{named}.*--format class_folders"):
        samples(tmp_path, [*PETS, *files])
    assert samples(tmp_path, [], format="class_folders")[0].classes == ["cat", "dog"]


@pytest.mark.parametrize("option", ["label_column", "id_column", "sheet"])
def test_an_option_that_goes_unused_is_an_error(tmp_path, option):
    with pytest.raises(CapsightError, match="breed would go unused"):
        samples(tmp_path, PETS, **{option: "breed"})
    with pytest.raises(CapsightError, match="breed"):
        samples(tmp_path, [("x.csv", "file,label\ncat/cat0.png,a")], **{option: "breed"})


def splits(folder, files):
    return {name: record.split for name, record in samples(folder, files)[1].items()}


def test_every_split_is_read(tmp_path, monkeypatch):
    wanted, rows = (
        dict(zip(ABC, ("train", "val", "val"), strict=True)),
        [{"img": n, "text": MUG} for n in ABC],
    )
    names = ("train.jsonl", "dev_seen.jsonl", "dev_unseen.jsonl")
    assert splits(tmp_path / "a", [*ABC, *zip(names, map(json.dumps, rows), strict=True)]) == wanted
    lists = [
        ("x.json", rows),
        ("lists/train.txt", "a\r\n"),
        ("lists/val_ids.txt", "b.png\n./c.png"),
    ]
    assert splits(tmp_path / "b", [*ABC, *lists]) == wanted
    monkeypatch.setattr(json_files, "LARGEST_READ_WHOLE", 10)
    document = {"val": [rows[1] | {"notes": "x" * 2**21}, rows[2]], "train": rows[:1]}
    assert splits(tmp_path / "c", [*ABC, ("x.json", document)]) == wanted


@pytest.mark.parametrize("format", ["webdataset", "parquet", "jsonl"])
def test_an_empty_first_shard_decides_nothing(tmp_path, format):
    row = {"image": {"bytes": png(1), "path": "a.png"}, "text": MUG}
    for count in (0, 1):
        shard = tmp_path / f"part-00{count}"
        if format == "webdataset":
            write_tar(
                shard.with_suffix(".tar"), [("a.png", png(1)), ("a.txt", MUG.encode())] * count
            )
        elif format == "parquet":
            pq.write_table(pa.Table.from_pylist([row])[:count], shard.with_suffix(".parquet"))
        else:
            write_tree(
                tmp_path,
                ["a.png", (f"{shard.name}.jsonl", json.dumps(row | {"image": "a.png"}) * count)],
            )
    source = open_source(str(tmp_path), SourceConfig())
    assert (source.format, [record.captions for record in source.records()]) == (format, [(MUG,)])
