"""What can be done with models and a registry, in a workspace or outside one.

Imports lie inside the methods: each waits only for the libraries that it uses, and MLflow is first
imported under `library_call`, which turns its telemetry off.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from capsight.api.results import (
    Comparison,
    Diagnosis,
    Evaluation,
    Export,
    Lineage,
    ModelAddress,
    Monitoring,
    Predictions,
    Rollback,
)
from capsight.errors import CapsightError
from capsight.pipeline.paths import WorkspacePaths
from capsight.tracking.address import StoreAddress
from capsight.tracking.ownership import Project, as_meant_here, check_owner
from capsight.utils.process import library_call
from capsight.utils.terminal import Report, report

if TYPE_CHECKING:
    from mlflow import MlflowClient

    from capsight.config.schema import Config
    from capsight.inference.bundle import Bundle
    from capsight.inference.model import Model
    from capsight.search.folder_scan import Match
    from capsight.tracking.model_uri import Identified

PathLike = str | os.PathLike[str]

Overrides = Mapping[str, Any]
"""Values by their key in params.yaml, dotted or nested."""


class Session:
    def __init__(self, paths: WorkspacePaths | None, report: Report = report) -> None:
        self._paths, self._report = paths, report

    @staticmethod
    def here() -> Session:
        """In the workspace around the current folder, if there is one."""
        return Session(WorkspacePaths.around(Path()))

    def _store(self, model: object = None) -> StoreAddress:
        own = model.home if isinstance(model, ModelAddress) else None
        return StoreAddress(own or (self._paths.home if self._paths else None))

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
        from capsight.pipeline.overrides import current_config

        return current_config(self._paths or WorkspacePaths.find(Path()), overrides)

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

    def _identified(self, model: PathLike) -> Identified:
        from capsight.tracking.model_uri import open_identified

        return open_identified(self._meant(model), self._store(model))

    @library_call()
    def open_bundle(self, model: PathLike) -> Bundle:
        from capsight.tracking.model_uri import open_bundle

        return open_bundle(self._meant(model), self._store(model))

    @library_call()
    def load(self, model: PathLike, *, device: str = "auto") -> Model:
        """Open a registry address, a bundle folder, or a version's folder from MLflow."""
        from capsight.inference.model import Model

        return Model(self.open_bundle(model), device)

    @library_call()
    def search(
        self,
        model: PathLike,
        folder: PathLike,
        *,
        text: str | None = None,
        image: PathLike | None = None,
        top: int = 10,
        html: PathLike | None = None,
        device: str = "auto",
        cache: PathLike | None = None,
        exact: bool = False,
    ) -> list[Match]:
        """The images of a folder or an index that are nearest to a text or to an image.

        `html` shows them. `exact` scans all of an index.
        """
        from capsight.api.evaluation import cache_folder
        from capsight.api.search import search, search_index
        from capsight.config.sections.runtime import RuntimeConfig
        from capsight.inference.feature_cache import FeatureCache
        from capsight.search.index import is_index

        if (text is None) == (image is None):
            raise CapsightError("Search by a text or by an image. Give one of the two.")
        query, page = Path(image) if image else text or "", Path(html) if html else None
        if is_index(Path(folder)):
            return search_index(
                self._identified(model), Path(folder), query, top, page, device, exact, self._report
            )
        gigabytes = (self._config().runtime if self._paths else RuntimeConfig()).feature_cache_gb
        features = FeatureCache(
            cache_folder(self._paths, cache) / "features", gigabytes, self._report
        )

        return search(self.open_bundle(model), Path(folder), query, top, page, device, features)

    @library_call()
    def predict(
        self,
        model: PathLike,
        source: PathLike,
        out: PathLike,
        *,
        caption: bool = False,
        label: bool = False,
        labels: Sequence[str] = (),
        templates: Sequence[str] = (),
        replace: bool = False,
        reading: Overrides | None = None,
        device: str = "auto",
        batch_size: int = 32,
        ray: bool | str = False,
        **decoding: int | float | str | None,
    ) -> Predictions:
        """Write a Parquet row for each of the source's images that `out` lacks or that has changed.

        `label` is a classifier's own class, and `labels` are names to choose among.
        """
        from capsight.api import predicting
        from capsight.inference.model import decoding_config
        from capsight.prediction.rows import Asked

        if any(own is not None for own in decoding.values()) and not caption:
            raise CapsightError(
                "Decoding settings apply only to captions. Add --caption, or caption=True."
            )
        names, forms = (
            (own,) if isinstance(own, str) else tuple(own) for own in (labels, templates)
        )
        asked = Asked(
            decoding_config(**decoding) if caption else None,
            names if names or label else None,
            forms or Asked.templates,
        )
        images, own = (
            predicting.open_source_images(os.fspath(source), reading),
            self._identified(model),
        )
        rows = predicting.predictor_for(own, asked, device, batch_size, ray)
        return predicting.predict(
            own, os.fspath(source), images, Path(out), asked, rows, replace, self._report
        )

    @library_call()
    def index(
        self,
        model: PathLike,
        source: PathLike,
        out: PathLike = "index",
        *,
        reading: Overrides | None = None,
        device: str = "auto",
        batch_size: int = 32,
        ray: bool | str = False,
    ) -> Predictions:
        """Make an index of the source for `search`, or bring it up to date."""
        from capsight.api import predicting
        from capsight.prediction.rows import Asked

        images, own = (
            predicting.open_source_images(os.fspath(source), reading),
            self._identified(model),
        )
        rows = predicting.predictor_for(own, Asked(), device, batch_size, ray)
        return predicting.keep_index(own, os.fspath(source), images, Path(out), rows, self._report)

    @library_call()
    def monitor(
        self,
        model: PathLike,
        source: PathLike,
        *,
        alpha: float = 0.01,
        reference: PathLike | None = None,
        out: PathLike | None = None,
        reading: Overrides | None = None,
        device: str = "auto",
    ) -> Monitoring:
        """Test whether the source's images have drifted from the model's data. `out` is a page."""
        from capsight.api import monitoring
        from capsight.api.predicting import open_source_images
        from capsight.config.sections.runtime import RuntimeConfig
        from capsight.prediction.drift import SMALLEST_P_VALUE

        if not SMALLEST_P_VALUE <= alpha < 1:
            raise CapsightError(
                f"alpha cannot be {alpha}. Give a share from {SMALLEST_P_VALUE} to below 1."
            )
        place, store = os.fspath(source), self._store(model)
        images, own = open_source_images(place, reading), self._identified(model)
        if reference:
            theirs = open_source_images(os.fspath(reference), None)
            known = monitoring.sample_of(
                own, os.fspath(reference), theirs, device, self._report
            ).features
        else:
            known = monitoring.reference_of(own, store)
        new = monitoring.sample_of(own, place, images, device, self._report)
        experiment = (self._config().runtime if self._paths else RuntimeConfig()).experiment
        record = (
            (store, experiment) if store.home or os.environ.get("MLFLOW_TRACKING_URI") else None
        )
        return monitoring.monitor(own, place, known, new, alpha, Path(out) if out else None, record)

    @library_call()
    def export(
        self, model: PathLike, format: str, out: PathLike, *, int8: PathLike | None = None
    ) -> Export:
        """Write a model for another library. `int8` is a folder of images to quantise ONNX with."""
        from capsight.api.exporting import export

        images = Path(int8) if int8 else None
        return export(self._identified(model), format, Path(out), images, self._store(model))

    @library_call()
    def evaluate(
        self,
        *models: PathLike,
        tasks: Sequence[str] = (),
        overrides: Overrides | None = None,
        untrained: bool = False,
        out: PathLike | None = None,
        tasks_file: PathLike | None = None,
        cache: PathLike | None = None,
    ) -> Evaluation:
        """Score models, by default the candidate, on all tasks or on those named."""
        from capsight.api.evaluation import evaluate, task_settings

        config, context = task_settings(
            self._paths, tasks_file, overrides or {}, cache, self._report
        )
        names = [tasks] if isinstance(tasks, str) else tasks
        models = models or (f"models:/{config.registry.name}@candidate",)
        bundles = {os.fspath(model): self.open_bundle(model) for model in models}
        if untrained:
            bundles = {"untrained": next(iter(bundles.values())).as_untrained()} | bundles
        return evaluate(bundles, config.evaluate, names, context, Path(out) if out else None)

    @library_call()
    def compare(
        self, *runs: PathLike, sweep: str | None = None, out: PathLike | None = None
    ) -> Comparison:
        """Compare addresses, run ids, bundle folders or a sweep; by default the newest six runs.

        `out` is an HTML report to write.
        """
        from capsight.api.comparing import compare

        with self._client(*runs) as client:
            compared = compare(
                client, self._paths, list(map(self._meant, runs)), sweep, self._report
            )
            if out:
                from capsight.release.comparison_page import write_comparison

                write_comparison(client, compared, Path(out))
        return Comparison(**compared.as_json(), table=compared.as_text())

    @library_call()
    def rollback(self, name: str | None = None, *, reason: str | None = None) -> Rollback:
        """Make the champion before this one the champion again."""
        from capsight.release.promotion import rollback

        name = name or self._config().registry.name
        with self._client() as client:
            self._check_owner(client, name)
            outcome = rollback(client, name, reason)
        return Rollback(self._address(outcome.pop("model")), **outcome)

    @library_call()
    def lineage(self, model: str, *, out: PathLike | None = None) -> Lineage:
        """What a version was made from. `out` gets its params.yaml, patch and packages."""
        from capsight.release.lineage import lineage
        from capsight.utils.files import replace_keeping_backup

        with self._client(model) as client:
            facts, files = lineage(client, self._meant(model))
        if out:
            for name, text in files.items():
                path = Path(out) / name
                backup = path.with_stem(f"{path.stem}.replaced")
                if kept := replace_keeping_backup(path, text.encode(), backup):
                    self._report(f"{path} is now the version's. The one before is in {kept}.")
        return Lineage(**facts)

    @library_call()
    def doctor(self, overrides: Overrides | None = None) -> Diagnosis:
        """Check this machine, and estimate a run before it starts."""
        from capsight.config.loading import config_from_presets
        from capsight.utils.secrets import without_secrets
        from capsight.workspace.doctor.findings import examine

        if self._paths:
            config = self._config(overrides)
            self._report("Timing a few steps...")
        else:
            config = config_from_presets([], overrides or {})
            self._report("This is not a workspace, so only the machine is checked.")
        findings, needs = examine(self._paths, config)
        checks = [own._asdict() | {"detail": without_secrets(own.detail)} for own in findings]
        return Diagnosis(checks, needs and needs._asdict())
