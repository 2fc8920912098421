"""COCO's photographs, in the form that each side reads."""

import csv
import json
import tarfile
from collections import defaultdict
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path

from capsight.config.schema import Config, VocabularyConfig
from capsight.config.sections.data import DataConfig
from capsight.data.prepare.pipeline import prepare
from capsight.data.readers import open_source
from capsight.data.sampler import ExampleStream
from capsight.data.shards import Shards
from capsight.data.text.tokenizer import Tokenizer, train_tokenizer
from capsight.data.token_shards import tokenize

SMALL_SHRUNK_TO = 144
"""What `capsight init` chooses for a model of 64 pixels."""
SHRUNK_TO, EPOCH = 256, 512
"""Every loader's epoch repeats the files to this length, so that none is timed on starting one."""


@dataclass(frozen=True)
class Corpus:
    coco: Path
    folder: Path

    def _pack(self, name: str, shrink_to: int | None) -> None:
        config = DataConfig(path=str(self.coco), shrink_to=shrink_to)
        source = open_source(config.path, config)
        prepare(source, self.folder / name, config, lambda _: None)

    def prepare(self, pieces: int = 10000) -> None:
        """What training needs, for which `coco` may be any captioned dataset."""
        self._pack("whole", None)
        captions = Shards(self.folder / "whole", "train").captions()
        tokenizer = train_tokenizer(captions, VocabularyConfig(pieces=pieces, pad=True))
        tokenizer.save(self.folder / "vocabulary")
        tokenize(self.folder / "whole", tokenizer, 30, self.folder / "tokens")

    def write(self) -> None:
        self.prepare()
        self._pack("shrunk", SHRUNK_TO)
        self._pack("small", SMALL_SHRUNK_TO)
        with (
            (self.folder / "pairs.tsv").open("w", newline="") as file,
            tarfile.open(self.folder / "pairs.tar", "w") as archive,
        ):
            table = csv.writer(file, delimiter="\t")
            table.writerow(["filepath", "title"])
            for number, (path, (caption, *_)) in enumerate(self.samples(EPOCH)):
                table.writerow([path, caption])
                for suffix, content in (("jpg", path.read_bytes()), ("txt", caption.encode())):
                    member = tarfile.TarInfo(f"{number}.{suffix}")
                    member.size = len(content)
                    archive.addfile(member, BytesIO(content))

    def samples(self, count: int) -> list[tuple[Path, list[str]]]:
        dataset = json.loads((self.coco / "annotations/captions_train2017.json").read_text())
        captions = defaultdict(list)
        for annotation in dataset["annotations"]:
            captions[annotation["image_id"]].append(annotation["caption"].strip())
        once = [
            (self.coco / "train2017" / i["file_name"], captions[i["id"]]) for i in dataset["images"]
        ]
        return [once[number % len(once)] for number in range(count)]

    def tokenizer(self) -> Tokenizer:
        return Tokenizer.load(self.folder / "vocabulary")

    def stream(self, config: Config, images: str = "whole") -> ExampleStream:
        shards = (Shards(self.folder / name, "train") for name in (images, "tokens"))
        return ExampleStream(*shards, config.images, config.train)
