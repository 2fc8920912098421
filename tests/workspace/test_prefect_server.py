"""Prefect's real server answers programs and its own pages, and no other site."""

import http.client
import json
import sys
from contextlib import closing

import pytest

from capsight.workspace.servers.local import is_listening
from running import running, until
from support import CHECKOUT
from team_servers import free_ports

UPGRADE = {"Connection": "Upgrade", "Upgrade": "websocket", "Sec-WebSocket-Version": "13"}
UPGRADE |= {"Sec-WebSocket-Key": "A" * 22 + "==", "Sec-WebSocket-Protocol": "prefect"}


@pytest.mark.pipeline
def test_no_other_site_reaches_it_and_its_ui_is_written_outside_its_package(tmp_path):
    (port,) = free_ports(1)

    def status(method, path, **headers):
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
            body = json.dumps({"name": "a"}) if method == "POST" else None
            connection.request(method, path, body, {"Content-Type": "application/json"} | headers)
            return connection.getresponse().status

    command = (sys.executable, "-m", "capsight.workspace.servers.prefect_server", str(port))
    with running(*command, cwd=tmp_path, env={"PREFECT_HOME": str(tmp_path)}):
        until(lambda: is_listening(f"http://127.0.0.1:{port}/api"))
        here, elsewhere = f"http://127.0.0.1:{port}", f"http://127.0.0.1:{port + 1}"
        for headers in (
            {"Origin": elsewhere},
            {"Origin": "null"},
            {"Sec-Fetch-Site": "cross-site"},
            {"Host": f"rebound.test:{port}", "Origin": f"http://rebound.test:{port}"},
        ):
            assert status("POST", "/api/flows/", **headers) == 403
        assert status("GET", "/api/events/in", Origin=elsewhere, **UPGRADE) == 403
        assert status("GET", "/api/events/in", Origin=here, **UPGRADE) == 101
        # 201 shows that none of the refused requests made it.
        assert status("POST", "/api/flows/") == 201
        assert status("POST", "/api/flows/", Origin=here) == 200
        link = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}
        assert status("GET", "/", Accept="text/html", **link) < 400
    assert list(tmp_path.glob("ui/**/index.html"))


def test_the_image_installs_the_locked_versions():
    image = (CHECKOUT / "deploy/Dockerfile").read_text()
    assert "--constraint /usr/src/capsight/requirements.lock" in image
    assert "!requirements.lock" in (CHECKOUT / "deploy/Dockerfile.dockerignore").read_text().split()
