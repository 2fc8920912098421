"""The inputs of the cases that the original VirTex code computed in float64."""

import json
import math
import zlib

import numpy as np
import torch

from capsight.config.documents import apply_overrides, dump_yaml
from support import FIXTURES, SHARED

# A case that is added to the shared folder is tested with no new code.
_FILES = [*(FIXTURES / "reference").glob("*.json"), *(SHARED / "reference").glob("*.json")]
CASES = {p.stem: json.loads(p.read_text()) for p in sorted(_FILES) if p.stem != "schedules"}


def z(key, shape):
    return np.random.RandomState(zlib.crc32(key.encode())).standard_normal(shape)


def images():
    return torch.from_numpy(z("images", (4, 3, 96, 96))).float()


def original_state(case):
    shapes = case["state_dict"]

    def value(key):
        shape = shapes[key]
        if isinstance(shape, str):
            return value(shape)
        if key.endswith("num_batches_tracked"):
            return torch.tensor(0)
        noise = torch.from_numpy(z(key, shape)).float()
        if key.endswith("running_var"):
            return 1 + 0.1 * noise.abs()
        if len(shape) == 1:
            return key.endswith("weight") + 0.1 * noise
        return noise / math.sqrt(math.prod(shape[1:]))

    return {key: value(key) for key in shapes}


def write_original(case, folder):
    """The checkpoint and the config, as the original saves them."""
    torch.save({"model": original_state(case), "iteration": 7, "optimizer": {}}, folder / "in.pth")
    document = {}
    apply_overrides(document, case["config_overrides"])
    (folder / "in.yaml").write_text(dump_yaml(document))
    return folder / "in.pth", folder / "in.yaml"
