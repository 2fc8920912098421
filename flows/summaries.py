"""What a flow run leaves in Prefect's UI."""

from pathlib import Path

from prefect.artifacts import create_markdown_artifact

from capsight.reporting.markdown import as_markdown
from capsight.workspace.environment import tracking_uri, without_credentials
from capsight.workspace.servers import Addresses, running_servers


def run_route(results: dict[str, str]) -> str:
    return f"/experiments/{results['experiment_id']}/runs/{results['run_id']}"


def version_route(address: str) -> str:
    name, _, version = address.removeprefix("models:/").partition("/")
    return f"/models/{name}/versions/{version}"


def publish_summary(root: Path, key: str, markdown: str, routes: dict[str, str]) -> None:
    """`routes` are pages of MLflow's UI, by their titles."""
    store = without_credentials(tracking_uri(root))
    is_server = store.startswith(("http://", "https://"))
    # With no UI running, the link is to where `capsight up` will usually put one.
    servers = (
        Addresses("", store)
        if is_server
        else running_servers(root) or Addresses("", "http://127.0.0.1:5000")
    )
    links = [
        f"[{as_markdown(title)} in MLflow]({servers.mlflow_page(route)})"
        for title, route in routes.items()
    ]
    create_markdown_artifact("\n\n".join([*links, markdown]), f"{key}-summary")
