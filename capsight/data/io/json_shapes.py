"""A first look into a JSON file: enough to tell whose it is."""

from typing import Any, NamedTuple

from capsight.data.io.json_files import JsonFile
from capsight.data.io.lines import numbered_lines
from capsight.data.io.locations import Location
from capsight.errors import suppress_unless_transient
from capsight.utils.charsets import decode

FEW_KEYS = 20
"""With more keys than this, the keys are data rather than sections."""


class JsonShape(NamedTuple):
    is_rows: bool
    """A list, or a record on each line."""
    keys: list[str]
    image: dict[str, Any]
    """The first of `images`."""
    annotation: dict[str, Any]

    @classmethod
    def of(cls, file: Location, encoding: str | None) -> "JsonShape":
        if is_a_list(file, encoding) or has_a_record_on_each_line(file, encoding):
            return cls(True, [], {}, {})
        document = JsonFile(file, encoding)
        if len(keys := document.first_keys()) > FEW_KEYS:
            return cls(False, keys, {}, {})
        image = document.first("images")
        return cls(
            False, keys, image, {} if "sentences" in image else document.first("annotations")
        )

    @property
    def format(self) -> str | None:
        """The format, out of those that have a list `images`."""
        if "sentences" in self.image:
            return "karpathy"
        if "neg_category_ids" in self.image:
            return "lvis"
        if self.image and "caption" in self.annotation:
            return "coco"
        if self.image and "category_id" in self.annotation:
            return "coco_instances" if "bbox" in self.annotation else "inaturalist"
        return None


def is_a_list(file: Location, encoding: str | None) -> bool:
    texts = (text.lstrip() for text in decode(file.pieces, file, encoding))
    return next(filter(None, texts), "").startswith("[")


def has_a_record_on_each_line(file: Location, encoding: str | None) -> bool:
    """Whether it is JSON Lines, as Hugging Face's `to_json` writes, under the suffix .json."""
    with suppress_unless_transient():
        lines = (line.strip() for _, line in numbered_lines(file, encoding))
        return next(lines, "").endswith("}") and next(lines, "").startswith("{")
    return False
