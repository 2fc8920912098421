import hashlib
import io
import json
import random
import shutil
import tarfile
import zipfile
from http.server import BaseHTTPRequestHandler

import pytest

from capsight.cli.main import main
from support import inspected, serving
from writers import coco, voc, write_tar

CIFAR = "cifar-10-binary.tar.gz"


class Mirror(BaseHTTPRequestHandler):
    """Hangs up after `most` bytes of each answer, and serves ranges if told to."""

    def do_GET(self):
        content, asked = self.files.get(self.path[1:]), self.headers.get("Range")
        self.ranges.append(asked)
        if content is None or len(self.ranges) > self.answers:
            return self.send_error(404)
        start = int(asked[6:-1]) if asked and self.serves_ranges else 0
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", len(content) - start)
        self.end_headers()
        self.wfile.write(content[start:][: self.most])
        return None

    def log_message(self, *_):
        pass


@pytest.fixture
def fetch(tmp_path, capsys):
    def run(dataset, files, checked=True, most=None, answers=99, serves_ranges=True):
        state = {"files": files, "most": most, "answers": answers, "serves_ranges": serves_ranges}
        handler = type("Handler", (Mirror,), state | {"ranges": []})
        sums = "".join(f"{hashlib.sha256(c).hexdigest()}  {name}\n" for name, c in files.items())
        (tmp_path / "sums").write_text(sums if checked else "")
        with serving(handler) as url:
            flags = ["--out", tmp_path / "out", "--mirror", url, "--checksums", tmp_path / "sums"]
            status = main(["download", dataset, "--json", *map(str, flags)])
        out, said = capsys.readouterr()
        return (None if status else json.loads(out)["path"]), said, handler.ranges

    return run


@pytest.fixture
def cifar(tmp_path):
    noise = random.Random(0).randbytes
    records = b"".join(bytes([i % 10]) + noise(3072) for i in range(60))
    members = [("cifar-10-batches-bin/data_batch_1.bin", records)]
    return {CIFAR: write_tar(tmp_path / CIFAR, members, "w:gz").read_bytes()}


def zipped(members):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, data in members:
            archive.writestr(name, data)
    return content.getvalue()


def files_under(folder, pattern="*"):
    paths = (path for path in folder.rglob(pattern) if path.is_file())
    return [(path.relative_to(folder).as_posix(), path.read_bytes()) for path in paths]


def test_a_dropped_connection_is_resumed_and_a_second_call_fetches_nothing(fetch, cifar):
    path, said, ranges = fetch("cifar10", cifar, most=2**17)
    assert ranges == [None, "bytes=131072-"]
    assert "100%" in said
    assert inspected(path)["images"] == 60
    assert fetch("cifar10", cifar)[::2] == (path, [])
    shutil.rmtree(path)
    assert inspected(fetch("cifar10", cifar)[0])["images"] == 60


@pytest.mark.parametrize("serves_ranges", [True, False])
def test_a_failed_download_goes_on_in_the_next_call(fetch, cifar, serves_ranges):
    path, said, _ = fetch("cifar10", cifar, most=2**16, answers=1)
    assert (path, "HTTP 404" in said) == (None, True)
    path, _, ranges = fetch("cifar10", cifar, serves_ranges=serves_ranges)
    assert (ranges, inspected(path)["images"]) == (["bytes=65536-"], 60)


def test_other_bytes_than_the_published_ones_are_refused(fetch, cifar, tmp_path):
    path, said, _ = fetch("cifar10", cifar, checked=False)
    assert (path, "not c4a38c50" in said) == (None, True)
    assert files_under(tmp_path / "out") == []


def test_several_archives_make_one_dataset(fetch, tmp_path):
    coco(tmp_path / "c")
    files = {
        "annotations_trainval2017.zip": "*.json",
        "val2017.zip": "a.*",
        "train2017.zip": "[!a]*g",
    }
    path, _, _ = fetch(
        "coco2017", {n: zipped(files_under(tmp_path / "c", p)) for n, p in files.items()}
    )
    assert inspected(path)["images"] == 4

    archives = {}
    for split in ("trainval", "test"):
        voc(tmp_path / split / "VOCdevkit/VOC2007", {split: [[("dog", False, (1, 1, 5, 5))]] * 2})
        archive = write_tar(tmp_path / "a.tar", files_under(tmp_path / split))
        archives[f"VOC{split}_06-Nov-2007.tar"] = archive.read_bytes()
    assert inspected(fetch("voc07", archives)[0])["splits"] == {"train": 1, "val": 1, "test": 2}


@pytest.mark.parametrize("name", ["../../../escaped", "ABSOLUTE", "a\\..\\..\\escaped", "LINK"])
def test_nothing_is_unpacked_from_an_archive_that_reaches_outside(fetch, tmp_path, name):
    members = [("fine", b"x"), (name.replace("ABSOLUTE", f"{tmp_path}/escaped"), b"x")]
    path = write_tar(tmp_path / "a.tar", members)
    attempts = [("cifar10", CIFAR)]
    if name == "LINK":
        link = tarfile.TarInfo("link")
        link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path)
        with tarfile.open(path, "a") as archive:
            archive.addfile(link)
    else:
        attempts.append(("coco2017", "annotations_trainval2017.zip"))
    for dataset, file in attempts:
        content = path.read_bytes() if file == CIFAR else zipped(members)
        assert "nothing was unpacked" in fetch(dataset, {file: content})[1]
    assert [*tmp_path.rglob("escaped"), *tmp_path.rglob("fine")] == []
