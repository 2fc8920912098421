"""When the watch asks for a retraining."""

import json

import pytest
from filelock import FileLock

from capsight.api import retraining
from capsight.api.retraining import begin_retraining, end_retraining, has_new_files
from capsight.pipeline.paths import WorkspacePaths
from support import tiny_config, write_image

CONFIG = tiny_config({"data.path": "photos"})


@pytest.fixture
def paths(tmp_path):
    write_image(tmp_path / "photos/a.png")
    return WorkspacePaths(tmp_path)


def test_an_attempt_that_did_not_end_is_repeated_after_longer_and_longer_pauses(paths, monkeypatch):
    minutes, asked = 0, []
    monkeypatch.setattr(retraining.time, "time", lambda: 60.0 * minutes)
    for minutes in range(0, 200, 15):
        if has_new_files(paths, CONFIG):
            asked.append((minutes, begin_retraining(paths, CONFIG)))
    assert asked == [(0, False), (15, True), (30, True), (75, True), (180, True)]
    end_retraining(paths)
    minutes = 10_000
    assert not has_new_files(paths, CONFIG)
    write_image(paths.root / "photos/b.png")
    assert has_new_files(paths, CONFIG)


def test_one_that_is_still_running_is_not_asked_for_again(paths):
    begin_retraining(paths, CONFIG)
    with FileLock(paths.lock_file("retrain")):
        assert not has_new_files(paths, CONFIG)
    assert has_new_files(paths, CONFIG)


@pytest.mark.parametrize(
    ("stored", "is_new"),
    [({"format_version": 1}, True), ({"format_version": 2, "unfinished": 0, "began": 1.5}, False)],
)
def test_each_stored_version_opens(paths, stored, is_new):
    paths.state.mkdir()
    fingerprint = {"fingerprint": retraining._fingerprint(paths, CONFIG)}
    (paths.state / "examined.json").write_text(json.dumps(stored | fingerprint))
    assert has_new_files(paths, CONFIG) == is_new
