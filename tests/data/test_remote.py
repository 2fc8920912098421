"""A server's faults, each told from the others, on a server of our own."""

import time
from collections import Counter
from functools import partial
from http.server import SimpleHTTPRequestHandler
from urllib.parse import urlsplit

import aiohttp
import pytest
from fsspec.implementations.http import HTTPFileSystem

from capsight.config.sections.data import SourceConfig
from capsight.data.fingerprints import data_fingerprint
from capsight.data.io import remote
from capsight.data.io.locations import Location
from capsight.errors import CapsightError, TransientError
from support import inspected, serving
from writers import CAPTIONED, CAPTIONS


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr(remote, "FIRST_PAUSE", 0.001)
    HTTPFileSystem.clear_instance_cache()


class Faulty(SimpleHTTPRequestHandler):
    """`fault(path, times asked)` gives None, a status, a status with Retry-After, or "cut"."""

    def __init__(self, *arguments, fault, asked, **options):
        self._fault, self._asked = fault, asked
        super().__init__(*arguments, **options)

    def send_head(self):
        self.path = urlsplit(self.path).path  # As a proxy, it is asked for a whole URL.
        self._asked[self.path] += 1
        if (fault := self._fault(self.path, self._asked[self.path])) is None:
            return super().send_head()
        status, pause = fault if isinstance(fault, tuple) else (fault, None)
        self.send_response(200 if status == "cut" else status)
        self.send_header("Content-Length", "99" if status == "cut" else "0")
        if pause:
            self.send_header("Retry-After", pause)
        return self.end_headers()

    def log_message(self, *_):
        pass


def faulty(folder, fault):
    return serving(partial(Faulty, directory=folder, fault=fault, asked=Counter()))


@pytest.mark.parametrize("name", ["csv", "sidecars", "webdataset", "coco"])
@pytest.mark.parametrize("status", [429, 503])
def test_passing_faults_cost_no_image_and_make_nothing_stale(tmp_path, name, status):
    CAPTIONED[name](tmp_path)
    are_on = False
    with faulty(tmp_path, lambda _, asked: status if are_on and asked % 3 else None) as url:
        before, are_on = data_fingerprint(url, SourceConfig()), True
        assert data_fingerprint(url, SourceConfig()) == before
        found = inspected(url)
    assert (found["images"], found["problems"]) == (len(CAPTIONS), [])


@pytest.mark.parametrize("failing", ["/a.png", "/a.txt", "/"])
def test_an_outage_is_an_error_that_is_tried_again_and_no_missing_image(tmp_path, failing):
    CAPTIONED["sidecars"](tmp_path)
    with faulty(tmp_path, lambda path, _: 503 if path == failing else None) as url:
        for read in (inspected, partial(data_fingerprint, config=SourceConfig())):
            with pytest.raises(TransientError, match=r"is unavailable \(HTTP 503\)"):
                read(url)


@pytest.mark.parametrize(
    ("status", "cause"),
    [
        (401, "wants credentials (HTTP 401)"),
        (403, "forbids access to it (HTTP 403)"),
        (404, "does not exist"),
    ],
)
def test_lasting_faults_are_told_apart(tmp_path, status, cause):
    CAPTIONED["csv"](tmp_path)
    with faulty(
        tmp_path, lambda path, _: status if path.endswith(("/", "b.png", "no.csv")) else None
    ) as url:
        (problem,) = inspected(f"{url}/data.csv")["problems"]
        with pytest.raises(CapsightError) as error:
            inspected(f"{url}/no.csv?signature=secret")
    assert cause in problem
    assert cause in str(error.value)
    assert "secret" not in str(error.value)
    assert not isinstance(error.value, TransientError)


def test_expired_credentials_make_nothing_stale(tmp_path):
    with faulty(tmp_path, lambda *_: 401) as url, pytest.raises(CapsightError, match="HTTP 401"):
        data_fingerprint(f"{url}/set", SourceConfig())


def test_hosts_that_stay_down_can_be_skipped(tmp_path):
    CAPTIONED["csv"](tmp_path / "served")
    with faulty(
        tmp_path / "served/images", lambda path, _: 503 if path == "/b.png" else None
    ) as url:
        # Images below the table's folder would be taken for its downloaded copies.
        (table := tmp_path / "table/x.csv").parent.mkdir()
        table.write_text(f"url,text\n{url}/a.png,One\n{url}/b.png,Two\n")
        with pytest.raises(TransientError, match=r"data\.skip_unreachable"):
            inspected(table)
        assert inspected(table, skip_unreachable=True)["skipped"] == 1


def test_retry_after_is_heeded(tmp_path):
    (tmp_path / "a").write_text("here")
    times = []

    def fault(path, asked):
        times.append(time.monotonic())
        return (429, "3600") if path == "/b" else (429, "1") if asked == 1 else None

    with faulty(tmp_path, fault) as url:
        assert Location.of(f"{url}/a").stamp().startswith("4 ")
        assert times[1] - times[0] >= 1
        with pytest.raises(TransientError, match="asks to wait 3,600 s"):
            Location.of(f"{url}/b").read()


def test_an_answer_that_breaks_off_is_asked_for_again(tmp_path):
    (tmp_path / "a").write_text("here")
    with faulty(tmp_path, lambda path, asked: "cut" if path == "/b" or asked == 1 else None) as url:
        assert Location.of(f"{url}/a").read() == b"here"
        with pytest.raises(TransientError, match="the connection broke off"):
            Location.of(f"{url}/b").read()


def test_a_slow_file_outlasts_aiohttps_own_limit(monkeypatch):
    monkeypatch.setattr(aiohttp.client, "DEFAULT_TIMEOUT", aiohttp.ClientTimeout(total=0.1))

    class Slow(SimpleHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            for _ in range(4):
                time.sleep(0.1)
                self.wfile.write(b"x")

    with serving(Slow) as url:
        with pytest.raises(TimeoutError):
            HTTPFileSystem().cat_file(f"{url}/a")
        assert Location.of(f"{url}/a").read() == b"xxxx"


def test_the_environments_proxy_is_used(tmp_path, monkeypatch):
    (tmp_path / "a").write_text("by proxy")
    with faulty(tmp_path, lambda *_: None) as proxy, faulty(tmp_path, lambda *_: 403) as origin:
        for name in ("http_proxy", "no_proxy"):
            monkeypatch.delenv(name.upper(), raising=False)
            monkeypatch.setenv(name, proxy if name == "http_proxy" else "")
        assert Location.of(f"{origin}/a").read() == b"by proxy"
