"""A command's result, on standard output."""

import json
from argparse import Namespace
from typing import Any


def show(arguments: Namespace, document: Any, text: str) -> None:
    print(json.dumps(document, indent=2) if arguments.json else text)
