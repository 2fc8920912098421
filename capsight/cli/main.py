"""Parses the command line. Each command is the module of its name, imported only when called."""

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence

from capsight import __version__
from capsight.errors import ERROR_PREFIX, CapsightError
from capsight.workspace.environment import without_secrets

STAGES = (
    "generate",
    "survey",
    "prepare",
    "vocabulary",
    "tokenize",
    "pretrain",
    "evaluate",
    "register",
)
_DATASET = "a file, a folder, a pattern such as 'part-{000..099}.tar', or a URL"
_FORMATS = (
    "coco, karpathy, flickr, csv, jsonl, parquet, webdataset, sidecars, class_folders, "
    "coco_instances, lvis, voc, inaturalist, cifar10, sequence_files"
)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="capsight", description="Turn captioned images into a traceable vision backbone."
    )
    parser.add_argument("--version", action="version", version=f"capsight {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    def add_set(to: argparse.ArgumentParser, effect: str) -> None:
        to.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help=effect)

    def add_json(to: argparse.ArgumentParser) -> None:
        to.add_argument("--json", action="store_true", help="print one JSON document")

    def add_source(to: argparse.ArgumentParser) -> None:
        to.add_argument("--images", metavar="DIR", help="the images' folder, if it lies elsewhere")
        to.add_argument("--format", metavar="NAME", help=f"if not recognised: {_FORMATS}")
        to.add_argument("--encoding", metavar="NAME", help="if not Unicode or Windows-1252")
        for role in ("image", "caption", "split"):
            to.add_argument(f"--{role}-column", metavar="NAME", help="if it has no usual name")

    inspect = command("inspect", "read a dataset as prepare would, and say what is in it")
    inspect.add_argument("path", metavar="PATH", help=_DATASET)
    add_source(inspect)
    add_set(inspect, "a value of the section data, such as data.validation_share=0.2")
    add_json(inspect)

    download = command("download", "fetch, verify and unpack a public dataset")
    download.add_argument("dataset", metavar="NAME", help="coco2017, voc2007 or cifar10")
    download.add_argument("--out", metavar="DIR", help="default: data/NAME")
    download.add_argument("--mirror", metavar="URL", help="a folder that serves the same archives")
    download.add_argument("--checksums", metavar="FILE", help="the mirror's own, as from sha256sum")
    add_json(download)

    init = command("init", "make a workspace with git, DVC and the three YAML files")
    init.add_argument("folder", nargs="?", default=".", metavar="DIR", help="default: here")
    init.add_argument(
        "--preset",
        action="append",
        default=[],
        metavar="NAME",
        help="scenes (the default), small (the default with --data), flickr8k, coco, resnet20, "
        "resnet50_imagenet or vgg; "
        "give it again to add an ablation, such as masked_lm",
    )
    init.add_argument("--data", metavar="PATH", help=_DATASET)
    add_source(init)
    init.add_argument("--probe", metavar="PATH", help="labelled images for the linear probe")
    init.add_argument(
        "--config", metavar="YAML", help="an original VirTex config, or a params.yaml"
    )
    init.add_argument("--start-from", metavar="MODEL", help="fine-tune this bundle or version")
    add_set(init, "write this value to params.yaml")

    run = command("run", "run the pretrain flow in this workspace")
    add_set(run, "change a value of params.yaml for this run only")
    add_json(run)

    up = command("up", "start Prefect, the deployment and the MLflow UI, until Ctrl-C")
    up.add_argument("--prefect-port", type=int, metavar="PORT", help="default: 4200 if it is free")
    up.add_argument("--mlflow-port", type=int, metavar="PORT", help="default: 5000 if it is free")

    def add_model(to: argparse.ArgumentParser, images: bool) -> None:
        to.add_argument("model", metavar="MODEL", help="a bundle folder, or models:/NAME@ALIAS")
        if images:
            to.add_argument("images", nargs="+", metavar="IMAGE", help="files and folders")
            to.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto")

    caption = command("caption", "caption images")
    add_model(caption, images=True)
    method = caption.add_mutually_exclusive_group()
    method.add_argument("--beam-size", type=int, default=5, metavar="N", help="default: 5")
    method.add_argument("--nucleus-size", type=float, metavar="P", help="sample instead, e.g. 0.9")
    caption.add_argument("--seed", type=int, default=0, help="of the sampling")
    caption.add_argument("--prompt", default="", metavar="TEXT", help="the captions' first words")
    caption.add_argument("--max-steps", type=int, metavar="N", help="most tokens to write")
    caption.add_argument("--attention", metavar="DIR", help="draw where each word looked")
    add_json(caption)

    embed = command("embed", "write pooled features, in the order given")
    add_model(embed, images=True)
    embed.add_argument("--out", required=True, metavar="FILE.npy")
    add_json(embed)

    evaluate = command("evaluate", "run evaluation tasks on any models, and print one table")
    evaluate.add_argument(
        "models", nargs="+", metavar="MODEL", help="bundles or models:/ addresses"
    )
    evaluate.add_argument("--tasks", metavar="YAML", help="default: this workspace's params.yaml")
    evaluate.add_argument(
        "--task", action="append", default=[], metavar="NAME", help="only this one"
    )
    evaluate.add_argument("--untrained", action="store_true", help="add the first model, untrained")
    evaluate.add_argument("--out", metavar="DIR", help="keep plots, predictions and the table here")
    evaluate.add_argument("--cache", metavar="DIR", help="for prepared data and features")
    add_set(evaluate, "change or add a task, as in 'evaluate.NAME={kind: knn, data: PATH}'")
    add_json(evaluate)

    sweep = command("sweep", "run a sweep's trials, skipping those that are finished")
    sweep.add_argument(
        "file", metavar="FILE", help="or objectives, widths, depths, backbones, data_efficiency"
    )
    sweep.add_argument("--dry-run", action="store_true", help="check and list the trials")
    add_json(sweep)

    compare = command("compare", "show what differs between runs, and write a report")
    compare.add_argument(
        "runs", nargs="*", metavar="RUN", help="addresses or run ids; default: the newest six"
    )
    compare.add_argument("--sweep", metavar="NAME", help="its finished trials")
    compare.add_argument("--out", default="comparison.html", metavar="FILE.html")
    add_json(compare)

    promote = command("promote", "make a version the champion, if the gates in params.yaml hold")
    promote.add_argument("model", nargs="?", metavar="MODEL", help="default: the candidate")
    promote.add_argument("--dry-run", action="store_true", help="judge it, and change nothing")
    promote.add_argument("--force", action="store_true", help="whatever its metrics")
    promote.add_argument("--reason", metavar="TEXT", help="why it is forced")
    add_json(promote)

    rollback = command("rollback", "go back to the champion before this one")
    rollback.add_argument("name", nargs="?", metavar="NAME", help="default: registry.name")
    rollback.add_argument("--reason", metavar="TEXT", help="for the audit trail")
    add_json(rollback)

    lineage = command("lineage", "say what a version was made from, and how to rebuild it")
    lineage.add_argument(
        "model", metavar="MODEL", help="models:/NAME@ALIAS or models:/NAME/VERSION"
    )
    lineage.add_argument("--out", metavar="DIR", help="write its params.yaml, patch and packages")
    add_json(lineage)

    bring = command("import", "make a bundle from original VirTex, torchvision or timm weights")
    bring.set_defaults(command="import_")
    bring.add_argument("checkpoint", metavar="CHECKPOINT")
    bring.add_argument("--out", required=True, metavar="DIR")
    bring.add_argument("--config", metavar="YAML", help="default: read from the weights' shapes")
    bring.add_argument("--tokenizer", metavar="FILE", help="the SentencePiece model")
    add_set(bring, "what the weights cannot say, such as model.backbone.name=timm/NAME")
    add_json(bring)

    export = command("export", "write a model for another library")
    add_model(export, images=False)
    export.add_argument(
        "--format", required=True, choices=("torchvision", "detectron2", "virtex", "onnx")
    )
    export.add_argument("--out", required=True, metavar="PATH")
    add_json(export)

    stage = command("stage", "run one stage, as dvc.yaml does")
    stage.add_argument("name", choices=STAGES)
    stage.add_argument("task", nargs="?", default="", help="for evaluate")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A caption must not end the command because the terminal lacks its script.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        importlib.import_module(f"capsight.cli.{arguments.command}").run(arguments)
    except CapsightError as error:
        print(f"{ERROR_PREFIX}{without_secrets(str(error))}", file=sys.stderr)
        return 1
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python must not flush to it again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        if error.errno is None:
            raise
        place = f"{error.filename}: " if error.filename else ""
        remedy = "Check the path, its permissions and the free disk space."
        print(f"{ERROR_PREFIX}{place}{os.strerror(error.errno)}. {remedy}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    return 0
