"""Keeps a model and an index open from one search to the next."""

from pathlib import Path

from capsight.inference.feature_cache import FeatureCache
from capsight.inference.predictor import Predictor
from capsight.search.collection import Collection
from capsight.search.folder_scan import FolderScan
from capsight.search.index import DamagedIndexError, header_text, index_for, is_index
from capsight.search.index_reader import Index
from capsight.search.queries import Match, Query, Searcher
from capsight.tracking.model_uri import Identified
from capsight.utils.terminal import Report


class OpenSearch:
    def __init__(self, model: Identified, device: str, cache: FeatureCache, report: Report) -> None:
        def warn(text: str) -> None:
            report(f"warning: {text}")

        self._digest, self._report = model.digest, report
        self.predictor = Predictor(model.bundle, device, warn, cache=cache)
        self._index: tuple[object, Index] | None = None

    def search(self, folder: Path, query: Query) -> list[Match]:
        try:
            return Searcher(self.predictor, self._collection(folder)).search(query)
        except DamagedIndexError:  # It may only have been updated.
            self._index = None
            return Searcher(self.predictor, self._collection(folder)).search(query)

    def _collection(self, folder: Path) -> Collection:
        if not is_index(folder):
            return FolderScan(self.predictor, folder, self._report)
        folder = beside if is_index(beside := index_for(folder, self._digest)) else folder
        state = (folder.absolute(), header_text(folder))
        if not self._index or self._index[0] != state:
            self._index = state, Index(folder, self._digest)
        return self._index[1]
