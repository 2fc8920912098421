import json
import os

import pytest

from capsight.pipeline.dvc.locks import RWLOCK, clear_stale_lock

OURS = json.dumps({"read": {"data": [{"pid": os.getpid(), "cmd": "dvc repro"}]}})


@pytest.mark.parametrize(
    ("content", "is_older_than_its_holder", "is_stale"),
    [(OURS, False, False), (OURS, True, True), ("{}", True, False), ("", False, True)],
    ids=["held", "id used again", "free", "cut short"],
)
def test_only_a_lock_that_nobody_holds_is_removed(
    tmp_path, content, is_older_than_its_holder, is_stale
):
    lock = tmp_path / RWLOCK
    lock.parent.mkdir(parents=True)
    lock.write_text(content)
    if is_older_than_its_holder:
        os.utime(lock, (0, 0))
    assert (clear_stale_lock(tmp_path), lock.exists()) == (is_stale, not is_stale)
