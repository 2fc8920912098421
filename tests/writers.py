"""One small dataset, written in each format."""

import csv
import io
import json
import tarfile
import zipfile

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from support import write_image

CAPTIONS = {
    "a.png": ["A red kite, high up.", 'The café says "open"'],
    "b.png": ["NA"],
    "007.png": ["Two naïve puppies; one ball"],
    "d.png": ["12"],
}
ROWS = [(name, text) for name, texts in CAPTIONS.items() for text in texts]
# Interleaved, since an image's rows need not be neighbours.
ROWS.append(ROWS.pop(1))


def png(shade, size=(20, 12)):
    encoded = io.BytesIO()
    Image.new("RGB", size, (shade % 256, shade // 256, 0)).save(encoded, "PNG")
    return encoded.getvalue()


IMAGES = {name: png(shade) for shade, name in enumerate(CAPTIONS)}


def write_images(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in IMAGES.items():
        (folder / name).write_bytes(content)


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value, ensure_ascii=False), encoding="utf-8")
    return path


def write_tar(path, members, mode="w"):
    with tarfile.open(path, mode) as archive:
        for name, content in members:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def csv_text(rows, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(rows)
    return text.getvalue()


def coco(folder):
    write_images(folder / "all")
    images = [{"id": name, "file_name": name} for name in CAPTIONS]
    notes = [{"image_id": name, "caption": text} for name, text in ROWS]
    path = folder / "annotations" / "captions_all.json"
    return write_json(path, {"annotations": notes, "images": images})


def karpathy(folder):
    write_images(folder / "images")
    images = [
        {"filename": name, "split": split, "sentences": [{"raw": t, "tokens": []} for t in texts]}
        for (name, texts), split in zip(
            CAPTIONS.items(), ("train", "restval", "val", "test"), strict=True
        )
    ]
    return write_json(folder / "dataset_mine.json", {"images": images})


def flickr(folder):
    write_images(folder / "Flicker8k_Dataset")
    path = folder / "my.token.txt"
    path.write_text("".join(f"{name}#0\t{text}\n" for name, text in ROWS), encoding="utf-8")
    return path


def table(folder):
    write_images(folder / "images")
    path = folder / "data.csv"
    path.write_text(csv_text([("image", "caption"), *ROWS]), encoding="utf-8")
    return path


def jsonl(folder):
    write_images(folder)
    lines = (json.dumps({"file_name": n, "text": t}, ensure_ascii=False) for n, t in ROWS)
    (folder / "metadata.jsonl").write_text("\n".join(lines), encoding="utf-8")
    return folder / "metadata.jsonl"


def parquet(folder):
    (folder / "data").mkdir(parents=True)
    rows = [{"image": {"bytes": IMAGES[n], "path": n}, "text": t} for n, t in sorted(ROWS)]
    pq.write_table(pa.Table.from_pylist(rows), folder / "data" / "train-00000-of-00001.parquet")
    return folder / "data" / "train-00000-of-00001.parquet"


def webdataset(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for number, (name, texts) in enumerate(CAPTIONS.items(), start=8):
        stem, about = name.removesuffix(".png"), json.dumps({"caption": texts}).encode()
        text = (f"{stem}.json", about) if len(texts) > 1 else (f"{stem}.txt", texts[0].encode())
        write_tar(folder / f"part-{number:03}.tar", [(f"./{name}", IMAGES[name]), text])
    return folder / "part-{008..011}.tar"


def sidecars(folder):
    write_images(folder)
    for name, texts in CAPTIONS.items():
        (folder / name).with_suffix(".txt").write_text("\n".join(texts), encoding="utf-8")
    return folder


def write_workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def xlsx(folder):
    write_images(folder / "Images")
    rows = [(name, int(text) if text.isdecimal() else text) for name, text in ROWS]
    rows = [("My pictures",), (), ("File", "Caption"), *rows]
    return write_workbook(folder / "data.xlsx", about=[("Name", "May")], pictures=rows)


def keyed_json(folder):
    write_images(folder / "images")
    return write_json(folder / "said.json", CAPTIONS)


def label_studio(folder):
    write_images(folder)
    tasks = [
        {
            "data": {"photo": f"/data/upload/3/0a1b2c3d-{name}"},
            "annotations": [
                {"result": [{"type": "textarea", "from_name": "said", "value": {"text": texts}}]},
                {
                    "result": [
                        {"type": "textarea", "from_name": "said", "value": {"text": ["No"]}}
                    ],
                    "was_cancelled": True,
                },
            ],
        }
        for name, texts in CAPTIONS.items()
    ]
    return write_json(folder / "project-3.json", tasks)


def write_tree(folder, files):
    """A name alone is an image. Text is written as it is, and anything else as JSON."""
    for shade, entry in enumerate(files):
        name, content = (entry, png(shade * 7)) if isinstance(entry, str) else entry
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        content = content if isinstance(content, str | bytes) else json.dumps(content)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def zipped(*names):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for shade, name in enumerate(names):
            archive.writestr(name, png(shade))
    return content.getvalue()


CAPTIONED = {
    "coco": coco,
    "karpathy": karpathy,
    "flickr": flickr,
    "csv": table,
    "jsonl": jsonl,
    "xlsx": xlsx,
    "keyed_json": keyed_json,
    "parquet": parquet,
    "webdataset": webdataset,
    "sidecars": sidecars,
}


def voc(folder, objects_by_split):
    """Each image is a list of (class, is difficult, (xmin, ymin, xmax, ymax))."""
    for name in ("Annotations", "ImageSets/Main"):
        (folder / name).mkdir(parents=True)
    for split, images in objects_by_split.items():
        keys = [f"{split}{number:03}" for number in range(len(images))]
        (folder / "ImageSets/Main" / f"{split}.txt").write_text("\r\n".join(keys))
        for number, (key, objects) in enumerate(zip(keys, images, strict=True)):
            write_image(
                folder / "JPEGImages" / f"{key}.jpg", (number * 9, len(split) * 30, 0), (48, 32)
            )
            xml = "".join(
                f"<object><name>{name}</name><difficult>{int(difficult)}</difficult><bndbox>"
                "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>".format(*box)
                + "</bndbox><part><name>hand</name></part></object>"
                for name, difficult, box in objects
            )
            (folder / "Annotations" / f"{key}.xml").write_text(f"<annotation>{xml}</annotation>")
    return folder
