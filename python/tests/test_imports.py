"""The package's modules import one another without a cycle."""

import ast
import graphlib
from pathlib import Path

ROOT = Path(__file__).parents[1]


def module_of(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def imports_of(path, modules):
    """Those within functions count too. `from package import module` imports only the module."""
    tree = ast.parse(path.read_text())
    for node in tree.body:
        if isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING"):
            node.body = []  # It never runs.
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                whole = f"{node.module}.{alias.name}"
                yield whole if whole in modules else node.module


def test_no_module_imports_itself_by_way_of_others():
    files = {module_of(path): path for path in (ROOT / "tilewright").rglob("*.py")}
    modules = {*files, "tilewright._native"}
    graph = {name: modules & {*imports_of(path, modules)} for name, path in files.items()}
    assert len([*graphlib.TopologicalSorter(graph).static_order()]) > 100
