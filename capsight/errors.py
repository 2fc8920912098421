"""The one exception that users see."""

import difflib
from collections.abc import Iterable

ERROR_PREFIX = "error: "


class CapsightError(Exception):
    """Something the user can put right. The message names the place, cause and remedy."""


def suggestion(wrong: str, choices: Iterable[str]) -> str:
    """Offers the nearest choice, or lists them all when they are few and none is near."""
    known = sorted(choices)
    nearest = difflib.get_close_matches(wrong, known, n=1, cutoff=0.6 if len(known) < 30 else 0)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(known)}."
