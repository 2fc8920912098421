"""Works out a new workspace's params.yaml."""

import os
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from capsight.api.published_settings import (
    recommended_preset,
    with_pinned_weights,
)
from capsight.api.source_settings import (
    as_parameter,
    fitting_image_size,
    fitting_text_settings,
    read_data,
    without_flips,
)
from capsight.config.loading import config_from_presets, file_overrides, resolve
from capsight.config.preset_files import PRESETS_FOR, preset_overrides
from capsight.config.schema import Config, Pinned
from capsight.config.sections.data import SourceConfig, is_url
from capsight.config.sections.tasks import CaptionsTask, ProbeTask, TaskConfig
from capsight.config.sections.towers import FULLY_TRAINED
from capsight.data.prepare.conclusions import conclusions
from capsight.data.prepare.splits import with_expected_splits
from capsight.data.readers import open_source
from capsight.data.samples import Source
from capsight.errors import CapsightError
from capsight.pipeline.checks import check_apart, check_objective
from capsight.pipeline.overrides import unsigned_overrides
from capsight.tracking.address import PUBLISHED, StoreAddress, is_registry_address
from capsight.utils.files import absolute, file_digest, folder_digest
from capsight.utils.signed_urls import remember_signature
from capsight.utils.terminal import Report
from capsight.workspace.scaffold import check_free, create_workspace

_FOR_ANY_DATA = {"small", "small_supervised", "fast"}
"""The presets that are fitted to the data, besides those that start from published weights."""


def create(
    folder: str,
    presets: list[str],
    given: Mapping[str, Any],
    report: Report,
    data: str | None,
    probe: str | None,
    config_file: str | None,
    start_from: str | None,
    ci: str | None = None,
) -> Path:
    """Creates a workspace. `given` outranks what the data implies, the file, and the presets."""
    if ci not in (None, "github"):
        raise CapsightError(f"There is no CI workflow for {ci}. Choose from: github.")
    root, given, source, why = absolute(folder), unsigned_overrides(given), None, ""
    data = data and remember_signature(data)
    is_chosen = bool(presets or config_file)
    presets = presets or ([] if is_chosen or data else ["scenes"])
    implied = file_overrides(Path(config_file), not presets) if config_file else {}
    if data:
        implied |= {"generate": {}, "data.path": data}
        data_settings = {key: value for key, value in given.items() if key.startswith("data.")}
        source, places = read_data(config_from_presets(presets, implied, data_settings).data, root)
        report(f"Found {source.kind} in the format {source.format}.")
        report("\n".join(conclusions(source)))
        given |= places
        presets = presets if is_chosen else PRESETS_FOR[source.kind]
        names_a_model = start_from or any(key.startswith("model.") for key in given)
        if source.kind == "captions" and not (is_chosen or names_a_model):
            preset, why = recommended_preset(source)
            presets = [preset]
    is_adapting = any(preset_overrides(name).get("model.backbone.pretrained") for name in presets)
    if start_from:
        new_head = given.get("start_from.backbone_only") is True
        implied |= _starting_from(start_from, root, new_head, source)
        # An objective that was asked for by its preset outranks the bundle's.
        for preset in presets:
            if objective := preset_overrides(preset).get("model.objective"):
                given = {"model.objective": objective} | given
    if probe:
        check_apart(root, "--probe", absolute(probe))
        task = ProbeTask(data=as_parameter(absolute(probe), root))
        implied["evaluate.probe"] = task.model_dump()
        if data and absolute(data) == absolute(probe):
            implied |= _read_alike(given)
    # A config file, and a preset that reproduces a published recipe, are taken as they are.
    if source and not config_file and (is_adapting or _FOR_ANY_DATA & set(presets)):
        wanted = config_from_presets(presets, implied, given)
        implied |= without_flips(wanted)
        if source.kind == "captions" and wanted.model.needs_vocabulary:
            # The length of a starting model's captions is part of its shape.
            kept = {key: implied[key] for key in implied.keys() & {"tokenize.max_length"}}
            implied |= fitting_text_settings(source, wanted) | kept
            # Unusable images take their captions with them, and only `prepare` finds them all.
            implied["vocabulary.pad"] = "vocabulary.pieces" not in given
    implied["registry.project"] = uuid.uuid4().hex
    config = _with_pinned_tokenizer(config_from_presets(presets, implied, given), root, report)
    if source or "model.objective" in given:
        check_objective(config, source.kind if source else None)
    if data or probe:
        config = resolve(config, _other_probes(config, root, probe, data, given), source="--set")

    if probe and "probe" in config.evaluate:
        _check_probe(config.evaluate["probe"], root, report)
    is_sized = not is_adapting or "images.resolution" in given | implied
    config = with_pinned_weights(config, root, is_sized, report)
    is_open = not (config_file or config.data.shrink_to or "data.shrink_to" in given)
    if source and is_open and (side := fitting_image_size(source, config)):
        config = resolve(config, {"data.shrink_to": side}, source="--data")
        report(
            f"The images are much larger than the model's {config.images.resolution} pixels, so "
            f"training reads copies of {side}. Set data.shrink_to to null to keep their full size."
        )
    check_free(root)
    if "registry.name" not in given and os.environ.get("MLFLOW_TRACKING_URI"):
        config = _with_free_name(config, root, report)
    chosen = [key for name in presets for key in preset_overrides(name)] + [*given]
    is_committed = create_workspace(root, config, bool(ci), chosen)
    report(f"Made a workspace in {root}.")
    if ci:
        report("Its workflow in .github/workflows begins with the secrets that it needs.")
    if all(isinstance(task, CaptionsTask) for task in config.evaluate.values()):
        report("It has no linear probe: that needs labelled images, given with --probe.")
    if why:
        report(why)
    if not is_committed:
        report("It is inside your own git repository, so nothing was committed.")
    return root


def _with_free_name(config: Config, root: Path, report: Report) -> Config:
    """Picks the model's name. On a shared store, the first project to ask gets the usual one."""
    from capsight.tracking.ownership import Project, claim_name, private_name
    from capsight.tracking.store import open_store

    name, project = config.registry.name, Project(config.registry.project)
    try:
        with open_store(StoreAddress(None)) as client:
            claim_name(client, name, project)
        return config
    except CapsightError:  # It is taken, or the server cannot say.
        free = private_name(name, root.name, project)
    report(f"The name {name} may be another project's on this MLflow, so this model is {free}.")
    return resolve(config, {"registry.name": free})


def _read_alike(given: Mapping[str, Any]) -> dict[str, Any]:
    """One table gives the captions and the probe's labels."""
    keys = (key for key in SourceConfig.model_fields if given.get(f"data.{key}"))
    return {f"evaluate.probe.reading.{key}": given[f"data.{key}"] for key in keys}


def _check_probe(task: TaskConfig, root: Path, report: Report) -> None:
    reading = task.reading or SourceConfig()
    if reading.images and not is_url(reading.images):
        reading = reading.model_copy(update={"images": os.path.normpath(root / reading.images)})
    source = with_expected_splits(
        open_source(os.path.normpath(root / task.data), reading, True), reading
    )
    report(f"For the probe, found {len(source.classes):,} classes in the format {source.format}.")
    report("\n".join(conclusions(source)))


def _starting_from(model: str, root: Path, new_head: bool, source: Source | None) -> dict[str, Any]:
    """The model's shape, and its place and digest."""
    from capsight.inference.bundle import Bundle
    from capsight.tracking.model_uri import bundle_folder

    if model.startswith(PUBLISHED):
        raise CapsightError(
            f"To adapt {model}, give --preset search --set model.backbone.name="
            f"{model.removeprefix(PUBLISHED)} in place of --start-from."
        )
    if is_registry_address(model) and not os.environ.get("MLFLOW_TRACKING_URI"):
        raise CapsightError(
            f"{model} is in a workspace's own registry, which a new workspace cannot see. "
            "Give its bundle folder, or set MLFLOW_TRACKING_URI to a store that both use."
        )
    folder = bundle_folder(model, StoreAddress(None))
    bundle, digest = Bundle.load(folder), folder_digest(folder)
    architecture = bundle.network.architecture
    kind, classes = (source.kind, source.classes) if source else ("captions", [])
    head_fits = not bundle.family.head_mismatch(kind, classes)
    backbone_only = new_head or not head_fits
    path = str(model) if is_registry_address(model) else as_parameter(absolute(model), root)
    shape = architecture.model.model_dump(mode="json")
    # How much of the backbone is trained is the new run's choice.
    backbone = {
        key: value for key, value in shape.pop("backbone").items() if key not in FULLY_TRAINED
    }
    head = {} if backbone_only else {"model": shape, "tokenize.max_length": architecture.max_length}
    return head | {
        "start_from": {"path": path, "sha256": digest, "backbone_only": backbone_only},
        "model.backbone": backbone | {"pretrained": False},
        "images.resolution": architecture.image_size,
    }


def _with_pinned_tokenizer(config: Config, root: Path, report: Report) -> Config:
    reuse = config.vocabulary.reuse
    if reuse is None or reuse.sha256:
        return config
    path = absolute(reuse.path)
    pinned = None
    if path.exists():
        pinned = Pinned(path=as_parameter(path, root), sha256=file_digest(path))
    else:
        report(f"There is no tokenizer at {reuse.path}, so one will be trained.")
    vocabulary = config.vocabulary.model_copy(update={"reuse": pinned})
    return config.model_copy(update={"vocabulary": vocabulary})


def _other_probes(
    config: Config, root: Path, probe: str | None, data: str | None, given: Mapping[str, Any]
) -> dict[str, Any]:
    """A preset's probe gives way to --probe, or takes its namesake beside --data, or is dropped."""
    changes: dict[str, Any] = {}
    for name, task in config.evaluate.items():
        if not isinstance(task, ProbeTask) or (probe and name == "probe"):
            continue
        beside = [absolute(data).parent / Path(task.data).name] if data else []
        found = next((place for place in (root / task.data, *beside) if place.exists()), None)
        if found and (not probe or f"evaluate.{name}.data" in given):
            changes[f"evaluate.{name}.data"] = as_parameter(found, root)
        elif f"evaluate.{name}.data" not in given:
            changes[f"evaluate.{name}"] = None
    return changes
