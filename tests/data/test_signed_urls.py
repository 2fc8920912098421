"""A URL is known by its query, and its signature is stored nowhere."""

import subprocess
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qs, urlsplit

import pyarrow.parquet as pq
import pytest

from capsight.api.session import Session
from capsight.config.loading import load_config
from capsight.data.shards import Shards
from capsight.utils.signed_urls import VARIABLE, unsigned, without_signatures
from support import TINY, edit_params, prepare_from, serving, set_flags, sh
from writers import png

SECRET = "0123secret4567signature"


@pytest.mark.parametrize(
    ("query", "kept"),
    [
        ("id=7", "id=7"),
        ("id=7&w=200&expires=3&sp=a", "id=7&w=200&expires=3&sp=a"),
        ("key=7&token=8", "key=7&token=8"),
        (f"X-Amz-Date=1&versionId=3&X-Amz-Signature={SECRET}", "versionId=3"),
        (f"AWSAccessKeyId=A&Expires=1&Signature={SECRET}", ""),
        (f"Policy=a&Signature={SECRET}&Key-Pair-Id=b&id=7", "id=7"),
        (f"X-Goog-Signature={SECRET}&generation=5", "generation=5"),
        (f"sv=2024&se=2027&sr=b&sp=r&sig={SECRET}", ""),
        (f"st=7&api_key={SECRET}", "st=7"),
        ("sig=7", "sig=7"),
    ],
)
def test_only_credentials_are_dropped(query, kept):
    plain = f"https://a.org/p.png?{kept}".removesuffix("?")
    assert unsigned(f"https://a.org/p.png?{query}") == plain
    assert without_signatures(f"(at https://a.org/p.png?{query}).") == f"(at {plain})."


def test_a_long_token_is_hidden_and_still_tells_images_apart():
    first, second = (unsigned(f"https://a.org/image?token={SECRET}{n}") for n in (1, 2))
    assert (first != second, SECRET in first, unsigned(first)) == (True, False, first)


class Photos(BaseHTTPRequestHandler):
    """An image's shade is its id. Nothing is served without a signature."""

    def do_GET(self):
        url = urlsplit(self.path)
        query = parse_qs(url.query)
        if url.path == "/table.csv":
            body = table(f"http://{self.headers['Host']}/photo.png?id={{}}&sig={SECRET}").encode()
        elif "id" in query:
            body = png(int(query["id"][0]))
        else:
            self.send_error(404)
            return
        self.send_response(200 if query.keys() & {"sig", "token"} else 403)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", "1")
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def table(url):
    return "image,caption\n" + "".join(f"{url.format(n)},a shade of {n}\n" for n in range(30))


@pytest.mark.parametrize(
    "spelling", ["photo.png?id={}&se=DAY&sig=SECRET", "{0}.png?id={0}&token=SECRET"]
)
def test_each_image_keeps_its_caption_and_its_split_when_it_is_signed_again(tmp_path, spelling):
    splits = []
    with serving(Photos) as url:
        for day in "12":
            signed = spelling.replace("DAY", day).replace("SECRET", SECRET + day)
            (tmp_path / "a.csv").write_text(table(f"{url}/{signed}"))
            prepare_from(tmp_path / "a.csv", out := tmp_path / day, validation_share=0.3)
            splits.append(list(Shards(out, "val").captions()))
            shards = Shards(out, ["train", "val"])
            assert {
                shards.value(r, "captions")[0]: shards.value(r, "image") for r in range(30)
            } == {f"a shade of {n}": png(n) for n in range(30)}
            assert not [path for path in out.iterdir() if SECRET.encode() in path.read_bytes()]
    assert splits[0] == splits[1]


def test_predict_gives_each_of_them_a_row(corpus, tmp_path):
    corpus.bundle().save(tmp_path / "model")
    with serving(Photos) as url:
        Session(None).predict(tmp_path / "model", f"{url}/table.csv?sig={SECRET}", tmp_path / "out")
    rows = pq.read_table(tmp_path / "out").to_pylist()
    assert [row["image"] for row in rows] == [f"photo.png?id={n}" for n in range(30)]
    assert len({tuple(row["embedding"]) for row in rows}) == 30


@pytest.mark.pipeline
def test_a_datasets_signature_reaches_no_file_commit_or_record(tmp_path):
    root, tiny = tmp_path / "model", {k: v for k, v in TINY.items() if k.startswith("train")}
    tiny |= {"model.backbone.name": "narrow_resnet8", "optimizer.schedule.warmup_steps": 1}
    with serving(Photos) as url:
        signed = f"{url}/table.csv?sig={SECRET}"
        sh("capsight", "init", root, "--data", signed, *set_flags(tiny), cwd=tmp_path)
        sh("capsight", "run", cwd=root)
        # Signed again by hand, and then on a machine that has never seen it.
        edit_params(root, {"data.path": f"{signed}2"})
        sh("dvc", "repro", "prepare", cwd=root)
        elsewhere = {"XDG_STATE_HOME": str(tmp_path / "other")}
        refused = sh("capsight", "stage", "survey", cwd=root, env=elsewhere, succeeds=False)
        sh("capsight", "stage", "survey", cwd=root, env=elsewhere | {VARIABLE: signed})
    assert VARIABLE in refused.stderr
    assert load_config(root / "params.yaml").data.path == f"{url}/table.csv"
    files = [path for path in root.rglob("*") if path.is_file()]
    assert root / "mlflow.db" in files
    assert [path for path in files if SECRET.encode() in path.read_bytes()] == []
    objects = subprocess.check_output(
        ["git", "cat-file", "--batch-all-objects", "--batch"], cwd=root
    )
    assert SECRET.encode() not in objects
