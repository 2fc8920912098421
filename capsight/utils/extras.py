"""What to type when an optional package is missing."""

import shlex
import sys
from importlib.util import find_spec

# As in pyproject.toml. capsight is not on PyPI, so `capsight[NAME]` could find a stranger's.
EXTRAS = {
    "heic": ["pillow-heif>=1"],
    "onnx": ["onnx>=1.17", "onnxruntime>=1.22", "onnxscript>=0.5"],
    "optuna": ["optuna>=4"],
    "ray": ["ray[data,train]>=2.61"],
    "team": ["aiobotocore>=3", "boto3", "dvc-s3>=3.3", "psycopg2-binary"],
}


def install_command(extra: str) -> str:
    """The command that installs an extra here. An environment that uv made has no pip."""
    python = sys.executable
    with_pip, with_uv = [python, "-m", "pip", "install"], ["uv", "pip", "install", "-p", python]
    return f"`{shlex.join([*(with_pip if find_spec('pip') else with_uv), *EXTRAS[extra]])}`"
