"""Tasks that train go on from their checkpoints, to the very same result."""

import pytest

from capsight.training.loggers import ProgressLogger
from support import evaluated
from tiny_models import QUICKLY
from writers import voc

OFTEN = {"runtime": {"log_every": 1, "resume.every_steps": 2}}


def tasks(corpus, folder):
    images = [[("dog", False, (2, 2, 30, 28))], [("cat", False, (4, 1, 19, 22))]]
    tuning = {"data": corpus.folder / "labelled", "epochs": 3, "batch_size": 8, "checks": 4}
    boxes = {"data": voc(folder / "voc", {"trainval": images, "test": images}), "epochs": 6}
    return {"finetune": tuning, "augmented_linear": tuning, "detection": QUICKLY | boxes}


def files_of(folder):
    return {path.name: path.read_bytes() for path in (folder / "task").glob("*.json")}


@pytest.mark.parametrize("kind", ["finetune", "augmented_linear", "detection"])
def test_an_interrupted_task_ends_as_an_unbroken_one(corpus, tmp_path, capsys, kind):
    task, bundle = tasks(corpus, tmp_path)[kind] | {"kind": kind}, corpus.bundle()
    unbroken = evaluated(bundle, task, tmp_path / "unbroken", OFTEN)

    def crash(self, step, metrics):
        if step == 5:
            raise ZeroDivisionError

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ProgressLogger, "log", crash)
        with pytest.raises(ZeroDivisionError):
            evaluated(bundle, task, tmp_path, OFTEN)
    evaluated(bundle, task | {"epochs": 1}, tmp_path, OFTEN)
    assert "Resuming" not in capsys.readouterr().out
    assert evaluated(bundle, task, tmp_path, OFTEN) == unbroken
    assert "Resuming this task from step 4," in capsys.readouterr().out
    assert files_of(tmp_path) == files_of(tmp_path / "unbroken") != {}
    assert not any(tmp_path.glob("cache/tasks/*/checkpoints"))
