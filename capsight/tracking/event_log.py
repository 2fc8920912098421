"""A run's record as lines on disk, which is all that training sees of MLflow.

Lines are only ever added. A point is written once, so a resumed run, which goes over some steps
again, repeats none.
"""

import contextlib
import json
import os
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from capsight.tracking.record import EVENT_LOG_TAG, TrainingRecord
from capsight.utils.files import flush_to_disk, read_if_sound, write_json
from capsight.utils.terminal import report

FORMAT_VERSION = 1
EVENTS, SYSTEM = "events.jsonl", "system.jsonl"
_HEADER = "spool.json"

Event = dict[str, Any]
"""An event: `time`, and any of `experiment`, `parameters`, `tags`, `status`, `step`, `metrics`."""


class EventLog:
    def __init__(self, folder: Path) -> None:
        self.folder, header = folder, folder / _HEADER
        if (stored := read_if_sound(header, FORMAT_VERSION, "id")) is None:
            if header.exists():
                report(f"warning: {header} is damaged. Its events go to a new MLflow run.")
            stored = {"format_version": FORMAT_VERSION, "id": uuid.uuid4().hex}
            write_json(header, stored)
            flush_to_disk(header)
        self.id: str = stored["id"]
        self._written: set[tuple[int, str]] | None = None

    def add(self, file: str = EVENTS, /, **event: Any) -> None:
        line = json.dumps({"time": int(time.time() * 1000), **event}).encode() + b"\n"
        with (self.folder / file).open("a+b") as lines:
            if lines.seek(0, os.SEEK_END):
                lines.seek(-1, os.SEEK_END)
                # A crash, or a full disk, may have cut the last line short.
                line = line if lines.read(1) == b"\n" else b"\n" + line
            lines.write(line)

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        if self._written is None:
            # Steps only rise from here on, so earlier ones need not be remembered.
            later = (event for event in self.read()[0] if event.get("step", -1) >= step)
            self._written = {(event["step"], name) for event in later for name in event["metrics"]}
        if new := {k: value for k, value in metrics.items() if (step, k) not in self._written}:
            self.add(step=step, metrics=new)

    def flush(self) -> None:
        """Flushes the log before a checkpoint, which must not outlast its points."""
        flush_to_disk(self.folder / EVENTS, self.folder)

    def read(self, file: str = EVENTS, start: int = 0) -> tuple[list[Event], int]:
        """The whole lines from that byte on, and where they end."""
        if not (self.folder / file).exists():
            return [], start
        with (self.folder / file).open("rb") as lines:
            lines.seek(start)
            text = lines.read()
        text, events = text[: text.rfind(b"\n") + 1], []
        for line in text.splitlines():
            try:
                events.append(json.loads(line))
            except ValueError:
                continue  # Cut short, and so written again by the next attempt.
        return events, start + len(text)

    def record(self) -> TrainingRecord:
        events, _ = self.read()
        parameters: dict[str, str] = next(
            (e["parameters"] for e in events if "parameters" in e), {}
        )
        tags = {key: value for event in events for key, value in event.get("tags", {}).items()}
        record = TrainingRecord(parameters, tags | {EVENT_LOG_TAG: self.id}, self.id)
        for event in sorted((e for e in events if "step" in e), key=lambda e: e["step"]):
            record.log(event["step"], event["metrics"])
        return record

    def end(self, status: str) -> None:
        """Records the end of a run that was begun, unless it has ended so already."""
        statuses = [event["status"] for event in self.read()[0] if "status" in event]
        if statuses and statuses[-1] != status:
            # On a full disk, the first error is the one to tell.
            with contextlib.suppress(OSError):
                self.add(status=status)

    def delivered(self) -> dict[str, Any]:
        """The `run_id` that it went to, and for each file how many bytes."""
        try:
            return json.loads((self.folder / "delivered.json").read_bytes())
        except (OSError, ValueError):
            return {}

    def mark_delivered(self, run_id: str, ends: Mapping[str, int]) -> None:
        write_json(self.folder / "delivered.json", {"run_id": run_id, **ends})

    def is_waiting(self) -> bool:
        """Whether a run was begun, and MLflow lacks some of it."""
        done = self.delivered()
        has_news = any(self.read(file, done.get(file, 0))[0] for file in (EVENTS, SYSTEM))
        return has_news and bool(done or self.read()[0])
