"""Which project a registered model belongs to, on a store that several projects share."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from capsight.errors import CapsightError

if TYPE_CHECKING:
    from mlflow import MlflowClient

_TAGS = ("capsight.project", "git.first_commit", "git.folder")
_ID_IN_A_NAME = 6


class Project(NamedTuple):
    """What is known of a project. Workspaces of earlier releases have no id, only their git."""

    id: str | None
    first_commit: str | None = None
    folder: str | None = None
    """The workspace's, from the top of its repository."""

    @classmethod
    def of(cls, id: str | None, git_tags: Mapping[str, str]) -> Project:
        folder = git_tags.get("git.folder")
        return cls(id, git_tags.get("git.first_commit"), None if folder is None else f"/{folder}")

    def differs_from(self, other: Project) -> bool:
        if self.id and other.id:
            return self.id != other.id
        if self.first_commit and other.first_commit:
            is_elsewhere = bool(self.folder and other.folder and self.folder != other.folder)
            return self.first_commit != other.first_commit or is_elsewhere
        # A name that nobody has marked is free, and a shallow clone may be anyone's.
        return bool(self.id or other.id) and any(other[:2])


def check_owner(client: MlflowClient, name: str, project: Project) -> None:
    models = client.search_registered_models(f"name = {name!r}")
    owner = Project(*map(models[0].tags.get, _TAGS)) if models else Project(None)
    # The first release marked no model, and none of its workspaces has an id.
    is_of_first_release = models and models[0].latest_versions and not any(owner) and project.id
    if is_of_first_release or project.differs_from(owner):
        remedy = f"set its tag {_TAGS[0]} to {project.id}" if project.id else "delete its tags"
        raise CapsightError(
            f"On this MLflow, the model {name} belongs to another project. Give this one another "
            "registry.name in params.yaml; nothing is trained again for that. To take the model "
            f"over instead, {remedy} in MLflow."
        )


def claim_name(client: MlflowClient, name: str, project: Project, is_shared: bool = True) -> None:
    """Makes the registered model this project's, unless it is another's on a shared store."""
    from capsight.tracking.store import unless_it_exists

    tags = {tag: value for tag, value in zip(_TAGS, project, strict=True) if value}
    with unless_it_exists():
        client.create_registered_model(name, tags)
    if is_shared:
        check_owner(client, name, project)
    for tag in tags.keys() - client.get_registered_model(name).tags.keys():
        client.set_registered_model_tag(name, tag, tags[tag])


def private_name(wanted: str, folder: str, project: Project) -> str:
    """A name for a project whose wanted one is taken."""
    words = re.findall("[A-Za-z0-9]+", folder[:30])
    return "-".join([wanted, *words, str(project.id)[:_ID_IN_A_NAME]])


def as_meant_here(address: str, name: str, project_id: str | None) -> str:
    """Resolves `models:/capsight@ALIAS` to this project's model, if that has a private name."""
    wanted, is_alias, alias = address.removeprefix("models:/").partition("@")
    is_private = project_id and name.endswith(f"-{project_id[:_ID_IN_A_NAME]}")
    if is_alias and is_private and wanted == "capsight" and name.startswith("capsight-"):
        return f"models:/{name}@{alias}"
    return address
