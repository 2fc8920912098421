"""Weighs the readers' claims: the reading that accounts for the images wins."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import groupby, islice

from capsight.config.sections.data import ImagesOnly
from capsight.data.io.locations import Location, matching
from capsight.data.readers.file_groups import series
from capsight.data.readers.inventory import Claim, Evidence, Finding, Inventory
from capsight.data.readers.passed_over import unused_option, unused_option_error
from capsight.data.readers.request import Request
from capsight.data.samples import Sample, Source
from capsight.errors import CapsightError, TransientError
from capsight.plugins import READERS

ADVICE = "Check the path; `capsight inspect --help` lists the formats."
# Of readings that say the same, the earlier is taken: it is likelier to have the splits too.
_ORDER = (
    *("coco", "flickr", "voc", "cifar10", "karpathy", "webdataset", "label_studio", "jsonl", "csv"),
    *("xlsx", "parquet", "keyed_json", "coco_instances", "lvis", "inaturalist", "sequence_files"),
    *("tiny_imagenet", "cvat", "yolo", "sidecars", "xmp", "class_folders"),
)
_ENOUGH, _ENOUGH_IF_REMOTE, _RECORDS_FOR_EACH = 2000, 40, 10
_AS_MANY = 0.9
_SURELY_CAPTIONS = matching("*caption*", "metadata.*", "dataset*.json")
_SURELY_MEANT = matching("instances*", "lvis*", "train*", "val*", "*annotation*", "labels*")


class Interpretation:
    def __init__(self, format: str, claim: Claim, inventory: Inventory) -> None:
        self.format, self.claim, self.evidence = format, claim, claim.finding.evidence
        root = inventory.root_of(claim.files)
        self.request = Request(
            claim.files,
            root,
            inventory.config,
            None,
            inventory.labelled,
            claim.seen,
            inventory.tree_of,
        )
        self.enough = _ENOUGH_IF_REMOTE if root.fs else _ENOUGH
        self.fault: CapsightError | None = None
        self.was_counted, self._images_at_hand = False, inventory.images

    @cached_property
    def source(self) -> Source:
        reader = READERS.load(self.format)
        return reader.read(
            replace(self.request, settings=reader.Settings(**self.request.config.settings))
        )

    @cached_property
    def accounted(self) -> dict[object, frozenset[str]]:
        """What it says of its first images that are at hand."""
        self.was_counted = True
        try:
            return dict(islice(self._described(), self.enough))
        except TransientError:
            raise
        except CapsightError as error:
            self.fault = error
            return {}

    def _described(self) -> Iterator[tuple[object, frozenset[str]]]:
        source, root, elsewhere = self.source, self.request.root, []
        is_bare = isinstance(self.request.config, ImagesOnly)
        for record in islice(source.records(), _RECORDS_FOR_EACH * self.enough):
            if isinstance(record, Sample) and (
                is_bare or any(record.captions) or record.labels or record.objects
            ):
                said = [
                    *map(str.strip, record.captions),
                    *(source.classes[n] for n in record.labels),
                ]
                if isinstance(record.image, bytes):
                    yield record.origin, frozenset(said)
                elif record.image.fs != root.fs:
                    elsewhere.append((record.image, frozenset(said)))
                elif record.image.is_file():
                    yield record.image, frozenset(said)
        # A list of URLs is the dataset if what lies beside it is a mere handful of examples.
        if 0 < _RECORDS_FOR_EACH * self._images_at_hand <= len(elsewhere):
            yield from elsewhere

    def agrees_with(self, other: "Interpretation") -> bool:
        both = self.accounted.keys() & other.accounted.keys()
        # Two large files that begin alike may be a sample and the whole.
        is_unsure = self.format == other.format and len(self.accounted) == self.enough
        if is_unsure and _sizes(self.claim) != _sizes(other.claim):
            return False
        return bool(both) and all(self.accounted[key] == other.accounted[key] for key in both)


def _sizes(claim: Claim) -> list[str]:
    return [file.stamp().partition(" ")[0] for file in claim.files]


def recognize(inventory: Inventory) -> Interpretation:
    reading = _recognized(inventory)
    if option := unused_option(reading.format, inventory.config):
        raise unused_option_error(option, reading.format, inventory)
    return reading


def _recognized(inventory: Inventory) -> Interpretation:
    wanted, given = inventory.config.format, inventory.given
    if given and wanted != "auto":
        return Interpretation(wanted, Claim(given, Finding(Evidence.NONE, "")), inventory)
    readings = [
        Interpretation(format, claim, inventory)
        for format in (_ORDER if wanted == "auto" else [wanted])
        for claim in READERS.load(format).claims(inventory)
    ]
    readings = [r for r in readings if not unused_option(r.format, inventory.config)] or readings
    of_labels = [reading for reading in readings if reading.evidence != Evidence.CAPTIONS]
    if inventory.labelled and (not given or any(label.evidence for label in of_labels)):
        readings = of_labels
    best = _best(readings, inventory) if any(reading.evidence for reading in readings) else None
    for file, fault in inventory.faults.items():
        if not best or _is_missed(file, best, inventory.labelled):
            raise fault
    if best or readings:
        return best or readings[0]  # Without evidence, reading it usually says what is wrong.
    if given:
        remedy = "Save it as .xlsx or CSV." if given[0].suffix in (".xls", ".ods") else ADVICE
        raise CapsightError(f"{given[0]}: this is no dataset that capsight knows. {remedy}")
    what = "labelled images" if inventory.labelled else "captioned or labelled images"
    what = what if wanted == "auto" else f"data in the format {wanted}"
    raise CapsightError(f"{inventory.root} does not hold {what}. {ADVICE}")


def _is_missed(unreadable: Location, best: Interpretation, labelled: bool) -> bool:
    """A stray file need not be valid, but the one that is meant must be."""
    name = unreadable.name
    if series(name) in {series(file.name) for file in best.claim.files}:
        return True
    if _SURELY_CAPTIONS(name):
        return best.evidence < Evidence.CAPTIONS and not labelled
    return best.evidence < Evidence.LABELS and _SURELY_MEANT(name)


def _best(readings: list[Interpretation], inventory: Inventory) -> Interpretation:
    ranked = sorted(
        (reading for reading in readings if reading.evidence), key=lambda reading: -reading.evidence
    )
    ranks = [list(tied) for _, tied in groupby(ranked, lambda reading: reading.evidence)]
    if len(ranks[0]) == 1 and (len(ranks) == 1 or not inventory.images):
        return ranked[0]
    tried, most = [], 0
    for rank in ranks:
        tried.append(rank)
        most = max(most, *(len(reading.accounted) for reading in rank))
        if 2 * most >= min(inventory.images, rank[0].enough):
            break  # The lower ranks are not even read.
    for rank in tried:
        sound = [
            reading for reading in rank if not reading.fault and 2 * len(reading.accounted) >= most
        ]
        faults = [reading.fault for reading in rank if reading.fault]
        if faults and not (sound and most):
            raise faults[0]
        if sound:
            return _only(sound, inventory.root)
    raise AssertionError("The reading with the most images accounts for them.")


def _only(rivals: list[Interpretation], root: Location) -> Interpretation:
    most = max(len(rival.accounted) for rival in rivals)
    leaders = [rival for rival in rivals if len(rival.accounted) >= _AS_MANY * most]
    first = max(leaders, key=lambda reading: len(reading.accounted))
    if rival := next(
        (leader for leader in leaders if not (leader is first or leader.agrees_with(first))), None
    ):
        raise _tie(sorted((first, rival), key=rivals.index), root)
    return first


def _tie(both: list[Interpretation], root: Location) -> CapsightError:
    one, other = both
    files = [reading.claim.files[0].below(root) or "the folder itself" for reading in both]
    if one.format != other.format:
        return CapsightError(
            f"{root} can be read both as {one.format} ({files[0]}) and as "
            f"{other.format} ({files[1]}). Choose with --format {one.format} "
            f"or --format {other.format}, or in data.format."
        )
    return CapsightError(
        f"{root}: both {files[0]} and {files[1]} could be the dataset. Give the one "
        "that you mean, or name its files with --set data.files=PATTERN."
    )
