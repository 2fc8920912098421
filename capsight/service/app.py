"""The FastAPI application: its routes, its page, and its errors as messages."""

from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from capsight import __version__
from capsight.errors import CapsightError, printable
from capsight.service.correction_routes import correction_routes
from capsight.service.corrections_file import CorrectionsFile
from capsight.service.guard import RETRY
from capsight.service.prediction_routes import prediction_routes
from capsight.service.search_routes import search_routes
from capsight.service.switching import ModelSwitch, NotReadyError
from capsight.utils.limits import MAX_REQUEST_BYTES
from capsight.utils.secrets import without_secrets

_PAGE = Path(__file__).with_name("page")
_POLICY = "default-src 'self'; img-src 'self' blob: data:; frame-ancestors 'none'; base-uri 'none'"
_ERRORS_SHOWN = 3


def build_app(models: ModelSwitch, corrections: CorrectionsFile, audit: Path | None) -> FastAPI:
    app = FastAPIOffline(
        title="capsight",
        version=__version__,
        redoc_url=None,
        max_body_size=MAX_REQUEST_BYTES,
        telemetry=dict.fromkeys(("tracing", "metrics", "logs", "auto_configure"), False),
    )
    app.include_router(search_routes(models))
    app.include_router(prediction_routes(models))
    app.include_router(correction_routes(models, corrections, audit))
    app.mount("/page", StaticFiles(directory=_PAGE))

    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        return FileResponse(_PAGE / "index.html", headers={"Content-Security-Policy": _POLICY})

    @app.get("/healthz", tags=["operations"])
    async def healthz() -> dict[str, str]:
        """Answers as soon as the process is up."""
        return {"status": "ok"}

    @app.get("/readyz", tags=["operations"])
    async def readyz() -> dict[str, Any]:
        """503 until the first model and its index are loaded."""
        return {"status": "ok", **models.current(wait=False).identity}

    @app.get("/metrics", tags=["operations"], response_class=Response)
    async def metrics() -> Response:
        """In Prometheus' text format."""
        return Response(generate_latest(models.metrics.registry), 200, {}, CONTENT_TYPE_PLAIN_0_0_4)

    @app.exception_handler(CapsightError)
    async def refused(_: Request, error: CapsightError) -> Response:
        body = {"detail": printable(without_secrets(str(error)))}
        is_early = isinstance(error, NotReadyError)
        return JSONResponse(body, 503, RETRY) if is_early else JSONResponse(body, 422)

    @app.exception_handler(RequestValidationError)
    async def invalid(_: Request, error: RequestValidationError) -> Response:
        """FastAPI's would send the input back, which can be megabytes."""
        faults = (
            f"{'.'.join(map(str, fault['loc'][1:]))[:100] or 'The body'}: "
            f"{fault['msg'].removeprefix('Value error, ')}."
            for fault in error.errors()[:_ERRORS_SHOWN]
        )
        return JSONResponse({"detail": printable(" ".join(faults))}, 422)

    @app.exception_handler(OSError)
    async def unwritten(_: Request, error: OSError) -> Response:
        detail = f"{error.strerror}. Check the service's permissions and free disk space."
        return JSONResponse({"detail": detail}, 500)

    return app
