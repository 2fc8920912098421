"""The usual way, with transformers alone: one forward pass of the towers, and a full fine-tune."""

import math
import random
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.functional import normalize

from capsight.data.shards import Shards
from capsight.evaluation.metrics.recalls import embedding_recalls
from capsight.models.hardware import choose_hardware

_BATCH_SIZE = 16


def _batches(items: Any, size: int = _BATCH_SIZE) -> list[Any]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def _tokens(name: str, tokenizer: Any, texts: list[str]) -> Any:
    if "siglip" not in name:
        return tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
    # As it was trained: on lower case, padded to 64 tokens.
    options = {"padding": "max_length", "max_length": 64, "truncation": True}
    return tokenizer([text.lower() for text in texts], **options, return_tensors="pt")


@torch.no_grad()
def pass_seconds(prepared: Path, image_tower: str, text_tower: str | None, sample: int) -> float:
    """Over all images and distinct captions, in fp32; timed on so many of each, and scaled up."""
    shards, model = (
        Shards(prepared, ["train", "val"]),
        transformers.AutoModel.from_pretrained(image_tower),
    )
    processor = transformers.AutoImageProcessor.from_pretrained(image_tower)
    rows, started = range(0, len(shards), math.ceil(len(shards) / sample)), time.perf_counter()
    for batch in _batches(rows):
        getattr(model, "vision_model", model)(
            **processor(list(map(shards.image, batch)), return_tensors="pt")
        )
    seconds = (time.perf_counter() - started) * len(shards) / len(rows)
    if text_tower:
        model, texts = (
            transformers.AutoModel.from_pretrained(text_tower),
            sorted(set(shards.captions())),
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(text_tower)
        some, started = texts[:: math.ceil(len(texts) / sample)], time.perf_counter()
        for batch in _batches(some, 2 * _BATCH_SIZE):
            getattr(model, "text_model", model)(**_tokens(text_tower, tokenizer, batch))
        seconds += (time.perf_counter() - started) * len(texts) / len(some)
    return seconds


def finetune(
    name: str, prepared: Path, epochs: float, batch_size: int = 32, lr: float = 1e-5
) -> Iterator[dict[str, float]]:
    """All of a SigLIP on its own loss, in mixed precision where that is native. Scores by epoch.

    The seconds are those of training alone, at an epoch's median step: a stall does not count.
    """
    torch.manual_seed(0)
    train, draw, hardware = Shards(prepared, "train"), random.Random(0), choose_hardware("cpu")
    model, processor = (
        transformers.AutoModel.from_pretrained(name),
        transformers.AutoProcessor.from_pretrained(name),
    )
    each = math.ceil(len(train) / batch_size)
    steps = round(epochs * each)
    optimizer = torch.optim.AdamW(
        model.parameters(), lr, (0.9, 0.95), weight_decay=0.01, fused=True
    )
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, steps // 10, steps)
    val, seconds = Shards(prepared, "val"), 0.0
    yield {"epoch": 0, "seconds": seconds} | _recalls(name, model.eval(), processor, val)
    for done in range(0, steps, each):
        times = []

        for rows in _batches(draw.sample(range(len(train)), len(train)), batch_size)[
            : steps - done
        ]:
            started = time.perf_counter()
            texts = [draw.choice(train.value(row, "captions")) for row in rows]
            images = processor.image_processor(list(map(train.image, rows)), return_tensors="pt")
            with hardware.autocast():
                output = model.train()(
                    **images, **_tokens(name, processor.tokenizer, texts), return_loss=True
                )
            output.loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            times.append((time.perf_counter() - started, len(rows)))
        images_seen = sum(count for _, count in times)
        seconds += images_seen * statistics.median(value / count for value, count in times)
        point = {"epoch": min(steps, done + each) / each, "seconds": seconds}
        yield point | _recalls(name, model.eval(), processor, val)


@torch.no_grad()
def _recalls(name: str, model: Any, processor: Any, val: Shards) -> dict[str, float]:
    def of_images(rows: range) -> Tensor:
        inputs = processor.image_processor(list(map(val.image, rows)), return_tensors="pt")
        return model.get_image_features(**inputs).pooler_output

    def of_texts(texts: list[str]) -> Tensor:
        return model.get_text_features(**_tokens(name, processor.tokenizer, texts)).pooler_output

    captions, distinct = list(val.captions()), sorted(set(val.captions()))
    images = torch.cat(list(map(of_images, _batches(range(len(val))))))
    texts = torch.cat(list(map(of_texts, _batches(distinct))))[list(map(distinct.index, captions))]
    counts = torch.tensor([len(val.value(row, "captions")) for row in range(len(val))])
    return embedding_recalls(normalize(images), normalize(texts), torch.repeat_interleave(counts))
