"""What a column's name suggests that it holds."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from capsight.config.sections.data import SourceConfig
from capsight.data.io.cells import Label, as_captions, as_labels, names_an_image

Row = Mapping[str, Any]

# Without case, spaces or punctuation. An earlier group outranks a later one.
IMAGE_NAMES = (
    {"filepath", "imagepath", "imgpath", "path", "sourcefile"},
    {"image", "img", "filename", "imagename", "imagefile", "imagefilename", "imgname", "file"},
    {"images", "photo", "photos", "picture", "jpg", "png", "url", "imageurl", "imageurls"},
    {"imagesrc", "imagelink", "imageid", "imgid"},
    {"id", "key", "name"},
)
CAPTION_NAMES = (
    {"caption", "captions"},
    {"text", "texts", "txt", "sentence", "sentences", "description", "descriptions"},
    {"title", "alt", "alttext", "comment", "prompt", "raw"},
    {"conversations", "conversation", "messages"},
)
LABEL_NAMES = (
    {"labelname", "classname", "categoryname"},
    {"label", "labels"},
    {"class", "classes", "category", "categories", "choice", "cls"},
    {"target", "labelid", "classid", "categoryid"},
    {"species", "breed", "diagnosis", "dx"},
)
TAG_NAMES = {"tags", "keywords", "labels", "genres", "shapes", "annotations", "objects"}
"""Names for several labels of one image."""
SPLIT_NAMES, VALIDATION_FLAGS = {"split", "subset", "set", "partition"}, {"isvalid", "isval"}
ID_NAMES = (
    {"id", "uid", "uuid"},
    {"sku", "productid", "itemid", "objectid", "recordid", "articleid", "assetid"},
    {"imageid", "imgid", "photoid"},
    {"handle", "slug"},
)
PRODUCT_NAMES = {"productid", "listingid", "parentid", "handle"}
KEY_NAMES = (*ID_NAMES, PRODUCT_NAMES)
GROUP_NAMES = (
    {"group", "groupid", "itemgroupid"},
    {"patient", "patientid", "subjectid", "personid", "lesionid", "studyid", "caseid"},
    PRODUCT_NAMES,
    {"sessionid", "sceneid", "videoid", "sequenceid", "burstid"},
)
# A column with one of these words is about the file or its making, and not about the picture.
_BOOKKEEPING = re.compile(
    r"\b(id|uuid|key|index|author|photographer|credits?|creator|owner|artist|licen[cs]e|copyright"
    r"|attribution|source|url|link|date|time|created|updated|annotator|user|status|error|hash|md5"
    r"|sha256|exif|camera|width|height|size|fold|format)\b"
)


def plain(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())


def heads_a_column(cell: str, config: SourceConfig) -> bool:
    given = (config.image_column, config.caption_column, config.label_column)
    groups = (
        {plain(name) for name in given if name},
        *IMAGE_NAMES,
        *CAPTION_NAMES,
        *LABEL_NAMES,
    )
    return any(plain(cell) in names for names in groups)


def without_number(name: str) -> str:
    return plain(name).rstrip("0123456789")


def usual_captions(record: Row, config: SourceConfig) -> list[str]:
    """The captions of a record that stands alone, such as the JSON beside an image."""
    return as_captions(_usual(record, config.caption_column, CAPTION_NAMES))


def usual_labels(record: Row, config: SourceConfig) -> list[Label]:
    return as_labels(_usual(record, config.label_column, (*LABEL_NAMES, TAG_NAMES)))


def _usual(record: Row, given: str | None, groups: Sequence[set[str]]) -> list[Any]:
    names = [
        name for group in ([{plain(given)}] if given else groups) for name in named(record, group)
    ]
    # A photo library's title is often only the file's name.
    filled = [n for n in names if record[n] not in ("", None, []) and not names_an_image(record[n])]
    return [record[name] for name in (filled or names)[:1]]


def is_bookkeeping(name: str) -> bool:
    words = re.sub(r"_|(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return _BOOKKEEPING.search(words) is not None


def named(names: Iterable[str], group: set[str]) -> list[str]:
    return [name for name in names if plain(name) in group]


def best_named(names: Sequence[str], groups: Sequence[set[str]]) -> list[str]:
    return next((found for group in groups if (found := named(names, group))), [])
