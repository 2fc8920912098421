"""XML that users bring: parsed without entities and within the limit of nesting, and XMP."""

import io
from xml.etree import ElementTree

from capsight.utils.limits import MAX_NESTING, TOO_DEEP

_DUBLIN_CORE, _ITEM = "{http://purl.org/dc/elements/1.1/}", "{*}li"
_LANGUAGE = "{http://www.w3.org/XML/1998/namespace}lang"


def parse_xml(text: str) -> ElementTree.Element:
    """Raises ValueError."""
    if "<!ENTITY" in text:
        raise ValueError("it defines entities")
    depth = 0
    try:
        for event, root in ElementTree.iterparse(io.StringIO(text.lstrip()), ("start", "end")):  # noqa: B007
            depth += 1 if event == "start" else -1
            if depth > MAX_NESTING:
                raise ValueError(TOO_DEEP)
    except ElementTree.ParseError as error:
        raise ValueError(str(error)) from error
    return root


def xmp_record(text: str) -> dict[str, str | list[str]]:
    """An XMP packet's `description` and `title` in its default language, and its `keywords`."""
    root, record = parse_xml(text.rstrip("\0")), dict[str, str | list[str]]()
    for field in ("description", "title"):
        items = root.findall(f".//{_DUBLIN_CORE}{field}//{_ITEM}")
        default = sorted(items, key=lambda item: item.get(_LANGUAGE) != "x-default")
        texts = [item.text for item in default or root.iter(_DUBLIN_CORE + field)]
        texts += [element.get(_DUBLIN_CORE + field) for element in root.iter()]
        record[field] = next(filter(None, texts), "").strip()
    keywords = root.findall(f".//{_DUBLIN_CORE}subject//{_ITEM}")
    return record | {"keywords": [item.text for item in keywords if item.text]}
