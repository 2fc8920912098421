"""A small shop: its catalogue, a workspace with two versions, and `capsight serve` on it."""

import re
import uuid
from contextlib import chdir, contextmanager

import httpx
from mlflow import MlflowClient
from PIL import Image

import capsight
from pictures import EDITS, picture, write_catalogue
from running import running, until
from support import edit_params, run_stages
from tiny_models import settings

COLOURS, SHAPES = ("red", "green", "blue"), ("circle", "square", "ring", "cross")
MARKUP = "<img src=x onerror=alert(1)>"
ROWS = 122


def write_shop(folder):
    """p120 is a copy of p7, p121 is blank, and p5 alone is rare, and has markup as its title."""
    pictures = [*map(picture, range(120)), EDITS["halved"](picture(7)), Image.new("RGB", (99, 99))]
    rows = [
        {
            "id": f"p{n}",
            "image": f"{n}.jpg",
            "caption": MARKUP if n == 5 else f"a {COLOURS[n % 3]} {SHAPES[n % 4]}",
            "kind": "rare's" if n == 5 else SHAPES[n % 4],
            "brand": "Oatly Barista" if n in (11, 12) else "",
            "price": n + 0.5,
            "split": ("test", "val", "train", "train", "train")[n // 24 % 5]
            if n != 120
            else "test",
            "picture": image,
        }
        for n, image in enumerate(pictures)
    ]
    return write_catalogue(folder, rows)


def trained_shop(folder, hub):
    """A workspace whose champion is version 1, and whose candidate is version 2."""
    found = settings(hub, "siglip") | {"optimizer.lr": 0.02, "data.find_similar": False}
    found |= {"train.interpolation": [], "train.checks.keep_best": None, "runtime.workers": 0}
    found |= {"train.checks.patience": None}
    root = folder / "workspace"
    capsight.Workspace.create(
        root, data=write_shop(folder / "data"), presets="search", overrides=found
    )
    run_stages(root, "prepare")
    for steps in (6, 20):
        edit_params(root, {"train.steps": steps})
        run_stages(root, "pretrain", "evaluate retrieval", "register")
        set_alias(root, 1)
    return root


def set_alias(root, version):
    """As the MLflow UI does it."""
    with chdir(root):
        client = MlflowClient(f"sqlite:///{root}/mlflow.db")
        client.set_registered_model_alias("capsight", "champion", version)


@contextmanager
def service(*arguments, cwd, env=None):
    """Yields a client of it. At the end it must stop cleanly."""
    command = ("capsight", "serve", *map(str, arguments), "--port", "0")
    with running(*command, cwd=cwd, env=env, name=f"service-{uuid.uuid4().hex}") as process:
        process.awaits("Ctrl-C stops it")
        url = re.search(r"http://[\d.:]+", process.said)[0]
        with httpx.Client(base_url=url, timeout=60) as client:
            client.process = process
            yield client
        process.process.terminate()
        process.ends(0)


def post(client, route, status=200, **body):
    answer = client.post(route, json=body)
    assert answer.status_code == status, answer.text
    return answer.json()


def await_version(client, version):
    until(lambda: client.get("/readyz").json()["version"] == version)
