"""The preset `search` on UCM from an empty cache, and what follows a run."""

import os
import resource
import statistics
import time
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path
from typing import Any

import capsight
from commands import run
from laptop.towers import plain_transformers


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def _disk_bytes(folder: Path) -> int:
    files = (path.stat() for path in folder.rglob("*") if path.is_file())
    return sum({facts.st_ino: facts.st_size for facts in files}.values())


def measure(data: Path, scratch: Path) -> dict[str, Any]:
    os.environ["CAPSIGHT_CACHE"] = str(scratch / "cache")
    root, files = scratch / "ucm", sorted((data / "ucm/images").iterdir())
    (plain := plain_transformers(files[:32]))()
    one_pass = _seconds(plain) * len(files) / 32
    del plain
    run("capsight", "init", root, "--data", data / "ucm")

    def command(*words: str | Path) -> float:
        return _seconds(lambda: print(run("capsight", *words, cwd=root)))

    def indexed() -> float:
        """The second call finds nothing to do, and so gives the cost of starting."""
        first, again = (command("index", "models:/capsight@champion", data / "ucm") for _ in "12")
        return (first - again) / one_pass

    found = {"seconds of a plain pass": one_pass, "passes of a run": command("run") / one_pass}
    command("promote")
    found["passes of index after a run"] = indexed()
    before = _disk_bytes(root)
    found["seconds of a second run"] = command("run", "--set", "train.seed=1")
    found["MB of a second version"] = (_disk_bytes(root) - before) / 1e6
    command("promote", "--force", "--reason", "to time the index")
    found["passes of index after a promotion"] = indexed()

    def search_cpu() -> float:
        started = resource.getrusage(resource.RUSAGE_CHILDREN)
        command("search", "models:/capsight@champion", "index", "--text", "a harbour", "--top", "1")
        ended = resource.getrusage(resource.RUSAGE_CHILDREN)
        return sum(ended[:2]) - sum(started[:2])

    found["CPU seconds of a search"] = statistics.median(search_cpu() for _ in range(3))
    with chdir(root):
        workspace, texts = capsight.Workspace(), [f"{n} boats in a harbour" for n in range(40)]
        model = workspace.load("models:/capsight@champion")
        timed: dict[str, Callable[[str], object]] = {
            "text tower": model.embed_text,
            "Session.search": lambda t: workspace.search(
                "models:/capsight@champion", "index", text=t
            ),
        }
        for name, work in timed.items():
            each = (_seconds(lambda text=text, work=work: work(text)) for text in texts)
            found[f"ms of {name}"] = 1000 * statistics.median(each)
    return found
