"""Some validation captions as queries, with the images that they find."""

from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from capsight.evaluation.caption_samples import spread
from capsight.evaluation.context import Part
from capsight.reporting.contact_sheet import contact_sheet
from capsight.reporting.pages import write_page
from capsight.utils.files import write_json

_MATCHES_SHOWN = 5


def write_search_samples(
    part: Part, strings: Sequence[str], images: Tensor, texts: Tensor, owners: Tensor, folder: Path
) -> None:
    shards, queries, pictured = part.shards, [], []
    for place in spread(len(strings)):
        scores, order = (images @ texts[place]).sort(descending=True, stable=True)
        rows = [part.rows[at] for at in order[:_MATCHES_SHOWN].tolist()]
        names = [shards.value(row, "key") for row in rows]
        rank = order.tolist().index(int(owners[place])) + 1
        queries.append({"text": strings[place], "images": names, "rank": rank})
        pictured.append(
            (
                strings[place],
                list(zip(map(shards.image, rows), names, scores.tolist(), strict=False)),
            )
        )
    write_json(folder / "queries.json", queries)
    write_page(folder / "queries.html", "search", searches=pictured)
    contact_sheet([(found[0][0], text) for text, found in pictured]).save(folder / "samples.png")
