"""The one exception that users see."""

import difflib
from collections.abc import Iterable

ERROR_PREFIX = "error: "


class CapsightError(Exception):
    """Something the user can put right. The message names the place, cause and remedy."""


def suggestion(wrong: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or lists them when none is near."""
    known = sorted(choices)
    nearest = difflib.get_close_matches(wrong, known, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(known)}."
