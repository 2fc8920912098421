from contextlib import ExitStack

from capsight.utils.locks import is_held, locked, waiting_for


def test_a_wait_for_a_lock_is_reported_and_ends_when_the_lock_is_free(tmp_path):
    lock, said = tmp_path / "stage.lock", []
    with waiting_for(lock, said.append, "nobody"):
        assert said == []
    with ExitStack() as other_run:
        other_run.enter_context(locked(lock))

        def release(line):
            said.append(line)
            other_run.close()

        with waiting_for(lock, release, "another run"):
            assert (said, is_held(lock)) == (["Waiting for another run."], True)
    assert not is_held(lock)
