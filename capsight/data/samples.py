"""What every reader gives."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, NotRequired, TypedDict

from capsight.data.digests import content_digest
from capsight.data.io.locations import Location
from capsight.errors import printable

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = ("train", "val", "test")


class Instance(TypedDict):
    label: int
    box: list[float]
    """Left, top, width and height, in pixels."""
    area: float
    ignored: bool
    """COCO's crowds, and VOC's difficult objects."""
    mask: NotRequired[Any]
    """Polygons or run lengths, as COCO stores them."""


class Objects(TypedDict):
    size: list[int] | None
    """The width and height that the boxes were drawn on."""
    instances: list[Instance]
    absent: NotRequired[list[int]]
    """LVIS: the classes known not to be in the image."""
    incomplete: NotRequired[list[int]]
    """LVIS: the classes of which not every instance is marked."""


class Sample(NamedTuple):
    key: str
    """The image's name in its dataset."""
    image: Location | bytes
    origin: str
    """The file and place that mention it, for messages."""
    split: Split = "train"
    captions: tuple[str, ...] = ()
    labels: tuple[int, ...] = ()
    """Places in the source's `classes`."""
    objects: Objects | None = None
    id: int | str | None = None
    """What COCO's result files call the image."""


class Problem(NamedTuple):
    """Something in the source that was left out, or that its user should know."""

    origin: str
    cause: str
    loses_image: bool = True

    def __str__(self) -> str:
        return printable(f"{self.origin}: {self.cause}")


Record = Sample | Problem


@dataclass(frozen=True)
class Source:
    format: str
    records: Callable[[], Iterator[Record]]
    """A new pass over the dataset."""
    splits: frozenset[Split]
    files: list[Location]
    """All that is read, but for images that lie apart."""
    kind: Literal["captions", "classes", "objects"] = "captions"
    classes: list[str] = field(default_factory=list)
    """Where labels are bare numbers, this grows during the first pass."""
    categories: list[dict[str, Any]] = field(default_factory=list)
    """Each class's `id`, and its `frequency` in LVIS."""
    holds_images: bool = False


def stable_fraction(text: str) -> float:
    """A number in [0, 1) that depends on the text alone."""
    return (content_digest(text.encode(errors="surrogatepass")) >> 16) / 2**48
