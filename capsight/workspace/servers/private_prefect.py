"""Prefect's API for one command, without the UI and the scheduler, which it starts faster for."""

import sys

from capsight.utils.process import claim_process, without_collecting


def _serve(host: str, port: int) -> None:
    claim_process()
    with without_collecting():
        import uvicorn
        from prefect.server.api.server import create_app

        app = create_app(ephemeral=True, final=True)
    uvicorn.run(app, host=host, port=port, log_level="warning")


if __name__ == "__main__":
    _serve(sys.argv[1], int(sys.argv[2]))
