"""Round the whole loop, on real servers: drift, new captions, retraining, promotion and search."""

import csv
import json
import re
import shutil
import sys
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest

import capsight
from capsight.errors import CapsightError
from capsight.workspace.servers.local import running_servers
from running import running, until
from support import edit_params, serving, sh
from team_servers import call

pytestmark = pytest.mark.slow
CHAMPION = "models:/capsight@champion"
SETTINGS = {
    "model.backbone.name": "timm/resnet18.a1_in1k",
    "model.contrastive.text_tower": {"name": "own", "frozen": False},
    "model.head": {"width": 32, "heads": 2, "feedforward": 64},
    "images.resolution": 96,
    "vocabulary.pieces": 200,
    "optimizer.lr": 0.003,
    "train": {"batch_size": 32, "micro_batch_size": 32, "interpolation": []},
    "promotion.regression": None,
}
BLOCK = """
import sys
from prefect.blocks.notifications import CustomWebhookNotificationBlock as Hook
message = {"subject": "{{subject}}", "body": "{{body}}"}
Hook(name="hook", url=sys.argv[1], json_data=message).save("team")
"""


def write_captions(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("image", "caption", "split"), *rows])


def photographs(shared_data, folder):
    """Eight products: few enough for a text tower that starts at random to learn their names."""
    source, rows = shared_data / "grocery", []
    with (source / "products.csv").open() as file:
        table = list(csv.DictReader(file))
    for product in sorted({row["caption"] for row in table})[::10][:8]:
        for number, row in enumerate([row for row in table if row["caption"] == product][:32]):
            name = Path(shutil.copy(source / row["image"], folder)).name
            rows.append((name, product, "val" if number % 4 == 0 else "train"))
    return rows


def aerial(shared_data, folder):
    """Four kinds of land use, of which the dataset has 100 images each."""
    images = json.loads((shared_data / "ucm/dataset.json").read_text())["images"]
    rows = []
    for start in (0, 300, 700, 1000):
        for number, value in enumerate(images[start : start + 60]):
            name = value["filename"].partition(".")[0] + ".jpg"
            shutil.copy(shared_data / "ucm/images" / name, folder)
            rows.append(
                (name, images[start]["sentences"][0]["raw"], "val" if number % 4 == 0 else "train")
            )
    return rows


def test_a_champion_meets_aerial_images_and_is_replaced_with_nobody_at_hand(shared_data, tmp_path):
    (data := tmp_path / "data").mkdir()
    write_captions(data / "captions.csv", known := photographs(shared_data, data))
    ws = capsight.Workspace.create(
        root := tmp_path / "workspace", data=data, presets="search", overrides=SETTINGS
    )
    deployments = (root / "prefect.yaml").read_text()
    deployments = re.sub(r"(&retraining|&notifying) false", r"\1 true", deployments)
    deployments = deployments.replace("slack-webhook/capsight", "custom-webhook/team").replace(
        "from_champion: false", "from_champion: true"
    )
    (root / "prefect.yaml").write_text(deployments.replace("data/incoming", "../data"))
    messages = []

    class Webhook(BaseHTTPRequestHandler):
        def do_POST(self):
            messages.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

    up = ("capsight", "up", "--prefect-port", "0", "--mlflow-port", "0")
    with serving(Webhook) as hook, running(*up, cwd=root) as servers:
        servers.awaits("Ctrl-C")
        api = running_servers(root).prefect_api
        sh(sys.executable, "-c", BLOCK, hook, cwd=root, env={"PREFECT_API_URL": api})
        assert [
            schedule["active"]
            for schedule in call(f"{api}/deployments/name/watch-flow/local")["schedules"]
        ] == [True]

        def start(flow, **parameters):
            deployment = call(f"{api}/deployments/name/{flow}-flow/local")["id"]
            call(f"{api}/deployments/{deployment}/create_flow_run", {"parameters": parameters})

        def ended(flow):
            time.sleep(0.5)
            query = {"flows": {"name": {"any_": [f"{flow}-flow"]}}, "sort": "START_TIME_ASC"}
            return [
                item["state"] for item in call(f"{api}/flow_runs/filter", query) if item["end_time"]
            ]

        def awaits(flow, count):
            def has_ended():
                failed = [
                    message
                    for message in messages
                    if "drift" not in message["subject"] and message["subject"] not in expected
                ]
                assert not failed, failed
                return len(ended(flow)) >= count

            until(has_ended, 400)
            return ended(flow)[count - 1]

        # The first champion comes the same way as later ones.
        expected = []
        start("watch")
        assert awaits("index", 1)["name"] == "Completed"
        first = ws.lineage(CHAMPION)

        arrived = aerial(shared_data, data)
        start("monitor")
        awaits("monitor", 1)
        assert "have drifted" in (root / "drift.html").read_text()
        assert "very labelled data" in awaits("retrain", 2)["message"]
        assert (
            "new images have drifted from the data of models:/capsight/1"
            in until(lambda: messages)[0]["body"]
        )

        write_captions(data / "captions.csv", known + arrived)
        edit_params(root, {"promotion.regression": 0.0})
        start("watch")
        until(lambda: any(run.status == "running" for run in ws.runs()))
        start("retrain")
        assert awaits("index", 2)["name"] == "Completed"
        assert Counter(item["name"] for item in ended("retrain")) == {"Completed": 2, "Skipped": 2}

        expected.append("capsight: promote-flow failed")
        start("promote", model="models:/capsight/1")
        until(lambda: len(messages) == 2)
        assert "models:/capsight/1 is not promoted. " in messages[1]["body"]

    second = ws.lineage(CHAMPION)
    assert (second.model, first.bundle_sha256 in str(second.started_from)) == (
        "models:/capsight/2",
        True,
    )
    text = arrived[-1][1]
    found = ws.search(CHAMPION, root / "index", text=text)
    wanted = {str(data / name) for name, caption, _ in arrived if caption == text}
    assert sum(item.image in wanted for item in found) >= 6
    with pytest.raises(CapsightError, match="made by models:/capsight/2"):
        ws.search("models:/capsight/1", root / "index", text=text)
