"""An audit's findings in a few lines: which rows to look at."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from capsight.errors import printable

AUDIT = "audit.json"
"""The findings' file in a data report."""
_NAMED = 3


def audit_lines(found: Mapping[str, Any]) -> Iterator[str]:
    """A line for each kind of finding that there is. `found` is the audit's JSON."""
    doubtful = [row for row in found["doubtful_captions"] if row["is_doubtful"]]
    kinds = Counter(leak["kind"] for leak in found["leaks"])
    yield from _line("doubtful captions", [f'{r["id"]} "{r["caption"][:30]}"' for r in doubtful])
    yield from _line("sets of copies", [" = ".join(ids[:_NAMED]) for ids in found["duplicates"]])
    yield from _line(
        "unusable images", [f"{r['id']} ({r['reason'][:40]})" for r in found["unusable"]]
    )
    if kinds:
        listed = ", ".join(f"{kind} {count:,}" for kind, count in kinds.items())
        yield f"held-out images that leak ({kinds.total():,}): {listed}"


def _line(what: str, rows: Sequence[str]) -> Iterator[str]:
    if rows:
        more = ", ..." * (len(rows) > _NAMED)
        yield printable(f"{what} ({len(rows):,}): {', '.join(rows[:_NAMED])}{more}")
