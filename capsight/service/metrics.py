"""What the service counts, for Prometheus."""

import time
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, ProcessCollector

from capsight.utils.origins import App, Scope


class ServiceMetrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        ours: dict[str, Any] = {"namespace": "capsight", "registry": registry}
        self.requests = Counter("requests", "Requests answered", ["route", "status"], **ours)
        self.seconds = Histogram("request_seconds", "Time to answer", ["route"], **ours)
        self.model = Info("model", "The model that answers", **ours)
        self.rows = Gauge("index_rows", "Images in its index", **ours)
        self.switches = Counter("model_switches", "Changes of the model that answers", **ours)
        self.is_stale = Gauge("model_stale", "1 while the alias names another version", **ours)
        self.load_failures = Counter("model_load_failures", "Versions that did not load", **ours)
        self.update_failures = Counter("index_update_failures", "Failed index updates", **ours)
        self.registry_failures = Counter("registry_failures", "Failed reads of the alias", **ours)
        self.empty = Counter("empty_searches", "Searches that found nothing", **ours)

    def counting(self, app: App) -> App:
        async def counted(scope: Scope, receive: Any, send: Any) -> None:
            started = time.perf_counter()

            async def noting(message: Any) -> None:
                if message["type"] == "http.response.start":
                    # Never the path itself, of which callers could make any number.
                    route = getattr(scope.get("route"), "path", "other")
                    self.requests.labels(route, message["status"]).inc()
                    self.seconds.labels(route).observe(time.perf_counter() - started)
                await send(message)

            await app(scope, receive, noting)

        return counted
