"""What the three tools are told through the environment."""

import os
import re
import sysconfig
from pathlib import Path
from urllib.parse import urlsplit

from capsight.workspace import paths as layout

RUN_TAGS = "CAPSIGHT_RUN_TAGS"
"""JSON, from a flow to the stage that starts the MLflow run."""
_SECRET_NAME = re.compile(r"PASSWORD|SECRET|TOKEN|API_KEY|ACCESS_KEY|AUTH_STRING|CREDENTIAL")
_SHORTEST_SECRET = 8
NO_TELEMETRY = {
    "DO_NOT_TRACK": "true",
    "DVC_NO_ANALYTICS": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
}


def scripts_folder() -> str:
    """Where `capsight`, `dvc`, `prefect` and `mlflow` are installed."""
    return sysconfig.get_path("scripts")


def tool_environment() -> dict[str, str]:
    """For child processes, which must find this installation even if it is not activated."""
    path = os.pathsep.join([scripts_folder(), os.environ.get("PATH", os.defpath)])
    return {**os.environ, **NO_TELEMETRY, "PATH": path}


def embedded_prefect(root: Path) -> dict[str, str]:
    home = root / layout.STATE / "prefect"
    home.mkdir(parents=True, exist_ok=True)
    return {"PREFECT_HOME": str(home)}


def tracking_uri(root: Path) -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{root / layout.MLFLOW_DATABASE}"


def is_registry_address(model: str) -> bool:
    return model.startswith("models:/")


def without_credentials(uri: str) -> str:
    parts = urlsplit(uri)
    if not parts.netloc:
        return uri
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def without_secrets(text: str) -> str:
    """Hides passwords in URLs, and the values of the environment's credentials."""
    text = re.sub(r"(?<=://)[^\s/@:]*:[^\s/@]+@", "***@", text)
    for name, value in os.environ.items():
        if len(value) >= _SHORTEST_SECRET and _SECRET_NAME.search(name.upper()):
            text = text.replace(value, "***")
    return text
