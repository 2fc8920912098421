"""The layout that COCO, LVIS and iNaturalist share: `images`, and `annotations` that name them."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, NotRequired

from typing_extensions import TypedDict

from capsight.data.io.groups import Groups
from capsight.data.io.json_files import JsonFile
from capsight.data.io.locations import Location
from capsight.data.io.split_names import Split
from capsight.data.readers.inventory import Claim, Finding, Inventory
from capsight.data.readers.request import Request
from capsight.data.samples import Problem, Sample
from capsight.errors import CapsightError

_JSON_NAMES = ("*.json", "*.json.gz")


class CocoImage(TypedDict):
    id: int | str
    file_name: NotRequired[str]
    coco_url: NotRequired[str | None]
    width: NotRequired[int | None]
    height: NotRequired[int | None]
    neg_category_ids: NotRequired[list[int | str]]
    not_exhaustive_category_ids: NotRequired[list[int | str]]


def json_claims(
    inventory: Inventory, format: str, finding: Finding, preferred: str
) -> Iterator[Claim]:
    """Claims the files of one of the formats that have a list `images`."""
    return inventory.claims(
        _JSON_NAMES,
        lambda file: finding if inventory.shape(file).format == format else None,
        preferred,
    )


class AnnotatedImages:
    """One file's images, each with its annotations, whatever their order in the file."""

    def __init__(self, request: Request, document: JsonFile, annotation: type[Any]) -> None:
        self._file = file = document.file
        self._split = request.given_split(file)
        subset = re.sub(r"^(captions|instances)[_-]?", "", file.stem)
        self._finder = request.finder(file, subset)
        if not document.first("images"):
            raise CapsightError(
                f"{file}, top level: this file lists no images. It needs `images` (id, file_name) "
                "and `annotations` (image_id)."
            )
        self.splits = set[Split]()
        images = ((str(i["id"]), (True, i)) for i in self._named_images(document))
        notes = (
            (str(a["image_id"]), (False, a)) for a in document.checked("annotations", annotation)
        )
        self._groups: Groups[tuple[bool, Any]] = Groups(chain(images, notes))

    def _named_images(self, document: JsonFile) -> Iterator[CocoImage]:
        for index, image in enumerate(document.checked("images", CocoImage)):
            url = image.get("coco_url")
            # LVIS has no file names, or those of COCO 2014; the URL has the right one.
            if url and ("neg_category_ids" in image or "file_name" not in image):
                image["file_name"] = "/".join(url.split("/")[-2:])
            if "file_name" not in image:
                raise CapsightError(
                    f"{self._file}, images.{index}.file_name: Field required. Add it."
                )
            found = None if self._split else self._finder.find(image["file_name"])
            self.splits.add(self._split_of(found))
            yield image

    def _split_of(self, image: Location | None) -> Split:
        return self._split or (image and self._finder.split_of(image)) or "train"

    def __iter__(self) -> Iterator[tuple[Sample, CocoImage, list[Any]] | Problem]:
        for _, entries in self._groups:
            images = [entry for is_image, entry in entries if is_image]
            notes = [entry for is_image, entry in entries if not is_image]
            if not images:
                origin = f"{self._file}, image id {notes[0]['image_id']!r}"
                yield Problem(origin, "it is annotated but is not in `images`")
            if len({image["id"] for image in images}) < len(images):
                raise CapsightError(
                    f"{self._file}: {len(images)} images have id {images[0]['id']!r}. "
                    "Make ids unique."
                )
            for image in images:
                # 7 and "7" are one id, unless the file has an image of each.
                annotations = [
                    note for note in notes if len(images) == 1 or note["image_id"] == image["id"]
                ]
                name, origin = image["file_name"], f"{self._file}, image id {image['id']!r}"
                found = self._finder.find(name)
                yield (
                    Sample(name, found, origin, self._split_of(found), id=image["id"]),
                    image,
                    annotations,
                )


def splits_of(parts: Iterable[AnnotatedImages]) -> frozenset[Split]:
    return frozenset(split for part in parts for split in part.splits)
