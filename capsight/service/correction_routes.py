"""The routes by which users correct the data: feedback on results, and the audit's review."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import pyarrow.compute as pc
from fastapi import APIRouter, HTTPException

from capsight.data.prepare.corrections import FEEDBACK, Correction
from capsight.errors import CapsightError
from capsight.service.bodies import Decision, Feedback
from capsight.service.corrections_file import CorrectionsFile, as_cell
from capsight.service.review import ReviewRow, review_rows
from capsight.service.switching import ModelSwitch
from capsight.utils.files import read_json

_SHOWN = 500


def correction_routes(models: ModelSwitch, file: CorrectionsFile, audit: Path | None) -> APIRouter:
    router = APIRouter(tags=["corrections"])

    def findings() -> list[ReviewRow]:
        if not (audit and audit.is_file()):
            raise CapsightError(
                "There is no audit here. Start the service in a workspace, after `capsight run`."
            )
        return list(review_rows(read_json(audit)))

    @router.post("/feedback")
    def feedback(body: Feedback) -> dict[str, Any]:
        """Says whether a result answers a query. It is in the corrections file on return."""
        served, text = models.current(), as_cell(body.text)
        rows = served.searcher().collection
        if not text:
            raise CapsightError("The query is empty. Give the words that were searched for.")
        if (row := rows.row_of(body.id)) is None:
            raise CapsightError("No image has that id. Give a result's id, or its image.")
        name, ids = rows.names[row].as_py(), rows.columns.get("id")
        # An id outlasts a move of the file, but several images may share one.
        if ids is not None and pc.sum(pc.equal(ids, ids[row])).as_py() == 1:
            name = ids[row].as_py()

        def is_earlier(found: Correction) -> bool:
            is_vote = found.action in FEEDBACK and found.id == name
            return is_vote and found.value.casefold() == text.casefold()

        vote = Correction(name, "right" if body.right else "wrong", text)
        file.change(is_earlier, [] if body.right is None else [vote])
        return served.identity | {"id": name, "text": text, "right": body.right}

    @router.get("/review")
    def review() -> dict[str, Any]:
        """The audit's findings with their decisions, the open ones first."""
        by_id = defaultdict[str, list[Correction]](list)
        for correction in file.read():
            by_id[correction.id].append(correction)
        rows = [row.as_json(by_id[row.id]) for row in findings()]
        rows.sort(key=lambda row: row["decision"] is not None)
        return {"file": file.path.name, "count": len(rows), "findings": rows[:_SHOWN]}

    @router.post("/review")
    def decide(body: Decision) -> dict[str, Any]:
        """Keeps, drops or rewords a finding, or undoes that."""
        if not (row := next((row for row in findings() if row.key == body.finding), None)):
            raise HTTPException(404, "The audit no longer has that finding. Load the review again.")
        lines = row.corrections(body.action, as_cell(body.caption or ""))
        file.change(row.is_decided_by, lines)
        return row.as_json(lines)

    return router
