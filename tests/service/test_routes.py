"""The service's routes, over HTTP, against a real process."""

import base64
import io
import json
import select
import socket

import numpy as np
import pytest
from PIL import Image

import capsight
from capsight.cli.main import main
from capsight.data.prepare.corrections import read_corrections
from capsight.data.shards import Shards
from capsight.utils.limits import MAX_REQUEST_BYTES, MAX_REQUESTS_AT_ONCE
from running import until
from shop import ROWS, post, service
from support import run_stages, sh

pytestmark = [pytest.mark.pipeline, pytest.mark.xdist_group("service")]


def encoded(path):
    return base64.b64encode(path.read_bytes()).decode()


def ids(client, **query):
    return [row["id"] for row in post(client, "/search", **{"cutoff": False} | query)["results"]]


def test_it_answers_as_the_command_does(client, shop, monkeypatch, capsys):
    monkeypatch.chdir(shop)
    where = {"kind": ["ring", "cross"], "price": {"min": 10, "max": 90}}
    answer = post(client, "/search", text="a photo", like="p2", where=where, top=4, offset=1)
    flags = "--where kind=ring --where kind=cross --where price>=10 --where price<=90 --like p2"
    words = ["search", answer["model"], "index", "--text", "a photo", *flags.split()]
    assert main([*words, "--top", "4", "--offset", "1", "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert (answer["model"], answer["version"], len(printed)) == ("models:/capsight/1", 1, 4)
    assert answer["results"] == [
        row | {"score": pytest.approx(row["score"], abs=1e-5)} for row in printed
    ]
    for row in printed:
        assert (row["columns"]["kind"] in where["kind"], 10 <= row["columns"]["price"] <= 90) == (
            True,
            True,
        )


def test_filters_come_before_the_nearest_and_stay_data(client):
    assert ids(client, text="a red circle", where={"kind": "rare's"}, top=1) == ["p5"]
    assert ids(client, text="a ring", where={"kind": "' OR 1=1 --"}) == []
    refusal = post(client, "/search", 422, text="a ring", where={"kind = 1 --": 1})["detail"]
    assert "The columns are: id, caption, kind, brand, price" in refusal
    assert "holds numbers" in post(client, "/search", 422, text="a", where={"price": "x"})["detail"]


def test_an_id_comes_first_then_a_name_and_copies_come_once(client, shop):
    assert ids(client, text="P77", cutoff=True)[0] == "p77"
    assert set(ids(client, text="barista", cutoff=True)[:2]) == {"p11", "p12"}
    image = encoded(shop.parent / "data/7.jpg")
    assert {"p7", "p120"} <= set(ids(client, image=image, top=200, copies=True))
    assert len(once := ids(client, image=image, top=200)) == ROWS - 1
    assert (once[0], "p120" in once) == ("p7", False)
    assert [
        name for at in (0, 50, 100) for name in ids(client, image=image, top=50, offset=at)
    ] == once
    assert not {"p7", "p120"} & set(ids(client, like="p7", top=200))


def test_the_models_cutoff_applies_unless_it_is_turned_off(client, shop):
    cutoff = capsight.Workspace(shop).open_bundle("models:/capsight/1").text_cutoff
    hidden = 0
    for text in ("yellow diamond", "left of the white", "small purple triangle"):
        query = {"text": text, "top": 200}
        everything = post(client, "/search", **query, cutoff=False)["results"]
        shown = post(client, "/search", **query)["results"]
        assert shown == [row for row in everything if row["score"] >= cutoff]
        hidden += len(everything) - len(shown)
    assert hidden


def test_the_models_routes_give_pythons_values(client, shop):
    model, labels = capsight.Workspace(shop).load("models:/capsight/1"), ["ring", "cross"]
    paths = [shop.parent / f"data/{n}.jpg" for n in (1, 2)]
    records = [
        {"image": encoded(path), "text": text} for path, text in zip(paths, labels, strict=True)
    ]
    columns = {key: [record[key] for record in records] for key in records[0]}
    for body in ({"dataframe_records": records}, {"inputs": columns}):
        rows = post(client, "/embed", **body)["predictions"]
        for key, wanted in (
            ("embedding", model.embed(paths)),
            ("text_embedding", model.embed_text(labels)),
        ):
            np.testing.assert_allclose([row[key] for row in rows], wanted, atol=1e-5)
    rows = post(client, "/classify", images=columns["image"], params={"labels": labels})
    assert [(row["label"], row["scores"]) for row in rows["predictions"]] == [
        (label, pytest.approx(scores, abs=1e-5))
        for label, scores in model.classify_with_scores(paths, labels)
    ]
    assert "writes no captions" in post(client, "/caption", 422, images=columns["image"])["detail"]


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        ("/search", {}, "nothing to search by"),
        ("/search", {"text": " "}, "is empty"),
        ("/search", {"text": "a" * 10_001}, "at most 10000"),
        ("/search", {"text": "a", "top": 1001}, "top: "),
        ("/search", {"text": "a", "offset": 999}, "over the limit of 1,000"),
        ("/search", {"txt": "a"}, "txt: Extra"),
        ("/search", {"image": "data/1.jpg"}, "in base 64"),
        ("/search", {"image": "AAAA"}, "not an image"),
        ("/search", {"image": base64.b64encode(b"P6 20000 20000 255\n").decode()}, "pixels"),
        ("/search", {"like": "../params.yaml"}, "No image has the id"),
        ("/embed", {"inputs": [{"text": "a"}, {}]}, "the same columns"),
        ("/embed", {"texts": ["a"] * 1025}, "at most 1024"),
        ("/feedback", {"text": "a", "id": "p999", "right": True}, "No image has that id"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_explained(client, route, body, cause):
    assert cause in post(client, route, 422, **body)["detail"]


def test_it_serves_no_file_but_the_indexs_images(client, shop):
    answer = client.get("/thumbnail", params={"image": "p3"})
    assert Image.open(io.BytesIO(answer.content)).size == (128, 128)
    Image.new("RGB", (9, 9)).save(unlisted := shop.parent / "data/unlisted.png")
    for name in (str(unlisted), "unlisted.png", "../workspace/params.yaml"):
        assert client.get("/thumbnail", params={"image": name}).status_code == 404
    assert client.get("/page/%2e%2e/app.py").status_code == 404


def test_it_answers_no_other_site_and_only_on_loopback(client):
    for headers in ({"Host": "shop.example"}, {"Origin": "http://shop.example"}, {"Host": "["}):
        assert client.post("/search", json={"text": "a"}, headers=headers).status_code == 403
    assert client.process.listens_beyond_loopback() == []


def announced(client, length):
    """A connection that has declared a body, and sends none."""
    line = socket.create_connection(("127.0.0.1", client.base_url.port), timeout=30)
    line.sendall(b"POST /search HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % length)
    return line


def test_past_a_limit_it_refuses_before_it_reads_the_body(client):
    with announced(client, MAX_REQUEST_BYTES + 1) as line:
        assert b" 413 " in line.recv(100)
    waiting = [announced(client, 10) for _ in range(MAX_REQUESTS_AT_ONCE + 8)]
    (refused, *_), _, _ = select.select(waiting, [], [], 30)
    assert b" 503 " in refused.recv(100)
    post(client, "/search", 503, text="a")
    assert client.get("/healthz").status_code == 200
    for line in waiting:
        line.close()
    until(lambda: client.post("/search", json={"text": "a"}).status_code == 200)
    pieces = (b" " * 2**20 for _ in range(33))
    assert client.post("/search", content=pieces).status_code == 413


def test_feedback_becomes_a_caption_of_training_images_only(client, shop):
    (shop / "corrections.csv").write_text("id,action,value,note\np50,drop,,out of stock\n")
    text = '=SUM(1, "ö")'
    for name, right in (("p60", False), ("p60", True), ("p0", True), ("p30", True), ("p61", True)):
        post(client, "/feedback", text=f" {text}\n", id=name, right=right)
    post(client, "/feedback", text=text, id="p61", right=None)
    assert [row[:3] for row in read_corrections(shop / "corrections.csv")] == [
        ("p50", "drop", ""),
        *((name, "right", text) for name in ("p60", "p0", "p30")),
    ]
    assert ',"=SUM' not in (shop / "corrections.csv").read_text()
    assert "out of stock" in (shop / "corrections.replaced.csv").read_text()

    def images_with_it(split):
        images = Shards(shop / "artifacts/prepared", split)
        return [
            images.value(n, "key")
            for n in range(len(images))
            if text in images.value(n, "captions")
        ]

    run_stages(shop, "prepare")
    assert list(map(images_with_it, ("train", "val", "test"))) == [["60.jpg"], [], []]


def test_without_an_index_it_serves_the_model_and_with_a_key_only_to_its_holders(corpus, tmp_path):
    corpus.bundle().save(tmp_path / "model")
    image = corpus.val_images()[0]
    with service("model", cwd=tmp_path, env={"CAPSIGHT_API_KEY": "sesame"}) as client:
        assert [client.get(route).status_code for route in ("/", "/readyz", "/metrics")] == [
            200,
            200,
            401,
        ]
        client.headers["Authorization"] = "Bearer sesam"
        post(client, "/caption", 401, images=[encoded(image)])
        client.headers["Authorization"] = "Bearer sesame"
        (row,) = post(client, "/caption", images=[encoded(image)], beam_size=2)["predictions"]
        assert [row["caption"]] == capsight.load(tmp_path / "model").caption(image, beam_size=2)
        assert "--index" in post(client, "/search", 422, image=encoded(image))["detail"]
        assert "/caption" in client.get("/openapi.json").json()["paths"]
        assert (
            'capsight_requests_total{route="/caption",status="200"} 1.0'
            in client.get("/metrics").text
        )
        busy = ("--port", client.base_url.port)
        assert (
            "another --port"
            in sh("capsight", "serve", "model", *busy, cwd=tmp_path, succeeds=False).stderr
        )


def test_off_loopback_it_does_not_start_without_a_key(capsys):
    assert main(["serve", "model", "--host", "0.0.0.0"]) == 1
    assert "CAPSIGHT_API_KEY" in capsys.readouterr().err
