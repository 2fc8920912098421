"""Captions in a small file beside an image, in a folder or an archive."""

from capsight.config.sections.data import SourceConfig
from capsight.data.io.columns import usual_captions
from capsight.data.io.json_files import parse_record
from capsight.utils.charsets import decode

TEXT_SUFFIXES = ("txt", "caption", "text")


def text_of(content: bytes, name: str, config: SourceConfig) -> str:
    return "".join(decode(lambda: [content], name, config.encoding))


def captions_in_json(content: bytes, name: str, config: SourceConfig) -> list[str]:
    record = parse_record(text_of(content, name, config), name)
    return usual_captions(record, config) if isinstance(record, dict) else []
