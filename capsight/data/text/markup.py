"""HTML in a table's cells, as shops export their descriptions."""

import re
import warnings
from collections.abc import Sequence

_BLOCKS = ("p", "div", "li", "ul", "ol", "tr", "td", "th", "h1", "h2", "h3", "h4", "h5", "h6")
_BLOCK = re.compile(rf"(?i)</(?:{'|'.join(_BLOCKS)})>|<br ?/?>")
_INLINE = re.compile(r"(?i)</(?:span|strong|em|b|i|u|a|font)>")


def is_html(text: str) -> bool:
    """One inline tag is not enough: a caption may quote one."""
    return "<" in text and _BLOCK.search(text) is not None


def are_html(texts: Sequence[str]) -> bool:
    filled = list(filter(None, texts))
    marked = [text for text in filled if is_html(text) or _INLINE.search(text)]
    return len(marked) > 1 and 2 * len(marked) >= len(filled)


def html_as_text(html: str) -> str:
    from bs4 import BeautifulSoup

    with warnings.catch_warnings(action="ignore"):  # It warns of a text that looks like a path.
        page = BeautifulSoup(_BLOCK.sub(r" \g<0> ", html), "html.parser")
    return " ".join(page.get_text().split())
