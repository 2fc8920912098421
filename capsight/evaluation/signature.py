"""Names a task's settings and data, so that two scores can be known to compare."""

import hashlib

from capsight.config.code import revised_scores
from capsight.config.fingerprint import fingerprint
from capsight.config.sections.tasks import CaptionsTask, TaskConfig
from capsight.data.text.words import spaced
from capsight.evaluation.context import EvalContext, TaskData
from capsight.plugins import TASKS

SIGNATURE_FILE = "signature.txt"
_NOT_OF_THE_SCORE = ("data", "reading.images", "general_knowledge", "max_forgetting")


def signature(task: TaskConfig, context: EvalContext) -> str:
    """A digest of a task. It goes by the data's content: where it lies does not matter."""
    data = TaskData(task, context)
    digest = hashlib.sha256(fingerprint(task, *_NOT_OF_THE_SCORE).encode())
    for part in (data.scored, *([data.fitted()] if task.is_fitted else [])):
        shards = part.shards
        digest.update(shards.meanings())
        columns = ["digest", "width", "objects"] if shards.has("digest") else ["image"]
        for column in ("captions", "labels", *columns):
            for values in shards.column_by_shard(column):
                digest.update("".join(f"{value!a}\n" for value in values).encode())
    if isinstance(task, CaptionsTask) and any(
        spaced(caption) != caption for caption in data.scored.shards.captions()
    ):
        digest.update(b"by character")  # Earlier releases scored such captions by whole phrases.
    if context.excluded:
        digest.update(ascii(data.scored.rows).encode())
    if code := TASKS.code_of(task.kind) | revised_scores(task):
        digest.update(ascii(code).encode())
    return digest.hexdigest()[:32]
