"""`make gpu-check`, which also runs this folder's other tests on the simulated GPU."""

import json
import re
from importlib.metadata import packages_distributions

from packaging.utils import canonicalize_name

from support import CHECKOUT, set_flags, sh

SMALL = {
    "model": {"backbone.name": "resnet18", "head": {"width": 32, "heads": 2, "feedforward": 32}},
    "images.resolution": 64,
}


def test_it_needs_only_the_packages_that_it_lists(tmp_path):
    listed = re.findall(r"(?m)^[a-z].*", (CHECKOUT / "requirements-gpu-check.txt").read_text())
    absent = {"dvc", "mlflow", "prefect", "transformers", "timm", "sklearn", "lancedb"}
    providers = {
        canonicalize_name(item) for name in absent for item in packages_distributions()[name]
    }
    assert not providers & set(listed)
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys\nsys.modules.update(dict.fromkeys({absent}))"
    )
    flags = " ".join(f"'{flag}'" for flag in set_flags(SMALL))
    command = ("make", "gpu-check", "DEVICE=cpu", f"OUT={tmp_path}", f"ARGS={flags}")
    sh(*command, cwd=CHECKOUT, env={"PYTHONPATH": str(tmp_path), "PYTEST_ADDOPTS": ""})

    results = json.loads((tmp_path / "results.json").read_text())
    assert results["tests"]["tests"] - results["tests"]["skipped"] > 20
    assert [item["images_per_second"] > 0 for item in results["sides"].values()] == [True] * 5
    assert "aten::convolution_backward" in (tmp_path / "profile-1.txt").read_text()
