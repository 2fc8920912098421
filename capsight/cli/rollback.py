"""`capsight rollback`."""

import json
from argparse import Namespace

from capsight.config.loading import load_config
from capsight.release.promotion import rollback
from capsight.tracking.store import open_store
from capsight.workspace import paths as layout


def run(arguments: Namespace) -> None:
    name = arguments.name or load_config(layout.find_workspace() / layout.PARAMS).registry.name
    with open_store() as client:
        outcome = rollback(client, name, arguments.reason)
    summary = f"{outcome['model']} is the champion again, in place of {outcome['previous']}."
    print(json.dumps(outcome, indent=2) if arguments.json else summary)
