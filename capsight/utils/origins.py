"""Tells a server's requests from those that another site makes in its user's browser."""

from collections.abc import Awaitable, Callable, Collection, MutableMapping
from ipaddress import ip_address
from typing import Any
from urllib.parse import urlsplit

Scope = MutableMapping[str, Any]
App = Callable[[Scope, Any, Any], Awaitable[None]]


def headers_of(scope: Scope) -> dict[str, str]:
    return {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ip_address(host).is_loopback
    except ValueError:
        return False


def is_foreign(scope: Scope, names: Collection[str] = ()) -> bool:
    """Whether a browser sent this request for another site. A page cannot forge these headers.

    `names` are those that the server has besides loopback's.
    """
    headers = headers_of(scope)
    host = headers.get("host", "localhost")
    try:
        name = urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return True
    # Another name is a site that has pointed its DNS at this machine.
    if not (is_loopback(name) or name in names):
        return True
    if "origin" in headers:
        return headers["origin"] not in (f"http://{host}", f"https://{host}")
    # A link to the server is followed, but not shown in another site's frame.
    is_link = headers.get("sec-fetch-dest") == "document"
    return headers.get("sec-fetch-site", "none") not in ("none", "same-origin") and not is_link
