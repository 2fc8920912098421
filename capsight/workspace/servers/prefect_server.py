"""Prefect's server on loopback, closed to the web pages in its user's browser.

Whoever can call its API can have a worker run any command. Prefect itself lets every origin in.
"""

import os
import sys
from typing import Any

from capsight.utils.origins import App, Scope, is_foreign
from capsight.utils.process import claim_process, without_collecting

HOST = "127.0.0.1"
_REFUSAL = b"This server answers only its own pages, and programs on this machine."


def same_origin_only(app: App) -> App:
    async def guarded(scope: Scope, receive: Any, send: Any) -> None:
        if scope["type"] == "lifespan" or not is_foreign(scope):
            await app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            await send({"type": "http.response.start", "status": 403})
            await send({"type": "http.response.body", "body": _REFUSAL})

    return guarded


def _serve(port: int, is_api_alone: bool) -> None:
    """`is_api_alone` leaves out the UI and the scheduler, and starts faster."""
    claim_process()
    # Relative, so that the UI is its API's origin under any name or forwarded port.
    os.environ.setdefault("PREFECT_SERVER_UI_API_URL", "/api")
    # Prefect would copy its UI into its installed package, which may be read-only.
    home = os.environ.get("PREFECT_HOME") or os.path.expanduser("~/.prefect")
    os.environ.setdefault("PREFECT_SERVER_UI_STATIC_DIRECTORY", os.path.join(home, "ui"))
    with without_collecting():
        import uvicorn
        from prefect.server.api.server import create_app

        app = create_app(ephemeral=is_api_alone, final=True)
    uvicorn.run(same_origin_only(app), host=HOST, port=port, log_level="warning")


if __name__ == "__main__":
    _serve(int(sys.argv[1]), "--api-alone" in sys.argv)
