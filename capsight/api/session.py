"""The actions on models and a registry, in a workspace or outside one.

Imports lie inside the methods: each waits only for the libraries that it uses, and MLflow is first
imported under `library_call`, which turns its telemetry off.
"""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Unpack

from capsight.api.parameters import (
    DATASET,
    BatchSize,
    Cache,
    DataSettings,
    Decoding,
    Device,
    ExportFormat,
    ImageSource,
    ModelName,
    OnRay,
    Overrides,
    Page,
    PathLike,
    RunOverrides,
    Templates,
    as_tuple,
)
from capsight.api.registry_access import RegistryAccess
from capsight.api.results import (
    Comparison,
    Diagnosis,
    Evaluation,
    Export,
    Lineage,
    Monitoring,
    Predictions,
    Rollback,
)
from capsight.errors import CapsightError
from capsight.pipeline.paths import WorkspacePaths, feature_folders
from capsight.utils.process import library_call

if TYPE_CHECKING:
    from capsight.api.predicting import BatchJob
    from capsight.api.searching import OpenSearch
    from capsight.inference.feature_cache import FeatureCache
    from capsight.inference.model import Model
    from capsight.search.queries import Match


class Session(RegistryAccess):
    _search: "tuple[object, OpenSearch] | None" = None
    """The last search's model, kept for the next."""

    @staticmethod
    def here() -> "Session":
        """A session in the workspace around the current folder, if there is one."""
        return Session(WorkspacePaths.around(Path()))

    def feature_cache(self, cache: PathLike | None = None) -> "FeatureCache":
        from capsight.inference.feature_cache import FeatureCache

        gigabytes = self._runtime().feature_cache_gb
        return FeatureCache(feature_folders(self._paths, cache), gigabytes, self._report)

    def _job(self, model: PathLike, source: PathLike, reading: Overrides | None) -> "BatchJob":
        from capsight.api.predicting import BatchJob

        opening = partial(self.identify, model)
        return BatchJob(source, reading, opening, self._report, self.feature_cache())

    @library_call()
    def load(self, model: PathLike, *, device: str = "auto") -> "Model":
        """Open a registry address, a bundle folder, or a version's folder from MLflow."""
        from capsight.inference.model import Model

        return Model(self.open_bundle(model), device)

    @library_call()
    def audit(
        self,
        data: Annotated[PathLike, DATASET],
        *,
        overrides: DataSettings = None,
        out: Page = None,
        cache: Cache = None,
    ) -> dict[str, Any]:
        """Find a dataset's copies, doubtful captions, leaks and unusable images."""
        from capsight.api.auditing import audit
        from capsight.config.loading import config_from_presets

        config = config_from_presets([], overrides or {}, {"data.path": os.fspath(data)})
        page = Path(out) if out else None
        return audit(config, feature_folders(self._paths, cache), page, self._report)

    @library_call()
    def search(
        self,
        model: ModelName,
        folder: Annotated[PathLike, "a folder of images, or an index"],
        *,
        text: Annotated[str | None, "search by these words"] = None,
        image: Annotated[PathLike | None, "search by this image"] = None,
        like: Annotated[
            str | None, "search by the indexed image with this id, or this path"
        ] = None,
        where: Annotated[
            Overrides | None, "keep the rows with a value, or within a range: kind=Milk, 'price<=5'"
        ] = None,
        top: Annotated[int, "results to show"] = 10,
        offset: Annotated[int, "results to pass over"] = 0,
        cutoff: Annotated[bool, "leave out the images that are unrelated to the text"] = True,
        keywords: Annotated[bool, "put first the rows whose cells have the text's words"] = True,
        copies: Annotated[bool, "show every copy of an image"] = False,
        html: Annotated[PathLike | None, "also write a page with the pictures"] = None,
        device: Device = "auto",
        cache: Cache = None,
        exact: Annotated[bool, "scan the whole index, not only its nearest clusters"] = False,
    ) -> "list[Match]":
        """Find the images nearest to a text, to an image, or to both."""
        from capsight.api.searching import OpenSearch
        from capsight.search.queries import Query, write_matches

        example = None if image is None else Path(image)
        query = Query(
            text, example, like, where or {}, top, offset, cutoff, keywords, copies, exact
        )
        opened = self.identify(model)
        if not self._search or self._search[0] != (opened.digest, device, cache):
            ready = OpenSearch(opened, device, self.feature_cache(cache), self._report)
            self._search = (opened.digest, device, cache), ready
        matches = (ready := self._search[1]).search(Path(folder), query)
        if html:
            write_matches(Path(html), query, matches, ready.predictor.bundle.preprocessing)
        return matches

    @library_call()
    def predict(
        self,
        model: ModelName,
        source: ImageSource,
        out: Annotated[PathLike, "the folder to write or update"],
        *,
        caption: Annotated[bool, "add each image's caption"] = False,
        label: Annotated[bool, "add a classifier's predicted class"] = False,
        labels: Annotated[Sequence[str], "add the best match among these labels"] = (),
        templates: Templates = (),
        replace: Annotated[bool, "discard another model's rows"] = False,
        reading: DataSettings = None,
        device: Device = "auto",
        batch_size: BatchSize = 32,
        ray: OnRay = False,
        **decoding: Unpack[Decoding],
    ) -> Predictions:
        """Write Parquet rows for a source's new and changed images."""
        from capsight.inference.predictor import PredictionRequest, decoding_config

        if any(value is not None for value in decoding.values()) and not caption:
            raise CapsightError(
                "Decoding settings apply only to captions. Add --caption, or caption=True."
            )
        request = PredictionRequest(
            decoding_config(**decoding) if caption else None,
            as_tuple(labels) if labels or label else None,
            as_tuple(templates) or PredictionRequest.templates,
        )
        job = self._job(model, source, reading)
        return job.predict(Path(out), request, job.rows(request, device, batch_size, ray), replace)

    @library_call()
    def index(
        self,
        model: ModelName,
        source: ImageSource,
        out: Annotated[PathLike, "the index's folder"] = "index",
        *,
        reading: DataSettings = None,
        device: Device = "auto",
        batch_size: BatchSize = 32,
        ray: OnRay = False,
    ) -> Predictions:
        """Build or update a vector index for `search`."""
        from capsight.inference.predictor import PredictionRequest

        job = self._job(model, source, reading)
        return job.index(Path(out), job.rows(PredictionRequest(), device, batch_size, ray))

    @library_call()
    def monitor(
        self,
        model: ModelName,
        source: ImageSource,
        *,
        alpha: Annotated[float, "the test's false-alarm rate"] = 0.01,
        reference: Annotated[
            PathLike | None, "compare with these images, not the version's stored sample"
        ] = None,
        out: Page = None,
        reading: DataSettings = None,
        device: Device = "auto",
    ) -> Monitoring:
        """Test whether images have drifted from a model's data."""
        from capsight.api import monitoring
        from capsight.prediction.drift import SMALLEST_P_VALUE

        if not SMALLEST_P_VALUE <= alpha < 1:
            raise CapsightError(
                f"alpha cannot be {alpha}. Give a share from {SMALLEST_P_VALUE} to below 1."
            )
        job = self._job(model, source, reading)
        store = self._store(model)
        if reference:
            usual = self._job(job.model.folder, reference, None)
            known = monitoring.sample_of(usual, device).features
        else:
            known = monitoring.reference_of(job.model, store)
        is_logged = store.home or os.environ.get("MLFLOW_TRACKING_URI")
        record = (store, self._runtime().experiment) if is_logged else None
        return monitoring.monitor(job, known, device, alpha, Path(out) if out else None, record)

    @library_call()
    def export(
        self,
        model: ModelName,
        format: Annotated[ExportFormat, "the library or file format"],
        out: Annotated[PathLike, "the file or folder to write"],
        *,
        int8: Annotated[
            PathLike | None, "for onnx: also quantise to int8, and check that on these images"
        ] = None,
    ) -> Export:
        """Write a model for another library."""
        from capsight.api.exporting import export

        images = Path(int8) if int8 else None
        return export(self.identify(model), format, Path(out), images, self._store(model))

    @library_call()
    def evaluate(
        self,
        *models: Annotated[PathLike, "bundles or models:/ addresses; default: the candidate"],
        tasks: Annotated[Sequence[str], "run only this task"] = (),
        overrides: Annotated[
            Overrides | None, "change or add a task, as in 'evaluate.NAME={kind: knn, data: PATH}'"
        ] = None,
        untrained: Annotated[bool, "also score the first model with random weights"] = False,
        out: Annotated[PathLike | None, "keep plots, predictions and the table here"] = None,
        tasks_file: Annotated[
            PathLike | None, "a file of tasks; default: this workspace's params.yaml"
        ] = None,
        cache: Cache = None,
    ) -> Evaluation:
        """Score any models on evaluation tasks."""
        from capsight.api.evaluation import evaluate, task_settings

        config, context = task_settings(
            self._paths, tasks_file, overrides or {}, cache, self._report
        )
        models = models or (f"models:/{config.registry.name}@candidate",)
        bundles = {os.fspath(model): self.open_bundle(model) for model in models}
        if untrained:
            bundles = {"untrained": next(iter(bundles.values())).as_untrained()} | bundles
        return evaluate(
            bundles, config.evaluate, as_tuple(tasks), context, Path(out) if out else None
        )

    @library_call()
    def compare(
        self,
        *runs: Annotated[PathLike, "addresses, run ids or bundle folders; default: the newest six"],
        sweep: Annotated[str | None, "compare this sweep's finished trials"] = None,
        out: Page = None,
    ) -> Comparison:
        """Show what differs between runs, and how they scored."""
        from capsight.api.comparing import compare

        with self._client(*runs) as client:
            names = list(map(self._meant, runs))
            compared = compare(client, self._paths, names, sweep, self._report)
            if out:
                from capsight.release.comparison_page import write_comparison

                write_comparison(client, compared, Path(out))
                self._report(f"Report: {out}")
        return Comparison(**compared.as_json(), table=compared.as_text())

    @library_call()
    def rollback(
        self,
        name: Annotated[str | None, "the registered model; default: registry.name"] = None,
        *,
        reason: Annotated[str | None, "why, for the audit trail"] = None,
    ) -> Rollback:
        """Make the previous champion the champion again."""
        from capsight.release.promotion import rollback

        name = name or self._config().registry.name
        with self._client() as client:
            self._check_owner(client, name)
            outcome = rollback(client, name, reason)
        return Rollback(self._address(outcome.pop("model")), **outcome)

    @library_call()
    def lineage(
        self,
        model: Annotated[str, "models:/NAME@ALIAS or models:/NAME/VERSION"],
        *,
        out: Annotated[PathLike | None, "write its params.yaml, patch and packages here"] = None,
    ) -> Lineage:
        """Show what a model version was made from, and how to rebuild it."""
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
    def doctor(self, overrides: RunOverrides = None) -> Diagnosis:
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
        checks = [
            finding._asdict() | {"detail": without_secrets(finding.detail)} for finding in findings
        ]
        return Diagnosis(checks, needs and needs._asdict())
