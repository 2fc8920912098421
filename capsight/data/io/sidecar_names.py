"""Which image a file is a sidecar of: the one whose name it begins with."""

import os
import re
from collections.abc import Iterable, Iterator

from capsight.data.io.locations import loose

# Google Takeout cuts a sidecar's name to so many characters, and numbers a namesake at its end.
_CUT_TO = 46
_NUMBERED_LAST = re.compile(r"(.+?)(\.\w{3,4})(?:\.[a-z-]*)?(\(\d+\))")
_ROLE = re.compile(r"[_ -](captions?|labels?|tags|meta(data)?|info|description|annotations?)$")


class ImageNames:
    """The images of one folder."""

    def __init__(self, images: Iterable[str]) -> None:
        names = list(map(loose, images))
        self._known = {name[:_CUT_TO]: name for name in names if len(name) > _CUT_TO}
        self._known |= {key: key for name in names for key in (name, os.path.splitext(name)[0])}

    def begun_by(self, stem: str) -> str | None:
        """The image's name or stem, loosely spelt, for a file's name without its suffix."""
        return next(filter(None, map(self._known.get, _beginnings(loose(stem)))), None)


def _beginnings(stem: str) -> Iterator[str]:
    yield stem
    if numbered := _NUMBERED_LAST.fullmatch(stem):
        yield numbered.expand(r"\1\3\2")
        return
    yield _ROLE.sub("", stem)
    # `a.2.txt` is not for `a.jpg`, but for an `a.2.jpg` that has gone.
    while (parts := stem.rpartition("."))[1] and not parts[2].isdecimal():
        yield (stem := parts[0])
