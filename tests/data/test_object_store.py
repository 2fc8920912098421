"""The real s3fs, against a server on loopback that speaks as much of S3 as it asks for."""

import re
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace

import fsspec
import pytest

from capsight.data.streaming import store
from capsight.errors import TransientError
from running import until
from support import serving

PIECE = 2**20
CONTENT = bytes(range(256)) * (52 * PIECE // 256)  # Over 50 MiB, s3fs makes the file at once.


@pytest.fixture
def bucket(monkeypatch):
    state = SimpleNamespace(requests=[], pause=lambda _: 0.05, sent=[], open=0)

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def answer(self, status, length=0):
            state.requests.append(f"{self.command} {self.path}")
            self.send_response(status)
            self.send_header("Content-Length", str(length))
            self.send_header("ETag", '"1"')
            self.end_headers()

        def do_GET(self):
            if "?" in self.path:
                return self.answer(403)
            span = re.search(r"(\d+)-(\d+)", self.headers.get("Range", ""))
            body = CONTENT[int(span[1]) : int(span[2]) + 1] if span else CONTENT
            self.answer(206 if span else 200, len(body))
            state.open += 1
            with suppress(OSError):
                for start in range(0, len(body), PIECE):
                    time.sleep(state.pause(start))
                    self.wfile.write(body[start : start + PIECE])
                    state.sent.append(start)
            state.open -= 1
            return None

        def do_HEAD(self):
            self.answer(403)

        def do_PUT(self):
            """The key may write under its prefix, and do nothing to the bucket."""
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.answer(200 if self.path.startswith("/team/mine/") else 403)

        def log_message(self, *_):
            pass

    with serving(Handler) as url:
        options = {"key": "a", "secret": "b", "endpoint_url": url, "skip_instance_cache": True}
        options["client_kwargs"] = {"region_name": "us-east-1"}
        monkeypatch.setitem(fsspec.config.conf, "s3", options)
        state.store = store.Store.at("s3://team/mine", stall_seconds=1.5)
        yield state


def test_a_slow_download_of_a_large_file_is_no_stall(bucket, tmp_path):
    bucket.pause = lambda _: 0.08
    bucket.store.fetch("shard", tmp_path / "shard")
    assert (tmp_path / "shard").read_bytes() == CONTENT
    assert bucket.requests == ["GET /team/mine/shard"]


def test_an_abandoned_download_ends_and_leaves_nothing(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "ATTEMPTS", 1)
    bucket.pause = lambda start: 5 if start == PIECE else 0.05
    with pytest.raises(TransientError, match="nothing came"):
        bucket.store.fetch("shard", tmp_path / "shard")
    until(lambda: not bucket.open)
    assert (len(bucket.sent) < 40, list(tmp_path.iterdir())) == (True, [])


def test_an_upload_asks_for_nothing_but_its_key(bucket, tmp_path):
    (tmp_path / "weights").write_bytes(b"1")
    bucket.store.upload(tmp_path / "weights", "7/weights")
    assert bucket.requests == ["PUT /team/mine/7/weights"]
