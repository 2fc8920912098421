"""A bundle: weights, architecture, tokenizer and preprocessing, loadable with nothing else."""

import json
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from capsight.config.schema import Config, Section
from capsight.data.tokenizer import Tokenizer
from capsight.data.transforms import Preprocessing
from capsight.errors import CapsightError
from capsight.files import read_versioned, write_json
from capsight.models.network import Architecture, Network, build_network
from capsight.models.weights import load_strictly, read_safetensors, save_weights

FORMAT_VERSION = 1
_HEADER, _WEIGHTS = "bundle.json", "weights.safetensors"


class _Header(Section):
    format_version: int
    architecture: Architecture
    preprocessing: Preprocessing
    seed: int


@dataclass(frozen=True)
class Bundle:
    network: Network
    tokenizer: Tokenizer
    preprocessing: Preprocessing
    seed: int
    """Of the starting weights, so that the untrained backbone can be built again."""

    @classmethod
    def untrained(cls, config: Config, tokenizer: Tokenizer) -> "Bundle":
        architecture = Architecture(
            model=config.model,
            vocabulary_size=len(tokenizer),
            max_length=config.tokenize.max_length,
            image_size=config.images.size,
        )
        preprocessing = Preprocessing(
            size=config.images.size, transforms=config.images.eval_transforms
        )
        seed = config.train.seed
        return cls(build_network(architecture, seed), tokenizer, preprocessing, seed)

    def save(self, folder: Path) -> None:
        """The header goes last: a folder without it is not taken for a bundle."""
        folder.mkdir(parents=True, exist_ok=True)
        save_weights(self.network, folder / _WEIGHTS)
        self.tokenizer.save(folder)
        header = _Header(
            format_version=FORMAT_VERSION,
            architecture=self.network.architecture,
            preprocessing=self.preprocessing,
            seed=self.seed,
        )
        write_json(folder / _HEADER, header.model_dump(mode="json"))

    @classmethod
    def load(cls, folder: Path) -> "Bundle":
        header = _read_header(folder)
        network = build_network(header.architecture, header.seed)
        load_strictly(network, read_safetensors(folder / _WEIGHTS), folder / _WEIGHTS)
        tokenizer = Tokenizer.load(folder)
        if len(tokenizer) != header.architecture.vocabulary_size:
            raise CapsightError(
                f"{folder}: the tokenizer has {len(tokenizer)} pieces and the model "
                f"{header.architecture.vocabulary_size}. Restore the bundle's own tokenizer."
            )
        return cls(network.eval(), tokenizer, header.preprocessing, header.seed)


def _read_header(folder: Path) -> _Header:
    path = folder / _HEADER
    if not path.is_file():
        raise CapsightError(
            f"{folder} is not a bundle: it has no {_HEADER}. Give a folder such as "
            "artifacts/model, or an address such as models:/capsight@candidate."
        )
    try:
        return _Header.model_validate_json(json.dumps(read_versioned(path, FORMAT_VERSION)))
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"]))
        raise CapsightError(f"{path}, {place}: {problem['msg']}. Restore the file.") from error
