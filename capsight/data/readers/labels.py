"""From labels by name to a source's numbered classes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from capsight.data.io.cells import Label
from capsight.data.io.groups import Groups
from capsight.data.io.locations import Location
from capsight.data.io.split_names import Split
from capsight.data.samples import Instance, Kind, Objects, Problem, Record, Sample, Source
from capsight.errors import CapsightError
from capsight.utils.limits import MAX_CLASSES

Labelled = tuple[Sample, Sequence[Label]]
# Below this share, images with two labels are taken for mistakes, and are listed.
_MULTI_LABEL = 0.05


class Classes:
    """Learns the classes, and whether an image has one of them or several."""

    def __init__(self, given: Sequence[str] = ()) -> None:
        self._given, self._found = list(given), set[str]()
        self._images = self._with_several = 0
        self._has_boxes = False

    def add(self, labels: Sequence[Label], origin: str) -> None:
        self._found |= (names := {label.name for label in labels})
        self._images, self._with_several = self._images + 1, self._with_several + (len(names) > 1)
        self._has_boxes |= any(label.box for label in labels)
        if len(self._found) > MAX_CLASSES:
            raise CapsightError(
                f"{origin}: over the limit of {MAX_CLASSES:,} classes. Check the label column."
            )

    def numbers(self) -> dict[str, int]:
        others = sorted(self._found - set(self._given), key=_numbers_first)
        return {name: number for number, name in enumerate(dict.fromkeys(self._given + others))}

    @property
    def kind(self) -> Kind:
        are_objects = self._has_boxes or self._with_several > _MULTI_LABEL * self._images
        return "objects" if are_objects else "classes"


def _numbers_first(name: str) -> tuple[int, str]:
    return (len(name) if name.isdecimal() else MAX_CLASSES, name)


def numbered(sample: Sample, labels: Sequence[Label], numbers: Mapping[str, int]) -> Sample:
    instances = []
    for label in labels:
        if box := label.box:
            area = box[2] * box[3]
            instances.append(Instance(label=numbers[label.name], box=box, area=area, ignored=False))
            if label.polygon:
                instances[-1]["mask"] = [label.polygon]
    objects = Objects(size=None, instances=instances) if instances else sample.objects
    if objects and any(label.is_relative for label in labels):
        objects["is_relative"] = True
    distinct = tuple(sorted({numbers[label.name] for label in labels}))
    return sample._replace(labels=distinct, objects=objects)


def labelled_source(
    format: str,
    rows: Iterable[Labelled | Problem],
    files: list[Location],
    given_classes: Sequence[str] = (),
) -> Source:
    """Rows that name one image become one sample."""
    groups = Groups(
        (row.origin if isinstance(row, Problem) else f"{row[0].split} {row[0].image!s}", row)
        for row in rows
    )

    def images() -> Iterator[Labelled | Problem]:
        for _, group in groups:
            yield from (row for row in group if isinstance(row, Problem))
            if sound := [row for row in group if not isinstance(row, Problem)]:
                yield sound[0][0], [label for _, labels in sound for label in labels]

    classes, splits = Classes(given_classes), set[Split]()
    for sample, labels in (image for image in images() if not isinstance(image, Problem)):
        classes.add(labels, sample.origin)
        splits.add(sample.split)
    numbers = classes.numbers()

    def records() -> Iterator[Record]:
        return (
            image if isinstance(image, Problem) else numbered(*image, numbers) for image in images()
        )

    return Source(
        format, records, frozenset(splits or {"train"}), files, classes.kind, list(numbers)
    )
