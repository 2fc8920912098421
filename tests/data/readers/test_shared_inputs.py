"""The files as users bring them, against the results that come with them."""

import json

import pytest

from capsight.errors import CapsightError
from support import SHARED, inspected

CASES = {
    f"{listing.parent.name}/{name}": (listing.parent / case.pop("path"), case)
    for listing in sorted(SHARED.glob("inputs/**/expected.json"))
    for name, case in json.loads(listing.read_text()).items()
}


def as_expected(found, keys):
    samples = found["samples"]
    derived = {
        "texts": sorted(text for sample in samples for text in sample["captions"]),
        "sizes": sorted([sample["width"], sample["height"]] for sample in samples),
        "labels": sorted({label for sample in samples for label in sample["labels"]}),
    }
    return {key: (found | derived)[key] for key in keys}


@pytest.mark.usefixtures("shared_data")
@pytest.mark.parametrize("name", CASES)
def test_it_gives_the_right_result(name):
    path, case = CASES[name]
    case = {key: sorted(value) if isinstance(value, list) else value for key, value in case.items()}
    refusal, other = case.pop("error_mentions", None), case.pop("or_error_mentions", None)
    try:
        found, message = inspected(path), None
    except CapsightError as error:
        message = str(error)
    if message or refusal:
        assert message
        assert refusal or other, message
        assert [word for word in refusal or other if word not in message] == [], message
        return
    problems = "\n".join(found["problems"])
    assert [word for word in case.pop("problems_mention", ()) if word not in problems] == []
    assert (found["samples"][0]["grey_levels"] or 0) >= case.pop("grey_levels_at_least", 0)
    assert as_expected(found, case) == case
