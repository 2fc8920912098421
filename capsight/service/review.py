"""The audit's findings as rows to decide on, and each decision as lines of corrections."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from capsight.data.prepare.corrections import Correction
from capsight.errors import CapsightError


class ReviewRow(NamedTuple):
    kind: str
    id: str
    reason: str
    caption: str = ""
    """The caption in doubt. A decision is then about it, and not about the image."""
    other_id: str | None = None

    @property
    def key(self) -> str:
        return f"{self.kind}:{self.id}"

    def corrections(self, action: str, caption: str) -> list[Correction]:
        if action == "reword" and not caption:
            raise CapsightError("To reword, give the new caption.")
        keep, drop = (Correction(self.id, name, self.caption) for name in ("keep", "drop"))
        reword = [drop] * bool(self.caption) + [Correction(self.id, "reword", caption)]
        return {"keep": [keep], "drop": [drop], "reword": reword, "undo": []}[action]

    def is_decided_by(self, correction: Correction) -> bool:
        name, action, value, _ = correction
        is_about_it = action in ("keep", "drop") and value == self.caption
        return name == self.id and (is_about_it or action == "reword")

    def as_json(self, corrections: Sequence[Correction]) -> dict[str, Any]:
        values = {found.action: found.value for found in corrections if self.is_decided_by(found)}
        decision = next((name for name in ("reword", "drop", "keep") if name in values), None)
        facts = {"key": self.key, "decision": decision, "new_caption": values.get("reword")}
        return self._asdict() | facts


def review_rows(audit: Mapping[str, Any]) -> Iterator[ReviewRow]:
    for row in audit["doubtful_captions"]:
        reason = "This caption fits its image no better than another image's would."
        yield ReviewRow("doubtful caption", row["id"], reason, row["caption"].strip())
    for row in audit["unusable"]:
        yield ReviewRow("unusable", row["id"], f"The image is unusable: {row['reason']}.")
    for first, *copies in audit["duplicates"]:
        reason = f"It is a copy of {first}."
        yield from (ReviewRow("copy", name, reason, other_id=first) for name in copies)
    for row in audit["leaks"]:
        reason = "It is in {split}, but {other_id} ({kind}) is in {other_split}.".format_map(row)
        yield ReviewRow("leak", row["id"], reason, other_id=row["other_id"])
