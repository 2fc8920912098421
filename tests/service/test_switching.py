"""Promotions, rollbacks and changes of the source, while clients go on searching."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from mlflow import MlflowClient

import capsight
from pictures import picture
from running import until
from shop import await_version, post, set_alias

pytestmark = [pytest.mark.pipeline, pytest.mark.xdist_group("service")]
TEXTS = [f"{size} {colour}" for size in ("small", "large") for colour in ("white", "orange")]


def test_no_answer_fails_or_mixes_two_models_under_16_clients(client, shop):
    workspace, done, answers = capsight.Workspace(shop), threading.Event(), []
    paths = sorted(map(str, shop.parent.glob("data/*.jpg")))
    exact = {n: workspace.load(f"models:/capsight/{n}").similarity(paths, TEXTS) for n in (1, 2)}
    assert np.abs(exact[1] - exact[2]).mean() > 0.01

    def search(number):
        while not done.is_set():
            answer = post(client, "/search", text=TEXTS[number % 4], cutoff=False, top=3)
            answers.append((number % 4, answer))

    def served_by(version):
        count = len(answers)
        await_version(client, version)
        until(lambda: sum(a["version"] == version for _, a in answers[count:]) > 32)

    with ThreadPoolExecutor(16) as pool:
        clients = [pool.submit(search, number) for number in range(16)]
        try:
            served_by(1)
            workspace.promote(force_reason="a test")
            served_by(2)
            workspace.rollback()
            served_by(1)
        finally:
            done.set()
    assert [future.exception() for future in clients] == [None] * 16
    for text, answer in answers:
        rows = [paths.index(row["image"]) for row in answer["results"]]
        wanted = exact[answer["version"]][:, text]
        assert [row["score"] for row in answer["results"]] == pytest.approx(wanted[rows], abs=1e-4)
        assert answer["results"][0]["score"] == pytest.approx(wanted.max(), abs=1e-4)


def test_a_version_that_does_not_load_leaves_the_old_one_serving(client, shop, tmp_path):
    store = MlflowClient(f"sqlite:///{shop}/mlflow.db")
    broken = store.create_model_version("capsight", tmp_path.as_uri(), tags={"bundle_sha256": "0"})
    set_alias(shop, broken.version)
    try:
        until(lambda: "capsight_model_load_failures_total 1.0" in client.get("/metrics").text)
        assert "capsight_model_stale 1.0" in client.get("/metrics").text
        assert post(client, "/search", text="a ring")["version"] == 1
    finally:
        set_alias(shop, 1)
    until(lambda: "capsight_model_stale 0.0" in client.get("/metrics").text)


def test_it_follows_its_source(client, shop):
    before = (table := shop.parent / "data/table.csv").read_text()
    picture(999).save(table.with_name("new.png"))

    def is_found():
        return client.post("/search", json={"like": "fresh"}).status_code == 200

    for text, is_listed in (
        (f"{before}fresh,new.png,a ring,ring,,1,train\n", True),
        (before, False),
    ):
        table.with_name("draft").write_text(text)
        table.with_name("draft").replace(table)
        until(lambda wanted=is_listed: is_found() == wanted)
    assert "warning: The index" not in client.process.said
