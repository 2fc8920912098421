"""What the small files beside an image say of it, in a folder or an archive."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from capsight.config.sections.data import SourceConfig
from capsight.data.io.cells import Label, as_labels
from capsight.data.io.column_names import usual_captions, usual_labels
from capsight.data.io.json_files import parse_record
from capsight.data.io.lines import text_of
from capsight.data.io.xml_files import xmp_record
from capsight.data.readers.inventory import Evidence, Finding
from capsight.data.text.appearance import looks_like
from capsight.errors import CapsightError

TEXT_SUFFIXES = (".caption", ".txt", ".text")
SUFFIXES = (*TEXT_SUFFIXES, ".json", ".xmp", ".cls")
Parts = Mapping[str, bytes | None]
"""A sample's files, by suffix."""


def captions_in(parts: Parts, name: str, config: SourceConfig, by_line: bool) -> list[str]:
    """A sample's captions: those of all its text files, or else of its JSON."""
    contents = [
        text_file for suffix in TEXT_SUFFIXES if (text_file := parts.get(suffix)) is not None
    ]
    if _has_record(parts) and (not contents or config.caption_column):
        return usual_captions(_record(parts, name, config), config)
    texts = [text_of(content, name, config) for content in contents]
    # The same text in two files is one caption.
    texts = list({text.strip(): text for text in texts if text.strip() or len(texts) == 1}.values())
    return (
        [part for text in texts for part in text.split("\n") if part.strip()] if by_line else texts
    )


def labels_in(parts: Parts, name: str, config: SourceConfig) -> list[Label]:
    try:
        if (content := parts.get(".cls")) and not config.label_column:
            return as_labels(text_of(content, name, config).strip())
        return usual_labels(_record(parts, name, config), config) if _has_record(parts) else []
    except ValueError as error:
        raise CapsightError(f"{name}: {error}") from error


class Said(NamedTuple):
    """What is said by the files of a few images, as far as they can be read."""

    captions: list[str]
    has_labels: bool

    @classmethod
    def by(cls, samples: Iterable[tuple[str, Parts]], config: SourceConfig) -> "Said":
        captions, has_labels = list[str](), False
        for name, parts in samples:
            try:
                captions += captions_in(parts, name, config, by_line=True)
                has_labels |= bool(labels_in(parts, name, config))
            except CapsightError:
                # Text that cannot be decoded is still text. Reading it for good will say so.
                captions += ["text"] * any(suffix in parts for suffix in TEXT_SUFFIXES)
        return cls(captions, has_labels)

    @property
    def has_captions(self) -> bool:
        return any(self.captions) and not looks_like(self.captions)

    def gives_labels(self, labelled: bool, config: SourceConfig) -> bool:
        is_asked = labelled or bool(config.label_column and not config.caption_column)
        return self.has_labels and (is_asked or not self.has_captions)

    def finding(self, labelled: bool, config: SourceConfig, where: str) -> Finding:
        if self.gives_labels(labelled, config):
            return Finding(Evidence.LABELS, f"images have labels {where}")
        evidence = Evidence.CAPTIONS if self.has_captions else Evidence.NONE
        return Finding(evidence, f"images have text {where}")


def _has_record(parts: Parts) -> bool:
    return bool(parts.get(".json") or parts.get(".xmp"))


def _record(parts: Parts, name: str, config: SourceConfig) -> dict[str, Any]:
    record: Any = {}
    if content := parts.get(".json"):
        record = parse_record(text_of(content, name, config), name)
    try:
        xmp = xmp_record(text_of(content, name, config)) if (content := parts.get(".xmp")) else {}
    except ValueError as error:
        raise CapsightError(f"{name}: invalid XMP ({error})") from error
    return xmp | (record if isinstance(record, dict) else {})
