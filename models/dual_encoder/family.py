"""The methods of a dual encoder."""

from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from capsight.models.dual_encoder.export import PublishedTextGraph, TrainedTextGraph, write_for_hub
from capsight.models.dual_encoder.texts import Texts, embed_texts, text_inputs
from capsight.models.family import Family, ImageTowerExport, TextGraph
from capsight.models.hardware import to_device
from capsight.models.virtex.family import Captioner


class DualEncoder(Family):
    @property
    def embedding_size(self) -> int:
        return self.network.contrastive.width

    @property
    def logit_scale(self) -> float:
        return self.network.contrastive.log_scale.exp().item()

    def encode_image(self, pooled: Tensor) -> Tensor:
        head = self.network.contrastive
        return head.image(pooled.to(head.log_scale.device))

    def encode_text(self, texts: Sequence[str], cached: Tensor | None = None) -> Tensor:
        inputs = self._inputs(texts) if cached is None else Texts(features=cached)
        device = self.network.contrastive.log_scale.device
        return embed_texts(self.network, to_device(inputs, device))

    def _inputs(self, texts: Sequence[str]) -> Texts:
        return text_inputs(self.annotations(texts, (), 0), bool(self.network.towers.text))

    def token_counts(self, texts: Sequence[str]) -> tuple[list[int], int]:
        if tower := self.network.towers.text:
            return tower.lengths(texts), tower.reading.max_length
        return super().token_counts(texts)

    def text_graph(self) -> TextGraph:
        if self.network.towers.text:
            return PublishedTextGraph(self.network)
        return TrainedTextGraph(self.network, self.tokenizer)

    def export_to_hub(self, folder: Path, image_tower: ImageTowerExport) -> tuple[str, str]:
        return "zero-shot-image-classification", write_for_hub(self.network, folder, image_tower)


class CaptioningDualEncoder(DualEncoder, Captioner):
    """A dual encoder that also writes captions."""
