"""Opens URLs with fsspec, and tells a server's transient errors from its permanent ones."""

import asyncio
import errno
import re
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

import aiohttp
import fsspec
from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

from capsight.data.io.file_errors import (
    CutOffError,
    MissingFileError,
    RefusedFileError,
    UnreachableFileError,
    UnreadableFileError,
)
from capsight.errors import CapsightError, causes
from capsight.utils.extras import install_command
from capsight.utils.retries import Backoff

ATTEMPTS, FIRST_PAUSE, LONGEST_PAUSE = 6, 0.25, 120
# No total: a large file takes as long as it takes, while its bytes keep coming.
TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=120)
_REFUSALS = {
    401: "its server wants credentials",
    403: "its server forbids access to it",
    407: "the proxy wants credentials",
}
_PERMANENT_SERVER_ERRORS = (HTTPStatus.NOT_IMPLEMENTED, HTTPStatus.HTTP_VERSION_NOT_SUPPORTED)
# As s3fs and its kin report throttling and outages.
_TRANSIENT_ERRNOS = (errno.EBUSY, errno.EAGAIN, getattr(errno, "EREMOTEIO", errno.EBUSY))


@dataclass
class _Host:
    not_before: float = 0.0
    answers: int = 0


_hosts: defaultdict[str, _Host] = defaultdict(_Host)


def file_system(url: str) -> tuple[Any, str]:
    """The fsspec file system of a URL, and the path in it."""
    web = re.search(r"(?:^|::)(https?)://", url)
    try:
        return fsspec.url_to_fs(url, **({web[1]: {"get_client": _session}} if web else {}))
    except (ImportError, ValueError, OSError) as error:
        remedy = "Check it, and install the fsspec package for its protocol, such as gcsfs."
        if isinstance(error, ImportError) and url.startswith("s3://"):
            remedy = f"Run {install_command('team')}."
        raise _capsight_cause(error) or CapsightError(
            f"{url}: this URL cannot be opened ({error}). {remedy}"
        ) from error


async def _session(**options: Any) -> aiohttp.ClientSession:
    ours: dict[str, Any] = {"timeout": TIMEOUT, "trust_env": True, "middlewares": (_retrying,)}
    return aiohttp.ClientSession(**(ours | options))


async def _retrying(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """Raises errors of our own, since fsspec takes any of aiohttp's for a missing file."""
    host, name = _hosts[str(request.url.origin())], str(request.url.with_query(None))
    backoff, answers = Backoff(ATTEMPTS, FIRST_PAUSE), host.answers
    while True:
        # A pause that one request was told to make holds for all.
        while (wait := host.not_before - time.monotonic()) > 0:
            await asyncio.sleep(wait)
        retry_after = 0.0
        try:
            response = await send(request)
        except aiohttp.ClientSSLError as error:
            raise UnreadableFileError(name, "its server's certificate is not trusted") from error
        except aiohttp.ClientHttpProxyError as error:
            cause = _transient_cause(name, error.status, "the proxy")
        except (aiohttp.ClientConnectionError, TimeoutError):
            cause = "its server cannot be reached"
        else:
            if response.status < HTTPStatus.BAD_REQUEST or response.status == HTTPStatus.NOT_FOUND:
                host.answers += 1
                return response
            response.close()
            cause = _transient_cause(name, response.status, "its server")
            with suppress(InvalidHeader):
                retry_after = Retry().parse_retry_after(response.headers.get("Retry-After", ""))
        if retry_after > LONGEST_PAUSE:
            raise UnreachableFileError(name, f"{cause}, and asks to wait {retry_after:,.0f} s")
        # A host that answers others meanwhile is throttling, and will get to this one.
        pause, answers = backoff.after_failure(host.answers != answers), host.answers
        host.not_before = max(host.not_before, time.monotonic() + retry_after)
        # fsspec follows a failed HEAD with a GET, which is then the one to be repeated.
        if pause is None or request.method == "HEAD":
            raise UnreachableFileError(name, cause)
        await asyncio.sleep(pause)


def _transient_cause(name: str, status: int, who: str) -> str:
    """Describes a transient status, and raises for a permanent one."""
    if status in _REFUSALS:
        raise RefusedFileError(name, f"{_REFUSALS[status]} (HTTP {status})")
    if status == HTTPStatus.GONE:
        raise MissingFileError(name, f"it does not exist any more (HTTP {status})")
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        return f"{who} is throttling requests (HTTP {status})"
    is_outage = (
        status >= HTTPStatus.INTERNAL_SERVER_ERROR and status not in _PERMANENT_SERVER_ERRORS
    )
    if is_outage or status == HTTPStatus.REQUEST_TIMEOUT:
        return f"{who} is unavailable (HTTP {status})"
    raise UnreadableFileError(name, f"{who} answers HTTP {status}")


def explained(name: str, error: Exception) -> CapsightError:
    """Translates the exception of any remote file system into capsight's."""
    if known := _capsight_cause(error):
        return known
    if isinstance(error, aiohttp.ClientPayloadError | aiohttp.ClientConnectionError | TimeoutError):
        return CutOffError(name, "the connection broke off")
    if isinstance(error, PermissionError):
        return RefusedFileError(name, "its server forbids access to it")
    if any(
        isinstance(cause, ConnectionError) or getattr(cause, "errno", None) in _TRANSIENT_ERRNOS
        for cause in causes(error)
    ):
        return UnreachableFileError(name, "its server cannot be reached")
    if isinstance(error, FileNotFoundError):
        return MissingFileError(name, "it does not exist")
    cause = getattr(error, "strerror", None) or str(error).partition("?")[0]
    return UnreadableFileError(name, cause or type(error).__name__)


def _capsight_cause(error: Exception) -> CapsightError | None:
    return error.__cause__ if isinstance(error.__cause__, UnreadableFileError) else None
