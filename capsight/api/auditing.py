"""Audits a dataset without a workspace, and keeps nothing but a page."""

import tempfile
from pathlib import Path
from typing import Any

from capsight.config.schema import Config
from capsight.data.prepare.findings import Findings
from capsight.data.prepare.packed import PackedDataset
from capsight.data.prepare.pipeline import objection, pack_all
from capsight.data.prepare.rows import Rules
from capsight.data.readers import open_source
from capsight.data.shards import Shards
from capsight.errors import CapsightError
from capsight.reporting.pages import write_page
from capsight.utils.terminal import Report
from capsight.utils.vectors import Vectors

_STORED_SIDE = 256


def audit(config: Config, cache: list[Path], page: Path | None, report: Report) -> dict[str, Any]:
    def embed(shards: Shards) -> Vectors:
        # Only here, since they import torch.
        from capsight.evaluation.similarity import similarity_features
        from capsight.inference.feature_cache import FeatureCache
        from capsight.models.hardware import choose_hardware

        features = FeatureCache(cache, config.runtime.feature_cache_gb, report)
        return similarity_features(features, choose_hardware(config.runtime.device), shards)

    source = open_source(config.data.path, data := config.data)
    # Images that are embedded stay as they are, so that a run finds their features in the cache.
    side = data.shrink_to or (None if data.find_similar else _STORED_SIDE)
    cache[0].parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="audit-", dir=cache[0].parent) as scratch:
        rules = Rules.of(source.kind, data)._replace(shrink_to=side)
        outcome = pack_all(source, Path(scratch), rules, report)
        if not outcome.images:
            raise CapsightError(objection(outcome, data))
        packed = PackedDataset(Path(scratch), embed if data.find_similar else None)
        findings = Findings.of(packed, outcome.lost)
        if page:
            write_page(page, "audit", audit=findings.for_page())
            report(f"Report: {page}")
        return findings.as_json()
