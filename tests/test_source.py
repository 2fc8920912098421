"""Rules for the source that no linter knows."""

import ast
import re
import sys
import tomllib
from collections import Counter
from importlib.metadata import packages_distributions

from capsight.plugins import OBJECTIVES
from support import CHECKOUT

SOURCES = {
    path.relative_to(CHECKOUT).as_posix(): ast.parse(path.read_bytes())
    for folder in ("capsight", "flows", "models", "steps")
    for path in (CHECKOUT / folder).rglob("*.py")
}


FAMILIES = ("models/virtex", "models/dual_encoder", "models/classifier")


def nodes(kind, but="nowhere"):
    trees = ((name, tree) for name, tree in SOURCES.items() if not name.startswith(but))
    return [(name, n) for name, tree in trees for n in ast.walk(tree) if isinstance(n, kind)]


def imported(but="nowhere"):
    plain = [name.name for _, node in nodes(ast.Import, but) for name in node.names]
    return plain + [
        f"{n.module}.{name.name}" for _, n in nodes(ast.ImportFrom, but) for name in n.names
    ]


def test_nothing_outside_a_family_branches_on_an_objectives_name():
    tests = nodes(ast.Compare | ast.MatchValue, but=FAMILIES)
    assert len(tests) > 100
    texts = (
        (file, item)
        for file, node in tests
        for item in ast.walk(node)
        if isinstance(item, ast.Constant)
    )
    assert [
        (file, value.lineno) for file, value in texts if value.value in OBJECTIVES.built_in
    ] == []


def test_no_two_classes_share_a_name():
    tops = (node for tree in SOURCES.values() for node in tree.body)
    counts = Counter(node.name for node in tops if isinstance(node, ast.ClassDef))
    assert [name for name, count in counts.items() if count > 1] == []


def test_every_imported_package_is_declared():
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    extras = (value for name, value in project["optional-dependencies"].items() if name != "dev")
    wanted = [*project["dependencies"], *(line for extra in extras for line in extra)]

    def plain(name):
        return re.sub(r"[-_.]+", "-", re.match(r"[\w.-]+", name)[0]).lower()

    declared, providers = set(map(plain, wanted)), packages_distributions()
    tops = {name.split(".")[0] for name in imported()} - sys.stdlib_module_names - {"capsight"}
    assert [top for top in tops if not declared & set(map(plain, providers[top]))] == []


def test_no_private_name_of_a_library_is_used_outside_the_cpu_kernels():
    dotted = [ast.unparse(node) for _, node in nodes(ast.Attribute, but="models/cpu_kernels")]
    libraries = {name.split(".")[0] for name in imported()} & {
        "torch",
        "torchvision",
        *sys.stdlib_module_names,
    }
    libraries = libraries - {"statistics"} | {"nn"}  # The first also names variables.
    ours = [
        name
        for name in (*dotted, *imported("models/cpu_kernels"))
        if name.split(".")[0] in libraries
    ]
    # Despite its underscore, `os._exit` is documented.
    assert {name for name in ours if re.match(r"[\w.]*\._(?!_)", name)} == {"os._exit"}
