"""Refuses a request by its headers, before any route sees it or its body is read."""

import asyncio
import hmac
from collections.abc import Collection
from typing import Any

from fastapi import HTTPException
from fastapi.responses import JSONResponse

from capsight.utils.limits import MAX_BYTES_AT_ONCE, MAX_REQUEST_BYTES, MAX_REQUESTS_AT_ONCE
from capsight.utils.origins import App, Scope, headers_of, is_foreign

_PROBES = ("/healthz", "/readyz")
_WITHOUT_A_KEY = ("/", "/docs", "/openapi.json", *_PROBES)
_STATIC = ("/page/", "/static-offline-docs/")
_TOO_LARGE = f"The request is over the limit of {MAX_REQUEST_BYTES // 2**20} MiB. Split it."
_FOREIGN = (
    "This service answers only its own page, and programs. To reach it by another host name, "
    "start it with --allow-host NAME."
)
RETRY, _CLOSE = {"Retry-After": "1"}, {"Connection": "close"}
_SECONDS_SILENT = 30


class Guard:
    def __init__(self, app: App, key: str | None, names: Collection[str]) -> None:
        self._app, self._key, self._names = app, key, {name.lower() for name in names}
        self._requests = self._bytes = 0

    async def __call__(self, scope: Scope, receive: Any, send: Any) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = headers_of(scope)
        is_chunked = "transfer-encoding" in headers
        size = MAX_REQUEST_BYTES if is_chunked else int(headers.get("content-length", 0))
        if refusal := self._refusal(scope, headers, size):
            return await refusal(scope, receive, send)
        has_more = True

        async def limited() -> Any:
            nonlocal has_more
            try:  # A client that stalls must not keep its place in the queue.
                message = await asyncio.wait_for(receive(), _SECONDS_SILENT if has_more else None)
            except TimeoutError:
                raise HTTPException(408, "The body stopped arriving.", _CLOSE) from None
            has_more = message.get("more_body")
            return message

        # All of this runs on the event loop's one thread.
        self._requests, self._bytes = self._requests + 1, self._bytes + size
        try:
            return await self._app(scope, limited, send)
        finally:
            self._requests, self._bytes = self._requests - 1, self._bytes - size

    def _refusal(self, scope: Scope, headers: dict[str, str], size: int) -> JSONResponse | None:
        # The address that the request arrived at is one of this machine's.
        if is_foreign(scope, {*self._names, scope["server"][0]}):
            return JSONResponse({"detail": _FOREIGN}, 403)
        is_public = scope["path"] in _WITHOUT_A_KEY or scope["path"].startswith(_STATIC)
        if self._key and not is_public and not _has_key(headers, self._key):
            detail = "Send the API key, as the header `Authorization: Bearer KEY`."
            return JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": "Bearer"})
        if size > MAX_REQUEST_BYTES:
            return JSONResponse({"detail": _TOO_LARGE}, 413)
        is_full = self._requests >= MAX_REQUESTS_AT_ONCE or self._bytes + size > MAX_BYTES_AT_ONCE
        if is_full and (size or scope["path"] not in (*_PROBES, "/metrics")):
            return JSONResponse({"detail": "The service's queue is full. Try again."}, 503, RETRY)
        return None


def _has_key(headers: dict[str, str], key: str) -> bool:
    given = headers.get("x-api-key") or headers.get("authorization", "").partition(" ")[2]
    return hmac.compare_digest(given.strip().encode("latin-1"), key.encode())
