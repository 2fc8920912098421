"""COCO captions."""

import contextlib
import io
from collections import Counter
from pathlib import Path
from typing import TypeVar

from pycocotools.coco import COCO
from pydantic import TypeAdapter, ValidationError
from typing_extensions import TypedDict

from capsight.data.readers.locating import image_folder, image_path, visible_files
from capsight.data.samples import Problem, Source
from capsight.errors import CapsightError
from capsight.files import read_json

_Shape = TypeVar("_Shape")


class CocoImage(TypedDict):
    id: int | str
    file_name: str


class _Annotation(TypedDict):
    image_id: int | str
    caption: str | None


class _Captions(TypedDict):
    images: list[CocoImage]
    annotations: list[_Annotation]


def caption_files(folder: Path) -> list[Path]:
    files = visible_files(folder, "captions*.json", "annotations/captions*.json")
    return [path for path in files if "test" not in path.stem]


def files_by_split(folder: Path) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for path in caption_files(folder):
        split = "val" if "val" in path.stem and "train" not in path.stem else "train"
        if split in files:
            raise CapsightError(
                f"{folder}: both {files[split].name} and {path.name} could be the {split} split. "
                "Move one of them away."
            )
        files[split] = path
    # A lone file is all the data there is, whatever it is called.
    return {"train": files["val"]} if set(files) == {"val"} else files


def read(folder: Path) -> Source:
    source = Source("coco")
    for split, path in files_by_split(folder).items():
        _read_split(source, split, folder, path)
    return source


def read_checked(path: Path, shape: type[_Shape], needs: str) -> _Shape:
    try:
        return TypeAdapter(shape).validate_python(read_json(path))
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(str(part) for part in problem["loc"][:3]) or "top level"
        raise CapsightError(f"{path}, {place}: {problem['msg']}. It needs {needs}.") from error


def _read_split(source: Source, split: str, folder: Path, path: Path) -> None:
    index = _index(path)
    subset = path.stem.removeprefix("captions").lstrip("_-")
    images = image_folder(
        [folder / subset, folder / "images" / subset, folder / "images", folder],
        (image["file_name"] for image in index.imgs.values()),
        path,
    )
    source.splits[split] = []
    for image_id, image in index.imgs.items():
        name, origin = image["file_name"], f"{path}, image id {image_id!r}"
        captions = [note["caption"] or "" for note in index.imgToAnns.get(image_id, [])]
        source.add_captioned(split, name, image_path(images, name), origin, captions)
    source.problems.extend(
        Problem(f"{path}, image id {image_id!r}", "it has captions but is not in `images`", True)
        for image_id in index.imgToAnns
        if image_id not in index.imgs
    )


def _index(path: Path) -> COCO:
    needs = "`images` (id, file_name) and `annotations` (image_id, caption)"
    dataset = read_checked(path, _Captions, needs)
    for image_id, uses in Counter(image["id"] for image in dataset["images"]).most_common(1):
        if uses > 1:
            raise CapsightError(f"{path}: {uses} images have id {image_id!r}. Make ids unique.")
    index = COCO()
    # pycocotools insists on annotation ids, which nothing here needs from the file.
    annotations = [{**note, "id": i} for i, note in enumerate(dataset["annotations"])]
    index.dataset = {"images": dataset["images"], "annotations": annotations}
    with contextlib.redirect_stdout(io.StringIO()):
        index.createIndex()
    return index
