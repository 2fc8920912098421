"""A digest of what a module does: of its code, and of all that it imports from its own package.

Comments, docstrings, layout and `__version__` are left out. Nothing is imported.
"""

import ast
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path

from capsight.utils.files import facts_digest


def source_digest(module: str) -> str:
    package, found, waiting = module.partition(".")[0], dict[str, bytes](), [module]
    while waiting:
        name = waiting.pop()
        if name in found or name.partition(".")[0] != package:
            continue
        waiting.append(name.rpartition(".")[0])
        if not (path := _file_of(name)):
            continue
        found[name] = path.read_bytes()
        with suppress(SyntaxError, ValueError):  # Compiled, or broken: then its bytes count.
            tree = _WithoutProse().visit(ast.parse(found[name]))
            found[name] = ast.unparse(tree).encode()
            waiting += _imported(tree, name if path.stem == "__init__" else name.rpartition(".")[0])
    return facts_digest(sorted(found.items()), 16)


def _file_of(module: str) -> Path | None:
    top, *parts = module.split(".")
    spec = find_spec(top)
    for part in parts:
        folders = spec and spec.submodule_search_locations
        spec = PathFinder.find_spec(part, list(folders)) if folders else None
    return Path(spec.origin) if spec and spec.origin and Path(spec.origin).is_file() else None


def _imported(tree: ast.AST, package: str) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                source = resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{source}.{alias.name}" for alias in node.names)


class _WithoutProse(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if isinstance(node.value, ast.Constant) else node

    def visit_Assign(self, node: ast.Assign) -> ast.AST | None:
        return None if ast.unparse(node.targets[0]) == "__version__" else node
