"""What several test files need."""

import json
import os
import re
import shutil
import subprocess
import sysconfig
import venv
from contextlib import chdir, contextmanager
from dataclasses import dataclass
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread
from unittest.mock import patch

from PIL import Image

from capsight.config.documents import apply_overrides, dump_yaml, read_document
from capsight.config.loading import config_from_presets
from capsight.config.sections.data import DataConfig
from capsight.config.sections.tasks import CaptionsTask
from capsight.data.text.tokenizer import Tokenizer
from capsight.utils.subprocesses import tool_environment

CHECKOUT = Path(__file__).parent.parent
FIXTURES = Path(__file__).parent / "fixtures"
SHARED = (CHECKOUT / os.environ.get("CAPSIGHT_SHARED", "../shared")).resolve()

# Each of these characters means something in a URL or in SQL.
ODD_NAME = """my%20ws why? it's "odd" #1"""
TINY = {
    "generate.scenes.train_images": 48,
    "generate.scenes.val_images": 10,
    "generate.scenes.probe_images": 30,
    "data.test_split": False,  # So few images leave none to spare.
    "vocabulary.pieces": 90,
    "train.steps": 6,
    "train.batch_size": 8,
    "optimizer.schedule.warmup_steps": 1,
    "runtime.log_every": 2,
    "runtime.validate_every": 3,
    "promotion.beat_baseline": False,  # Six steps teach nothing.
}


def tiny_config(overrides=None, *later):
    return config_from_presets(["scenes"], TINY | (overrides or {}), *filter(None, later))


def set_flags(overrides):
    return [part for key, v in overrides.items() for part in ("--set", f"{key}={json.dumps(v)}")]


def sh(*command, cwd, env=None, succeeds=True, timeout=600):
    """Run a command as a user would, and check how it ended."""
    done = subprocess.run(
        [str(part) for part in command],
        cwd=cwd,
        env=tool_environment() | (env or {}),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    done.output = done.stdout + done.stderr
    assert (done.returncode == 0) == succeeds, done.output
    assert "Traceback" not in done.output, done.output
    return done


def shell_blocks(page):
    """A Markdown page's commands, as one script."""
    return "".join(re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL))


def copy_checkout(folder):
    """A repository with what a clone of the working tree would hold."""
    listed = sh("git", "ls-files", "-co", "--exclude-standard", cwd=CHECKOUT).stdout.splitlines()
    for name in listed:
        if (CHECKOUT / name).is_file() and name != "dvc.lock":
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, folder / name)
    sh("git", "init", "-q", cwd=folder)
    commit_all(folder)
    return folder


def install(requirement, folder):
    """A new environment that borrows our libraries, but not our editable capsight."""
    venv.create(folder)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    options = ("--no-deps", "--no-build-isolation", "--ignore-installed")
    sh(folder / "bin/python", "-m", "pip", "install", *options, requirement, cwd=folder)
    return packages


def commit_all(folder):
    sh("git", "add", "-A", cwd=folder)
    sh("git", "commit", "-qm", "Test", "--allow-empty", cwd=folder)


def write_image(path, colour="red", size=(20, 12)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, colour).save(path)
    return path


def prepare_from(path, folder, workers=None, report=None, **settings):
    from capsight.data.prepare.data_report import write_data_report
    from capsight.data.prepare.pipeline import prepare
    from capsight.data.readers import open_source

    config = DataConfig(path=str(path), **{"test_split": False} | settings)
    source, reported = open_source(config.path, config), {}

    def approve(done):
        reported.update(write_data_report(done, report) if report else {})

    return prepare(source, folder, config, print, workers=workers, approve=approve) | reported


def context(cache, config=None):
    from capsight.evaluation.context import EvalContext
    from capsight.models.hardware import choose_hardware

    config = config or tiny_config({"runtime.device": "cpu", "train.precision": "fp32"})
    hardware = choose_hardware(config.runtime.device, config.train.precision)
    return EvalContext(config.runtime, hardware, cache, print)


def evaluated(bundle, task, folder, overrides=None):
    """One task's metrics. Its details go to `folder / "task"`."""
    from capsight.evaluation.evaluator import Evaluator
    from capsight.evaluation.factory import build_task

    settings = {"runtime.device": "cpu", "train.precision": "fp32", **(overrides or {})}
    config = tiny_config({"evaluate.task": task | {"data": str(task["data"])}} | settings)
    built = build_task(config.evaluate["task"], context(folder / "cache", config))
    return Evaluator({"task": built}).evaluate(bundle, folder)["task"]


def validation_loss(bundle, prepared):
    from capsight.evaluation.evaluator import Evaluator
    from capsight.evaluation.tasks.loss import Loss

    task = Loss(CaptionsTask(data=str(prepared)), context(cache=None))
    return Evaluator({"val": task}).evaluate(bundle)["val"]["loss"]


def targets_of(network, *images):
    """Each image is a list of captions."""
    from capsight.models.family import Annotation

    return network.objective.targets([[Annotation(c, [], [0]) for c in image] for image in images])


def loss_on(network, feature_map, *images):
    from capsight.models.backbones.base import Features

    sums = network.loss_sums(Features.averaged(feature_map), targets_of(network, *images))
    return sum(sums.values())


def run_stages(root, *stages):
    """As DVC would, but in this process: a stage takes longer to start than to run."""
    from capsight.cli.main import main

    with chdir(root):
        for stage in stages:
            assert main(["stage", *stage.split()]) == 0, stage


def edit_params(root, changes):
    params = read_document(root / "params.yaml")
    apply_overrides(params, changes)
    (root / "params.yaml").write_text(dump_yaml(params))


def params_of_a_run(folder, overrides):
    """The file that its stages would read."""
    from capsight.config.loading import load_config, resolve
    from capsight.pipeline.overrides import overridden
    from capsight.utils.files import read_text

    base, value = load_config(folder / "params.yaml"), folder / "run.yaml"
    text = overridden(read_text(folder / "params.yaml"), base, resolve(base, overrides), overrides)
    value.write_text(text, "utf-8")
    return value


def inspected(path, **settings):
    from capsight.data.prepare.inspection import inspect

    return inspect(str(path), DataConfig(**settings), print)


def captions_by_image(path, **settings):
    return {s["image"]: s["captions"] for s in inspected(path, **settings)["samples"]}


@contextmanager
def serving(handler):
    """A web server on loopback. Gives its URL."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class _QuietFiles(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


def serving_folder(folder):
    return serving(partial(_QuietFiles, directory=folder))


@dataclass
class Corpus:
    folder: Path

    @classmethod
    def generate(cls, folder):
        from capsight.data.scenes import generate_scenes
        from capsight.data.shards import Shards
        from capsight.data.text.tokenizer import train_tokenizer
        from capsight.data.token_shards import tokenize

        config = tiny_config()
        generate_scenes(config.generate["scenes"], folder)
        prepare_from(folder / "captioned", folder / "prepared")
        prepare_from(folder / "labelled", folder / "classes")
        captions = Shards(folder / "prepared", "train").captions()
        tokenizer = train_tokenizer(captions, config.vocabulary)
        tokenizer.save(folder / "vocabulary")
        tokenize(folder / "prepared", tokenizer, 30, folder / "tokens")
        return cls(folder)

    @classmethod
    def in_shards_of(cls, images, folder):
        # On one core, since a worker process would not see the patch.
        with (
            patch("capsight.data.prepare.chunks.IMAGES_PER_SHARD", images),
            patch("capsight.data.prepare.pipeline.usable_cores", lambda: 1),
        ):
            return cls.generate(folder)

    def shards(self, split, kind="prepared"):
        from capsight.data.shards import Shards

        return Shards(self.folder / kind, split)

    def stream(self, config):
        from capsight.data.sampler import ExampleStream

        images, tokens = self.shards("train"), self.shards("train", "tokens")
        return ExampleStream(images, tokens, config.images, config.train)

    def bundle(self, config=None):
        from capsight.inference.bundle import Bundle

        return Bundle.untrained(config or tiny_config(), Tokenizer.load(self.folder / "vocabulary"))

    def train(self, overrides=None, best_checkpoint=None):
        """The trained bundle and its curves."""
        from capsight.evaluation.factory import training_callbacks
        from capsight.training.trainer import Job, train

        config = tiny_config(
            {"runtime.device": "cpu", "train.precision": "fp32", **(overrides or {})}
        )
        bundle, curves = self.bundle(config), Curves()
        found = context(self.folder / "cache", config)
        checks = training_callbacks(
            bundle, self.folder / "prepared", config.train.checks, found, best_checkpoint
        )
        job = Job.of(bundle, self.stream(config), config.train, config.optimizer)
        train(job, config.runtime, found.hardware, [curves], checks)
        return bundle, curves

    def val_images(self):
        return sorted((self.folder / "captioned" / "val").glob("*.png"))


class Curves(dict):
    def log(self, step, metrics):
        for name, value in metrics.items():
            self.setdefault(name, {})[step] = value
