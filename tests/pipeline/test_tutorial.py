"""The tutorial as it is written, on a few real photographs, with the real published encoders."""

import csv
import json
import re
import shutil

import httpx
import nbformat
import pytest
from nbclient import NotebookClient

from capsight.utils.subprocesses import tool_environment
from running import running, until
from support import CHECKOUT, shell_blocks
from team_servers import free_ports

pytestmark = pytest.mark.pipeline
PLACEHOLDER = "/path/to/your/images"
KINDS = r"(harbor|forest|beach|tennis)-\d+\.jpg"


@pytest.fixture
def photos(shared_data, tmp_path_factory):
    """Harbours and three other kinds of place, as the table that the tutorial shows."""
    folder, ucm = tmp_path_factory.mktemp("photos"), shared_data / "ucm"
    paths = {path.name: path for path in ucm.rglob("*.jpg")}
    listed = json.loads(next(ucm.glob("*.json")).read_text())["images"]
    with (folder / "captions.csv").open("w", newline="") as file:
        (table := csv.writer(file)).writerow(["image", "caption"])
        for word in ("harbor", "forest", "beach", "tennis"):
            found = (item for item in listed if word in item["sentences"][0]["raw"])
            for number, value in zip(range(20), found, strict=False):
                shutil.copy(
                    paths[value["filename"].rpartition("/")[2]], folder / f"{word}-{number}.jpg"
                )
                table.writerow([f"{word}-{number}.jpg", value["sentences"][0]["raw"]])
    return folder


def test_the_commands_lead_to_a_search_and_its_page(photos, tmp_path):
    script = shell_blocks(CHECKOUT / "docs/tutorial.md").replace(PLACEHOLDER, str(photos))
    port = free_ports(1)[0]
    with running("bash", "-ec", script.replace("8000", str(port)), cwd=tmp_path) as tutorial:
        until(lambda: tutorial.process.poll() is not None or "Ctrl-C stops" in tutorial.said, 900)
        assert "models:/capsight/1: promoted." in tutorial.said
        assert re.findall(KINDS, tutorial.said)[-3:] == ["harbor"] * 3
        answer = httpx.post(f"http://127.0.0.1:{port}/search", json={"text": "boats in a harbor"})
        assert (answer.json()["version"], re.findall(KINDS, answer.text)[:3]) == (1, ["harbor"] * 3)
        assert "<title>capsight" in httpx.get(f"http://127.0.0.1:{port}").text


@pytest.mark.slow
def test_the_notebook_does_the_same(photos, tmp_path):
    text = (CHECKOUT / "docs/tutorial.ipynb").read_text().replace(PLACEHOLDER, str(photos))
    client = NotebookClient(nbformat.reads(text, 4), timeout=900)
    shown = str(
        [cell.get("outputs") for cell in client.execute(cwd=tmp_path, env=tool_environment()).cells]
    )
    assert ("promoted" in shown, "text_embedding" in shown) == (True, True)
    assert re.findall(KINDS, shown)[-3:] == ["harbor"] * 3
