"""Finds models and registries, from a workspace or from outside one."""

from __future__ import annotations

import os
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from capsight.api.parameters import Overrides, PathLike
from capsight.api.results import ModelAddress
from capsight.errors import CapsightError
from capsight.pipeline.paths import WorkspacePaths
from capsight.tracking.address import StoreAddress, is_registry_address
from capsight.tracking.ownership import Project, as_meant_here, check_owner
from capsight.utils.files import read_json
from capsight.utils.process import library_call
from capsight.utils.terminal import Report, report

if TYPE_CHECKING:
    from mlflow import MlflowClient

    from capsight.config.schema import Config
    from capsight.config.sections.runtime import RuntimeConfig
    from capsight.inference.bundle import Bundle
    from capsight.tracking.model_uri import Identified


class RegistryAccess:
    def __init__(self, paths: WorkspacePaths | None, report: Report = report) -> None:
        self._paths, self._report = paths, report

    def _store(self, model: object = None) -> StoreAddress:
        home = model.home if isinstance(model, ModelAddress) else None
        return StoreAddress(home or (self._paths.home if self._paths else None))

    def _client(self, *models: object) -> AbstractContextManager[MlflowClient]:
        from capsight.tracking.store import open_store

        for model in models:
            if isinstance(model, ModelAddress) and self._store(model).uri != self._store().uri:
                raise CapsightError(
                    f"{model} is in the registry of {model.home}. Use that workspace."
                )
        return open_store(self._store())

    def _address(self, address: str) -> str:
        return ModelAddress.of(address, self._store().home)

    def _config(self, overrides: Overrides | None = None) -> Config:
        from capsight.config.loading import load_config

        return load_config((self._paths or WorkspacePaths.find(Path())).params, overrides)

    def _runtime(self) -> RuntimeConfig:
        from capsight.config.sections.runtime import RuntimeConfig

        return self._config().runtime if self._paths else RuntimeConfig()

    def _meant(self, model: PathLike) -> str:
        """The model's folder or address, with this project's private name in place of the usual."""
        address = os.fspath(model)
        if not (self._paths and address.startswith("models:/capsight@")):
            return address
        if self._store(model).database:
            return address
        registry = self._config().registry
        return as_meant_here(address, registry.name, registry.project)

    def _check_owner(self, client: MlflowClient, name: str) -> None:
        """Refuses to move the aliases of another project's model that has this one's name."""
        from capsight.pipeline.provenance import git_tags

        if not self._paths or self._store().database:
            return
        if name == (registry := self._config().registry).name:
            check_owner(client, name, Project.of(registry.project, git_tags(self._paths)))

    @library_call()
    def resolve(self, model: str) -> str:
        """The address of the version that an alias names now. Any other model is itself."""
        from capsight.tracking.model_uri import version_at

        if not is_registry_address(model):
            return model
        return version_at(self._meant(model), self._store(model)).address

    @library_call()
    def stored_verdicts(self, run_id: str) -> list[dict[str, Any]]:
        """The verdicts that a run's model got when it was registered."""
        from capsight.tracking.registry import VERDICTS
        from capsight.tracking.runs import downloaded

        with self._client() as client, downloaded(client, run_id, VERDICTS) as path:
            return read_json(path)["verdicts"] if path else []

    def review_files(self) -> tuple[Path, Path | None]:
        """The corrections file, and in a workspace the audit of its last run."""
        from capsight.config.sections.data import CORRECTIONS
        from capsight.reporting.audits import AUDIT

        if not self._paths:
            return Path(CORRECTIONS), None
        corrections = Path(self._config().data.corrections).expanduser()
        return self._paths.home / corrections, self._paths.data_report / AUDIT

    @library_call()
    def identify(self, model: PathLike) -> Identified:
        from capsight.tracking.model_uri import identify

        return identify(self._meant(model), self._store(model))

    @library_call()
    def open_bundle(self, model: PathLike) -> Bundle:
        from capsight.tracking.model_uri import open_bundle

        return open_bundle(self._meant(model), self._store(model))
