"""Follows an alias: loads and indexes its new version beside the old one, and then switches."""

import threading
import time
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from capsight.api.session import Session
from capsight.errors import CapsightError, printable
from capsight.service.indexes import Indexes
from capsight.service.metrics import ServiceMetrics
from capsight.service.served_model import ServedModel
from capsight.utils.secrets import without_secrets
from capsight.utils.terminal import Report

_SECONDS_BETWEEN_POLLS, _SECONDS_TO_RETRY, _SECONDS_TO_WAIT = 0.5, 30, 30
_MODELS_KEPT = 3
"""The champion, the one before it, and one to compare with."""
_IDLE_PER_UPDATE = 10
"""A large source is looked through at most a tenth of the time."""


class NotReadyError(CapsightError):
    """The same request will be answered once a model has been loaded."""


class ModelSwitch:
    """One thread polls the alias, and `run` does all the slow work. Requests only read."""

    def __init__(
        self,
        session: Session,
        model: str,
        indexes: Indexes | None,
        device: str,
        refresh_seconds: float,
        report: Report,
    ) -> None:
        self.session, self.alias, self.metrics = session, model, ServiceMetrics()
        self._indexes, self._device, self._report = indexes, device, report
        self._refresh_seconds = refresh_seconds
        self._wanted, self._compared = session.resolve(model), ""
        self._loaded = OrderedDict[str, ServedModel]()
        self._failed: dict[str, tuple[float, str]] = {}
        self._next_update: dict[str, float] = {}
        self._current: ServedModel | None = None
        self._lock, self._stopped = threading.Lock(), threading.Event()
        self.is_ready = threading.Event()
        # A tokenizer cannot be shared, and torch uses every core.
        self._model_thread = ThreadPoolExecutor(1)

    def current(self, wait: bool = True) -> ServedModel:
        self.is_ready.wait(_SECONDS_TO_WAIT * wait)
        if not self._current:
            raise NotReadyError("The model is being loaded, and its images indexed. Try again.")
        return self._current

    def other(self, address: str) -> ServedModel:
        """A model to compare with. The first request for it has it loaded."""
        self._compared = address
        if served := self._loaded.get(address):
            return served
        if failure := self._failed.get(address):
            raise CapsightError(failure[1])
        raise NotReadyError(f"{address} is being loaded, and its images indexed. Try again.")

    def load_first(self) -> None:
        self._load(self._wanted)
        self._switch()

    def run(self) -> None:
        """Loads and indexes models until interrupted, which loses no more than `index` would."""
        threading.Thread(target=self._poll, daemon=True).start()
        try:
            while True:
                for address in filter(None, dict.fromkeys([self._wanted, self._compared])):
                    self._attend_to(address)
                    self._switch()
                if self._current and self._current is not self._loaded.get(self._wanted):
                    self._attend_to(self._address_of(self._current))
                time.sleep(_SECONDS_BETWEEN_POLLS / 5)
        finally:
            self._stopped.set()

    def _poll(self) -> None:
        was_read = True
        while not self._stopped.wait(_SECONDS_BETWEEN_POLLS):
            try:
                self._wanted, was_read = self.session.resolve(self.alias), True
            except Exception as error:  # Whatever the registry does, the service goes on.
                self.metrics.registry_failures.inc()
                if was_read:
                    self._warn(f"{self.alias} cannot be read", error)
                was_read = False
            self._switch()

    def _switch(self) -> None:
        with self._lock:
            served = self._loaded.get(self._wanted)
            self.metrics.is_stale.set(served is None)
            if served and served is not self._current:
                self.metrics.switches.inc(self._current is not None)
                self._current = served
                self._loaded.move_to_end(self._wanted)
                self.metrics.model.info({k: str(v or "") for k, v in served.identity.items()})
                self._report(f"Serving {served.model.name}")
                self.is_ready.set()
            if self._current and (index := self._current.index):
                self.metrics.rows.set(len(index.rows))

    def _attend_to(self, address: str) -> None:
        if time.monotonic() < self._failed.get(address, (0, ""))[0]:
            return
        served = self._loaded.get(address)
        try:
            if not served:
                self._load(address)
            elif self._indexes and self._is_due(address, served, self._indexes):
                self._update(address, served)
            self._failed.pop(address, None)
        except Exception as error:  # Nothing that is wrong with one version may end the service.
            (self.metrics.update_failures if served else self.metrics.load_failures).inc()
            what = (
                f"The index of {address} was not updated" if served else f"{address} did not load"
            )
            self._failed[address] = time.monotonic() + _SECONDS_TO_RETRY, self._warn(what, error)

    def _is_due(self, address: str, served: ServedModel, indexes: Indexes) -> bool:
        is_time = bool(indexes.source) and time.monotonic() >= self._next_update[address]
        return is_time or indexes.has_changed(served)

    def _load(self, address: str) -> None:
        served = ServedModel(self.session.identify(address), self._device, self._in_turn)
        self._update(address, served)
        served.warm_up()
        with self._lock:
            self._loaded[address] = served
            needed = (address, self._wanted, self._current and self._address_of(self._current))
            spare = [known for known in self._loaded if known not in needed]
            for known in spare[: max(0, len(self._loaded) - _MODELS_KEPT)]:
                del self._loaded[known]
                self._compared = "" if known == self._compared else self._compared

    def _update(self, address: str, served: ServedModel) -> None:
        started = time.monotonic()
        if self._indexes:
            self._indexes.update(served)
        idle = _IDLE_PER_UPDATE * (time.monotonic() - started) * (address in self._loaded)
        self._next_update[address] = time.monotonic() + max(self._refresh_seconds, idle)

    def _address_of(self, served: ServedModel) -> str:
        return next(address for address, known in list(self._loaded.items()) if known is served)

    def _in_turn(self, work: Any, *arguments: Any) -> Any:
        return self._model_thread.submit(work, *arguments).result()

    def _warn(self, what: str, error: Exception) -> str:
        cause = str(error) if isinstance(error, CapsightError) else repr(error)
        message = without_secrets(f"{what}: {printable(cause)}")
        self._report(f"warning: {message}")
        return message
