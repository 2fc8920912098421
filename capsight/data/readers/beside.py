"""Captions in a small file beside an image, in a folder or an archive."""

from capsight.charsets import decode
from capsight.config.sources import SourceConfig
from capsight.data.access.columns import usual_captions
from capsight.data.access.json_files import parse_record

TEXT_SUFFIXES = ("txt", "caption", "text")


def text_of(content: bytes, name: str, config: SourceConfig) -> str:
    return "".join(decode(lambda: [content], name, config.encoding))


def captions_in_json(content: bytes, name: str, config: SourceConfig) -> list[str]:
    record = parse_record(text_of(content, name, config), name)
    return usual_captions(record, config) if isinstance(record, dict) else []
