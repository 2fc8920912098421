"""What every reader gives."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, NotRequired, TypedDict

from capsight.data.digests import content_digest
from capsight.data.io.locations import Location
from capsight.data.io.split_names import Split
from capsight.errors import TransientError, printable

Kind = Literal["captions", "classes", "objects"]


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
    is_relative: NotRequired[bool]
    """Boxes and polygons are shares of the image's sides, until its size is known."""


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
    """The dataset's id for the record, which its several images may share."""
    group: str | None = None
    """Images of one group are kept in one split."""
    columns: dict[str, Any] | None = None
    """A table's other cells, by the name of their column."""

    @property
    def record_id(self) -> str:
        return self.key if self.id is None else str(self.id)


class Problem(NamedTuple):
    """Something in the source that was left out, or that its user should know."""

    origin: str
    cause: str
    loses_image: bool = True
    id: str = ""
    """The record's id, if the problem is with an image that has one."""

    @classmethod
    def of(cls, origin: str, error: Exception) -> "Problem":
        """A transient error is raised instead: it says nothing about the sample."""
        if isinstance(error, TransientError):
            raise error
        return cls(origin, str(error).removeprefix(origin).lstrip(":, "))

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
    """Every file that is read, except images that lie apart."""
    kind: Kind = "captions"
    classes: list[str] = field(default_factory=list)
    """Where labels are bare numbers, this grows during the first pass."""
    categories: list[dict[str, Any]] = field(default_factory=list)
    """Each class's `id`, and its `frequency` in LVIS."""
    holds_images: bool = False
    is_captioned_too: bool = False
    """Labelled images whose captions a model may have been trained on."""
    notes: dict[str, str] = field(default_factory=dict)
    """How it was read, for its user: `why` this format, and its `columns` and `splits`."""
    unused: list[str] = field(default_factory=list)
    """Files that look like annotations, and are not read."""


def stable_fraction(text: str) -> float:
    """A number in [0, 1) that depends on the text alone."""
    return (content_digest(text.encode(errors="surrogatepass")) >> 16) / 2**48
