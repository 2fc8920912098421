"""Where a tower's published weights are: a revision on the hub, or a folder with a digest."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from capsight.config.sections.model import ModelConfig
from capsight.config.sections.towers import TowerConfig, backbone_family
from capsight.errors import CapsightError, error_line
from capsight.utils.files import folder_digest
from capsight.utils.process import without_logging

BACKBONE, TEXT_TOWER = "model.backbone", "model.contrastive.text_tower"
_WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")
_NOT_WEIGHTS = (".git", ".cache")
"""What git and `hf download` keep in a folder, which differs from one copy to the next."""


class WeightsSource(NamedTuple):
    key: str
    """The tower's place in params.yaml."""
    tower: TowerConfig
    base: Path = Path()
    """Where a relative folder starts."""

    @property
    def folder(self) -> Path | None:
        tower = self.tower
        given = tower.folder or (tower.name if tower.name.startswith(("/", ".", "~")) else None)
        return self.base / Path(given).expanduser() if given else None

    @property
    def repository(self) -> str | None:
        """The hub's repository, or None for weights from elsewhere, such as torchvision's."""
        name = self.tower.name
        family = backbone_family(name) if self.key == BACKBONE else "hf"
        if family == "timm":
            import timm

            config = timm.get_pretrained_cfg(name.removeprefix("timm/"))
            return config and config.hf_hub_id
        return name.removeprefix("hf/") if family == "hf" else None

    def file(self, name: str) -> Path | None:
        """One of the model's files, downloaded if need be. None if it has no such file."""
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import RemoteEntryNotFoundError

        if self.folder:
            return self.folder / name if (self.folder / name).is_file() else None
        if (known := self._cached(name)) and self._is_pinned:
            return Path(known) if isinstance(known, str) else None
        with self.explained(), suppress(RemoteEntryNotFoundError):
            return Path(hf_hub_download(str(self.repository), name, revision=self.tower.revision))
        return None

    def pins(self) -> dict[str, str]:
        """What names these very weights. No weights are downloaded for it."""
        if folder := self.folder:
            return {"folder": self.tower.folder or self.tower.name, "sha256": self._digest(folder)}
        if self._is_pinned or not self.repository:
            return {}
        # The hub's cache keeps each file in a folder that is named for its commit.
        found = self.file("config.json")
        return {"revision": found.parent.name} if found else {}

    def is_at_hand(self) -> bool:
        if self.folder:
            return self.folder.is_dir()
        return any(isinstance(self._cached(name), str) for name in _WEIGHT_FILES)

    def download_bytes(self) -> int:
        from huggingface_hub import get_hf_file_metadata, hf_hub_url
        from huggingface_hub.errors import RemoteEntryNotFoundError

        for name in _WEIGHT_FILES[::2]:
            url = hf_hub_url(str(self.repository), name, revision=self.tower.revision)
            with self.explained(), suppress(RemoteEntryNotFoundError):
                return get_hf_file_metadata(url).size or 0
        return 0

    @contextmanager
    def explained(self) -> Iterator[None]:
        try:
            with without_logging():
                yield
        except CapsightError:
            raise
        except Exception as error:  # Each hub and HTTP client has exceptions of its own.
            cause = error_line(error)
            if self.folder:
                raise CapsightError(
                    f"{self.key}: {self.folder} cannot be read as {self.tower.name} ({cause}). "
                    "It should hold the model's files as the hub has them."
                ) from error
            raise CapsightError(
                f"{self.key}: the weights of {self.tower.source} could not be fetched ({cause}). "
                f"Check the name and the network, or download them elsewhere and set "
                f"{self.key}.folder."
            ) from error

    @property
    def _is_pinned(self) -> bool:
        return bool(re.fullmatch("[0-9a-f]{40}", self.tower.revision or ""))

    def _cached(self, name: str) -> object:
        """A file's cached path; or a marker, if it is known not to exist; or None."""
        from huggingface_hub import try_to_load_from_cache

        with self.explained():
            return try_to_load_from_cache(str(self.repository), name, revision=self.tower.revision)

    def _digest(self, folder: Path) -> str:
        if not folder.is_dir():
            raise CapsightError(f"{self.key}: {folder} is not a folder. Check the path.")
        if (digest := folder_digest(folder, _NOT_WEIGHTS)) != (self.tower.sha256 or digest):
            raise CapsightError(
                f"{self.key}.sha256 is not the digest of {folder}. If those are the weights that "
                f"you mean, set it to {digest}."
            )
        return digest


def pinned(model: ModelConfig, sources: list[WeightsSource]) -> ModelConfig:
    """The model's settings, with a revision or a digest for each of those towers."""
    pins = {source.key: source.pins() for source in sources}
    text_tower = model.contrastive.text_tower.model_copy(update=pins.get(TEXT_TOWER))
    return model.model_copy(
        update={
            "backbone": model.backbone.model_copy(update=pins.get(BACKBONE)),
            "contrastive": model.contrastive.model_copy(update={"text_tower": text_tower}),
        }
    )
