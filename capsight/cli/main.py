"""The commands. Nothing heavy is imported, so that --help answers at once."""

import sys
from collections.abc import Sequence
from functools import partial

import cyclopts

from capsight import __version__
from capsight.api import files
from capsight.api.session import Session
from capsight.api.workspace import Workspace
from capsight.cli import flags, pipeline_commands, text
from capsight.cli.command import Subcommand
from capsight.service.command import serve
from capsight.utils.exit_status import exit_status
from capsight.utils.secrets import without_secrets

_WITH_DATA_FLAGS = {"overrides": flags.data_overrides}
_SAMPLING = ("beam_size", "nucleus_size")
_HERE = Session.here
COMMANDS = {
    "inspect": Subcommand(files.inspect_data, text.inspection, converters=_WITH_DATA_FLAGS),
    "audit": Subcommand(
        Session.audit,
        text.audited,
        _HERE,
        defaults={"out": "audit.html"},
        converters=_WITH_DATA_FLAGS,
    ),
    "download": Subcommand(files.download, "The dataset is in {path}.".format_map),
    "init": Subcommand(
        Workspace.create,
        text.created,
        has_json=False,
        defaults={"folder": ".", "report": print},
        converters=_WITH_DATA_FLAGS,
    ),
    "run": Subcommand(pipeline_commands.run),
    "runs": Subcommand(pipeline_commands.runs),
    "up": Subcommand(pipeline_commands.up, None, has_json=False),
    "doctor": Subcommand(Session.doctor, text.diagnosis, _HERE),
    "stage": Subcommand(pipeline_commands.stage, None, has_json=False),
    "caption": Subcommand(files.caption, text.captions, exclusive=_SAMPLING),
    "embed": Subcommand(files.embed, text.embedded),
    "search": Subcommand(Session.search, text.matches, _HERE),
    "classify": Subcommand(files.classify, text.classified),
    "evaluate": Subcommand(Session.evaluate, receiver=_HERE),
    "import": Subcommand(files.import_weights, text.imported),
    "export": Subcommand(Session.export, text.exported, _HERE),
    "sweep": Subcommand(pipeline_commands.sweep),
    "compare": Subcommand(Session.compare, receiver=_HERE, defaults={"out": "comparison.html"}),
    "promote": Subcommand(Workspace.promote, text.promoted, Workspace),
    "rollback": Subcommand(Session.rollback, text.rolled_back, _HERE),
    "lineage": Subcommand(Session.lineage, text.lineage, _HERE),
    "predict": Subcommand(Session.predict, text.predictions, _HERE, exclusive=_SAMPLING),
    "index": Subcommand(Session.index, text.predictions, _HERE),
    "serve": Subcommand(serve, None, has_json=False),
    "monitor": Subcommand(Session.monitor, text.monitored, _HERE, defaults={"out": "drift.html"}),
}


def build_app() -> cyclopts.App:
    app = cyclopts.App(
        "capsight",
        "Turn captioned images into an evaluated, registered, traceable vision model.",
        version=f"capsight {__version__}",
        help_format="plaintext",
        help_epilogue="With any command, --debug shows an error's traceback and its causes.",
    )
    for place, (name, command) in enumerate(COMMANDS.items()):
        app.command(command.for_cyclopts(), name, sort_key=place)
    return app


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    options = words[: words.index("--")] if "--" in words else words
    if debug := "--debug" in options:
        words.remove("--debug")
    try:
        command, given, _ = build_app().parse_args(words, exit_on_error=False, print_error=False)
    except cyclopts.CycloptsError as error:
        error.verbose = False
        print(without_secrets(f"error: {error} See --help."), file=sys.stderr)
        return 2
    status = exit_status(partial(command, *given.args, **given.kwargs), argv is None, debug)
    return status if words else 2
