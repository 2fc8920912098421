"""Fetches public datasets: resumable, verified, and unpacked without trusting the archive."""

import hashlib
import os
import re
import shutil
import tarfile
import time
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import requests
from tqdm import tqdm

from capsight.errors import CapsightError, suggestion
from capsight.utils.files import read_text
from capsight.utils.retries import Backoff
from capsight.utils.secrets import without_credentials
from capsight.utils.terminal import Report

_ATTEMPTS, _SECONDS_TO_ANSWER = 4, 60
_PIECE = 2**16


class Archive(NamedTuple):
    url: str
    checksum: str

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


class Dataset(NamedTuple):
    archives: tuple[Archive, ...]
    inner: str
    """The folder in the archives that holds the dataset."""


_COCO, _VOC = "http://images.cocodataset.org", "https://thor.robots.ox.ac.uk/pascal/VOC/voc2007"
DATASETS = {
    "coco2017": Dataset(
        (
            Archive(
                f"{_COCO}/annotations/annotations_trainval2017.zip",
                "f4bbac642086de4f52a3fdda2de5fa2c",
            ),
            Archive(f"{_COCO}/zips/val2017.zip", "442b8da7639aecaf257c1dceb8ba8c80"),
            Archive(f"{_COCO}/zips/train2017.zip", "cced6f7f71b7629ddf16f17bbcfab6b2"),
        ),
        "",
    ),
    "voc2007": Dataset(
        (
            Archive(f"{_VOC}/VOCtrainval_06-Nov-2007.tar", "c52e279531787c972589f7e41ab4ae64"),
            Archive(f"{_VOC}/VOCtest_06-Nov-2007.tar", "b6e924de25625d8de591ea690078ad9f"),
        ),
        "VOCdevkit/VOC2007",
    ),
    "cifar10": Dataset(
        (
            Archive(
                "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
                "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
            ),
        ),
        "cifar-10-batches-bin",
    ),
}


def dataset_name(typed: str) -> str:
    other_names = {"coco": "coco2017", "voc07": "voc2007", "cifar-10": "cifar10"}
    if (name := other_names.get(typed.lower(), typed.lower())) not in DATASETS:
        raise CapsightError(f"There is no dataset {name} to fetch. {suggestion(name, DATASETS)}")
    return name


def read_checksums(path: Path) -> dict[str, str]:
    """Reads checksums as `md5sum` or `sha256sum` writes them."""
    checksums = {}
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        if match := re.fullmatch(r"([0-9a-f]{32}|[0-9a-f]{64})\s+\*?(.+)", line.strip(), re.I):
            checksums[PurePosixPath(match[2].replace("\\", "/")).name] = match[1].lower()
        elif line.strip():
            raise CapsightError(
                f"{path}, line {number}: expected CHECKSUM NAME, as from sha256sum."
            )
    return checksums


def download(
    dataset: Dataset,
    folder: Path,
    report: Report,
    mirror: str | None = None,
    checksums: Mapping[str, str] | None = None,
) -> Path:
    """Returns the dataset's folder. Called again, it goes on from where it stopped."""
    state = folder / ".download"
    state.mkdir(parents=True, exist_ok=True)
    for archive in dataset.archives:
        url = f"{mirror.rstrip('/')}/{archive.name}" if mirror else archive.url
        checksum = (checksums or {}).get(archive.name, archive.checksum)
        file, done = state / archive.name, state / f"{archive.name}.{checksum}.done"
        if done.exists() and (folder / done.read_text("utf-8")).exists():
            report(f"{archive.name} is unpacked already")
            continue
        _fetch(url, file, report)
        _verify(file, checksum)
        report(f"Unpacking {archive.name}")
        last = _unpack(file, state / "unpacking", folder)
        done.write_text(last.relative_to(folder).as_posix(), "utf-8")
        file.unlink()
    return folder / dataset.inner


def _fetch(url: str, file: Path, report: Report) -> None:
    shown, backoff = without_credentials(url), Backoff(_ATTEMPTS, 0.5)
    file.touch()
    while True:
        before = file.stat().st_size
        try:
            return _fetch_the_rest(url, file)
        except requests.RequestException as error:
            status = error.response.status_code if error.response is not None else None
            cause = f"HTTP {status}" if status else type(error).__name__
            pause = backoff.after_failure(made_progress=file.stat().st_size > before)
            is_final = isinstance(error, ValueError) or (status or 500) < 500
            if is_final or pause is None:
                raise CapsightError(
                    f"{shown} could not be fetched ({cause}). Check the network or give --mirror, "
                    "and run this again: it goes on from where it stopped."
                ) from error
            report(f"{shown}: {cause}; trying again")
            time.sleep(pause)


def _fetch_the_rest(url: str, file: Path) -> None:
    start = file.stat().st_size
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={start}-"} if start else {})
    with requests.get(url, headers=headers, stream=True, timeout=_SECONDS_TO_ANSWER) as answer:
        if answer.status_code == requests.codes.range_not_satisfiable and start:
            return  # It is all here.
        answer.raise_for_status()
        if answer.status_code != requests.codes.partial_content:
            start = 0
        length = int(answer.headers.get("Content-Length", 0))
        if length > shutil.disk_usage(file).free:
            raise CapsightError(
                f"{file}: its {length / 2**30:.1f} GiB do not fit. Free some space."
            )
        # Some servers call a .tar.gz's own compression an encoding; it must stay.
        answer.raw.headers.pop("Content-Encoding", None)
        bar = tqdm(desc=file.name, initial=start, total=start + length, unit="B", unit_scale=True)
        with file.open("ab" if start else "wb") as out, bar:
            for piece in answer.iter_content(_PIECE):
                bar.update(out.write(piece))


def _verify(file: Path, checksum: str) -> None:
    with file.open("rb") as content:
        found = hashlib.file_digest(content, "md5" if len(checksum) == 32 else "sha256").hexdigest()
    if found != checksum:
        file.unlink()
        raise CapsightError(
            f"{file.name} has the checksum {found}, not {checksum}, and was deleted. Run this "
            "again; if a mirror has repacked it, give --checksums."
        )


def _unpack(file: Path, scratch: Path, folder: Path) -> Path:
    """Plain files only, and none outside the folder, or else nothing. Gives the last of them."""
    shutil.rmtree(scratch, ignore_errors=True)
    try:
        if file.suffix == ".zip":
            with zipfile.ZipFile(file) as zipped:
                _check(file, [(m.filename, m.file_size, True) for m in zipped.infolist()])
                zipped.extractall(scratch)
        else:
            with tarfile.open(file) as tar:
                _check(file, [(m.name, m.size, m.isreg() or m.isdir()) for m in tar])
                tar.extractall(scratch, filter="data")
    except (zipfile.BadZipFile, tarfile.TarError, EOFError, zlib.error) as error:
        raise CapsightError(f"{file} cannot be unpacked ({error}). Delete it and retry.") from error
    last = folder
    for parent, _, names in os.walk(scratch):
        target = folder / Path(parent).relative_to(scratch)
        target.mkdir(exist_ok=True)
        for name in names:
            last = Path(parent, name).replace(target / name)
    shutil.rmtree(scratch, ignore_errors=True)
    return last


def _check(file: Path, members: list[tuple[str, int, bool]]) -> None:
    for name, _, is_plain in members:
        parts = name.replace("\\", "/").split("/")
        if not is_plain or not parts[0] or ".." in parts or ":" in parts[0]:
            raise CapsightError(
                f"{file}: {name!r} is a link, a device, or outside the folder, so nothing was "
                "unpacked. Use another mirror."
            )
    if (size := sum(size for _, size, _ in members)) > shutil.disk_usage(file).free:
        raise CapsightError(f"{file}: its {size / 2**30:.1f} GiB do not fit. Free some space.")
