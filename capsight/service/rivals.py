"""The model that the page compares the served one with, and the verdict between the two."""

from contextlib import suppress
from functools import lru_cache
from typing import Any

from capsight.api.session import Session
from capsight.errors import CapsightError
from capsight.tracking.address import model_name
from capsight.tracking.lookup import CANDIDATE
from capsight.tracking.model_uri import Identified
from capsight.tracking.published_models import starting_address

_START = "starting model"


class Rivals:
    def __init__(self, session: Session) -> None:
        self._stored_verdicts = lru_cache(16)(session.stored_verdicts)
        self._session = session

    def of(self, served: Identified) -> tuple[str, str]:
        """The other model's role and address."""
        if served.version:
            name = model_name(served.name)
            with suppress(CapsightError):  # There may be no candidate.
                if (address := self._session.resolve(f"models:/{name}@{CANDIDATE}")) != served.name:
                    return CANDIDATE, address
        if not (start := starting_address(served.bundle)) or start == served.name:
            raise CapsightError(
                "There is nothing to compare with: this model started from no other, and there is "
                "no newer candidate. `capsight run` registers one."
            )
        return _START, start

    def verdicts(self, served: Identified, other: Identified, role: str) -> dict[str, Any]:
        """The verdicts that the later model got when it was registered, and that model's name."""
        judged, against = (served, f"the {_START}") if role == _START else (other, served.name)
        found = self._stored_verdicts(judged.run_id) if judged.run_id else []
        fitting = [verdict for verdict in found if verdict["against"].endswith(against)]
        return {"judged": judged.name, "verdicts": fitting}
