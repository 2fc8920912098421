"""The tutorial as it is written, on a few real photographs, with the real published encoders."""

import csv
import json
import re
import shutil

import nbformat
import pytest
from nbclient import NotebookClient

from capsight.utils.subprocesses import tool_environment
from support import CHECKOUT, sh, shell_blocks
from team_servers import free_ports

pytestmark = pytest.mark.pipeline
PLACEHOLDER = "/path/to/your/images"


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


def test_the_commands_lead_to_a_search_and_a_served_champion(photos, tmp_path):
    script = shell_blocks(CHECKOUT / "docs/tutorial.md").replace(PLACEHOLDER, str(photos))
    script = script.replace("5001", str(free_ports(1)[0]))
    said = sh("bash", "-ec", f"trap 'kill $! || true' EXIT\n{script}", cwd=tmp_path).stdout
    assert "models:/capsight/1: promoted." in said
    assert re.findall(r"(harbor|forest|beach|tennis)-\d+\.jpg", said)[-3:] == ["harbor"] * 3
    answer = json.loads(said.splitlines()[-1])
    assert len(answer["predictions"][0]["text_embedding"]) == 512
    assert str(answer["model"]["version"]) == "1"


@pytest.mark.slow
def test_the_notebook_does_the_same(photos, tmp_path):
    text = (CHECKOUT / "docs/tutorial.ipynb").read_text().replace(PLACEHOLDER, str(photos))
    client = NotebookClient(nbformat.reads(text, 4), timeout=900)
    shown = str(
        [cell.get("outputs") for cell in client.execute(cwd=tmp_path, env=tool_environment()).cells]
    )
    assert ("promoted" in shown, "text_embedding" in shown) == (True, True)
    assert re.findall(r"(harbor|forest|beach|tennis)-\d+\.jpg", shown)[-3:] == ["harbor"] * 3
