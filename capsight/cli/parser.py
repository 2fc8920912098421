"""The commands and their flags. Nothing heavy is imported, so that --help answers at once."""

from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError
from typing import Any

from capsight import __version__

STAGES = (
    "code",
    "generate",
    "survey",
    "prepare",
    "vocabulary",
    "tokenize",
    "pretrain",
    "evaluate",
    "register",
)
_DATASET = "a file, a folder, a zip, a pattern such as 'part-{000..099}.tar', or a URL"
_FORMATS = (
    "coco, karpathy, flickr, csv, xlsx, jsonl, keyed_json, label_studio, parquet, webdataset, "
    "sidecars, class_folders, coco_instances, lvis, voc, yolo, inaturalist, tiny_imagenet, "
    "cifar10, sequence_files, or a plug-in's"
)

Commands = Any
"""argparse has no public name for what `add_subparsers` gives."""


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="capsight",
        description="Turn captioned images into an evaluated, registered, traceable vision model.",
    )
    parser.add_argument("--version", action="version", version=f"capsight {__version__}")
    _add_debug(parser)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    _data_commands(commands)
    _workspace_commands(commands)
    _model_commands(commands)
    _release_commands(commands)
    _prediction_commands(commands)
    return parser


def _data_commands(commands: Commands) -> None:
    inspect = _command(commands, "inspect", "show a dataset's format, splits and problems")
    inspect.add_argument("path", metavar="PATH", help=_DATASET)
    _add_source(inspect)
    _add_set(inspect, "set a data parameter, such as data.validation_share=0.2")
    _add_json(inspect)

    download = _command(commands, "download", "fetch, verify and unpack a public dataset")
    download.add_argument("dataset", metavar="NAME", help="coco2017, voc2007 or cifar10")
    download.add_argument("--out", metavar="DIR", help="where to unpack it; default: data/NAME")
    download.add_argument("--mirror", metavar="URL", help="a folder that serves the same archives")
    download.add_argument(
        "--checksums", metavar="FILE", help="the mirror's checksums, as sha256sum writes them"
    )
    _add_json(download)


def _workspace_commands(commands: Commands) -> None:
    init = _command(commands, "init", "create a workspace: a folder with git, DVC and params.yaml")
    init.add_argument(
        "folder",
        nargs="?",
        default=".",
        metavar="DIR",
        help="the new workspace; default: this folder",
    )
    init.add_argument(
        "--preset",
        action="append",
        default=[],
        metavar="NAME",
        help="from published weights: search, search_small, caption or adapt; from scratch: scenes "
        "(the default), small (the default with --data), fast, flickr8k, coco, resnet20, "
        "resnet50_imagenet or vgg; repeat it to add an ablation, such as masked_lm",
    )
    init.add_argument("--data", metavar="PATH", help=_DATASET)
    _add_source(init)
    init.add_argument("--probe", metavar="PATH", help="labelled images for the linear probe")
    init.add_argument(
        "--config", metavar="YAML", help="an original VirTex config, or a params.yaml"
    )
    init.add_argument(
        "--start-from", metavar="MODEL", help="fine-tune this bundle or model version"
    )
    init.add_argument(
        "--ci",
        choices=("github",),
        help="also write a CI workflow that reproduces the pipeline and compares with the champion",
    )
    _add_set(init, "write this value to params.yaml")

    run = _command(
        commands, "run", "train, evaluate and register a model; reruns only what has changed"
    )
    _add_set(run, "override a parameter for this run only")
    _add_json(run)

    runs = _command(commands, "runs", "list this workspace's runs, or apply or remove one")
    runs.add_argument(
        "action",
        nargs="?",
        choices=("apply", "remove"),
        help="make its outputs the workspace's, or delete it",
    )
    runs.add_argument("name", nargs="?", metavar="NAME", help="a run's name, from the list")
    _add_json(runs)

    up = _command(commands, "up", "start Prefect, the deployments and the MLflow UI, until Ctrl-C")
    up.add_argument(
        "--prefect-port",
        type=int,
        metavar="PORT",
        help="Prefect's port; default: 4200 if it is free",
    )
    up.add_argument(
        "--mlflow-port", type=int, metavar="PORT", help="MLflow's port; default: 5000 if it is free"
    )

    up.add_argument(
        "--jobs",
        type=_count,
        metavar="N",
        help="deployment runs at a time; default: one for each GPU, or 2",
    )
    doctor = _command(commands, "doctor", "check this machine, and estimate a run before it starts")
    _add_set(doctor, "override a parameter, as `capsight run` does")
    _add_json(doctor)

    stage = _command(commands, "stage", "run one stage, as dvc.yaml does")
    stage.add_argument("name", choices=STAGES, help="the stage")
    stage.add_argument("task", nargs="?", default="", help="the task, for evaluate")


def _model_commands(commands: Commands) -> None:
    caption = _command(commands, "caption", "caption images")
    _add_model(caption, images=True)
    method = caption.add_mutually_exclusive_group()
    method.add_argument("--beam-size", type=int, default=5, metavar="N", help="beams; default: 5")
    method.add_argument(
        "--nucleus-size",
        type=float,
        metavar="P",
        help="sample with this top-p instead, such as 0.9",
    )
    caption.add_argument("--seed", type=int, default=0, help="random seed of the sampling")
    caption.add_argument("--prompt", default="", metavar="TEXT", help="the captions' first words")
    caption.add_argument("--max-steps", type=int, metavar="N", help="most tokens to write")
    caption.add_argument("--attention", metavar="DIR", help="write each word's attention map here")
    _add_json(caption)

    embed = _command(
        commands, "embed", "write image embeddings to a NumPy file, in the order given"
    )
    _add_model(embed, images=True)
    embed.add_argument("--out", required=True, metavar="FILE.npy", help="the file to write")
    _add_json(embed)

    search = _command(commands, "search", "find the images nearest to a text or to an image")
    _add_model(search, images=False)
    search.add_argument("folder", metavar="FOLDER", help="a folder of images, or an index")
    query = search.add_mutually_exclusive_group(required=True)
    query.add_argument("--text", metavar="TEXT", help="search by these words")
    query.add_argument("--image", metavar="FILE", help="search by this image")
    search.add_argument(
        "--top", type=int, default=10, metavar="K", help="results to show; default: 10"
    )
    search.add_argument("--html", metavar="FILE", help="also write a page with the pictures")
    search.add_argument("--cache", metavar="DIR", help="where to cache the images' features")
    search.add_argument(
        "--exact", action="store_true", help="scan the whole index, not only its nearest clusters"
    )
    _add_device(search)
    _add_json(search)

    classify = _command(
        commands, "classify", "classify images by the names of your labels (zero-shot)"
    )
    _add_model(classify, images=True)
    classify.add_argument(
        "--labels", required=True, metavar="A,B", help='the labels, as a CSV row: cat,"dog, small"'
    )
    classify.add_argument(
        "--template",
        action="append",
        default=[],
        metavar="TEXT",
        help="the prompt; default: 'a photo of a {}.'; several are averaged",
    )
    _add_json(classify)

    evaluate = _command(
        commands, "evaluate", "run evaluation tasks on any models, and print one table"
    )
    evaluate.add_argument(
        "models", nargs="+", metavar="MODEL", help="bundles or models:/ addresses"
    )
    evaluate.add_argument(
        "--tasks", metavar="YAML", help="a file of tasks; default: this workspace's params.yaml"
    )
    evaluate.add_argument(
        "--task", action="append", default=[], metavar="NAME", help="run only this task"
    )
    evaluate.add_argument(
        "--untrained", action="store_true", help="also score the first model with random weights"
    )
    evaluate.add_argument("--out", metavar="DIR", help="keep plots, predictions and the table here")
    evaluate.add_argument(
        "--cache", metavar="DIR", help="where to cache prepared data and features"
    )
    _add_set(evaluate, "change or add a task, as in 'evaluate.NAME={kind: knn, data: PATH}'")
    _add_json(evaluate)

    bring = _command(
        commands, "import", "make a bundle from original VirTex, torchvision or timm weights"
    )
    bring.add_argument("checkpoint", metavar="CHECKPOINT", help="a PyTorch or safetensors file")
    bring.add_argument("--out", required=True, metavar="DIR", help="the bundle to write")
    bring.add_argument(
        "--config", metavar="YAML", help="its config; default: inferred from the weights' shapes"
    )
    bring.add_argument("--tokenizer", metavar="FILE", help="the SentencePiece model")
    _add_set(bring, "set what the weights do not show, such as model.backbone.name=timm/NAME")
    _add_json(bring)

    export = _command(commands, "export", "write a model for another library")
    _add_model(export, images=False)
    export.add_argument(
        "--format",
        required=True,
        choices=("torchvision", "detectron2", "virtex", "onnx", "hf"),
        help="the library or file format",
    )
    export.add_argument("--out", required=True, metavar="PATH", help="the file or folder to write")
    export.add_argument(
        "--int8",
        metavar="IMAGES",
        help="for onnx: also quantise to int8, calibrated on these images",
    )
    _add_json(export)


def _release_commands(commands: Commands) -> None:
    sweep = _command(commands, "sweep", "run a hyperparameter sweep; finished trials are skipped")
    sweep.add_argument(
        "file",
        metavar="FILE",
        help="a sweep file, or: objectives, widths, depths, backbones, data_efficiency",
    )
    sweep.add_argument("--dry-run", action="store_true", help="check and list the trials")
    sweep.add_argument("--jobs", type=_count, default=1, metavar="N", help="trials at a time")
    _add_json(sweep)

    compare = _command(commands, "compare", "show what differs between runs, and write a report")
    compare.add_argument(
        "runs",
        nargs="*",
        metavar="RUN",
        help="addresses, run ids or bundle folders; default: the newest six",
    )
    compare.add_argument("--sweep", metavar="NAME", help="compare this sweep's finished trials")
    compare.add_argument(
        "--out", default="comparison.html", metavar="FILE.html", help="the report to write"
    )
    _add_json(compare)

    promote = _command(
        commands, "promote", "make a version the champion, if it passes the gates in params.yaml"
    )
    promote.add_argument(
        "model", nargs="?", metavar="MODEL", help="a model version; default: the candidate"
    )
    promote.add_argument(
        "--dry-run", action="store_true", help="check the gates, and change nothing"
    )
    promote.add_argument(
        "--force", action="store_true", help="promote it even if a metric fails; needs --reason"
    )
    promote.add_argument("--reason", metavar="TEXT", help="why it is forced, for the audit trail")
    _add_json(promote)

    rollback = _command(commands, "rollback", "make the previous champion the champion again")
    rollback.add_argument(
        "name", nargs="?", metavar="NAME", help="the registered model; default: registry.name"
    )
    rollback.add_argument("--reason", metavar="TEXT", help="why, for the audit trail")
    _add_json(rollback)

    lineage = _command(
        commands, "lineage", "show what a model version was made from, and how to rebuild it"
    )
    lineage.add_argument(
        "model", metavar="MODEL", help="models:/NAME@ALIAS or models:/NAME/VERSION"
    )
    lineage.add_argument("--out", metavar="DIR", help="write its params.yaml, patch and packages")
    _add_json(lineage)


def _prediction_commands(commands: Commands) -> None:
    predict = _on_a_source(commands, "predict", "write Parquet rows for new and changed images")
    predict.add_argument("--caption", action="store_true", help="add each image's caption")
    predict.add_argument("--beam-size", type=int, metavar="N", help="beams; default: 5")
    predict.add_argument("--prompt", metavar="TEXT", help="the captions' first words")
    predict.add_argument("--label", action="store_true", help="add a classifier's predicted class")
    predict.add_argument("--labels", metavar="A,B", help="add the best match among these labels")
    predict.add_argument(
        "--template",
        action="append",
        default=[],
        metavar="TEXT",
        help="the prompt, as for classify",
    )
    predict.add_argument("--replace", action="store_true", help="discard another model's rows")
    index = _on_a_source(commands, "index", "build or update a vector index for search")
    where = "the folder to write or update"
    predict.add_argument("--out", required=True, metavar="DIR", help=where)
    index.add_argument("--out", default="index", metavar="DIR", help=f"{where}; default: index")
    for own in (predict, index):
        own.add_argument(
            "--batch-size",
            type=_count,
            default=32,
            metavar="N",
            help="images per batch; default: 32",
        )
        own.add_argument(
            "--ray",
            action="store_true",
            help="run on the Ray cluster at RAY_ADDRESS, or on a local one",
        )

    monitor = _on_a_source(
        commands, "monitor", "test whether images have drifted from a model's data"
    )
    monitor.add_argument(
        "--alpha", type=float, default=0.01, help="the test's false-alarm rate; default: 0.01"
    )
    monitor.add_argument(
        "--reference",
        metavar="SOURCE",
        help="compare with these images, not the version's stored sample",
    )
    monitor.add_argument(
        "--out", default="drift.html", metavar="FILE.html", help="the report to write"
    )


def _on_a_source(commands: Commands, name: str, summary: str) -> ArgumentParser:
    command = _command(commands, name, summary)
    _add_model(command, images=False)
    command.add_argument("source", metavar="SOURCE", help=f"images or a dataset: {_DATASET}")
    command.add_argument(
        "--images", metavar="DIR", help="a table's images, if they are in another folder"
    )
    command.add_argument(
        "--image-column", metavar="NAME", help="a table's image column, if it is not detected"
    )
    _add_set(command, "set a data parameter, such as data.format=csv")
    _add_device(command)
    _add_json(command)
    return command


def _command(commands: Commands, name: str, summary: str) -> ArgumentParser:
    command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    _add_debug(command)
    return command


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def _add_debug(to: ArgumentParser) -> None:
    effect = "show an error's traceback and its causes"
    to.add_argument("--debug", action="store_true", default=SUPPRESS, help=effect)


def _add_set(to: ArgumentParser, effect: str) -> None:
    to.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help=effect)


def _add_json(to: ArgumentParser) -> None:
    to.add_argument("--json", action="store_true", help="print one JSON document")


def _add_source(to: ArgumentParser) -> None:
    to.add_argument(
        "--images", metavar="DIR", help="the images' folder, if it is not beside the captions"
    )
    to.add_argument(
        "--format", metavar="NAME", help=f"the format, if it is not detected: {_FORMATS}"
    )
    to.add_argument(
        "--encoding", metavar="NAME", help="text encoding, such as cp1251; default: detected"
    )
    to.add_argument("--sheet", metavar="NAME", help="the workbook's sheet to read")
    for role in ("image", "caption", "label", "split"):
        to.add_argument(
            f"--{role}-column",
            metavar="NAME",
            help=f"a table's {role} column, if it is not detected",
        )


def _add_model(to: ArgumentParser, images: bool) -> None:
    to.add_argument("model", metavar="MODEL", help="a bundle folder, or models:/NAME@ALIAS")
    if images:
        to.add_argument("images", nargs="+", metavar="IMAGE", help="image files and folders")
        _add_device(to)


def _add_device(to: ArgumentParser) -> None:
    to.add_argument(
        "--device",
        choices=("auto", "cpu", "cuda"),
        default="auto",
        help="default: a GPU if there is one",
    )
