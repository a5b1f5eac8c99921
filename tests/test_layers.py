"""Imports point down the list in docs/architecture.md."""

import ast
import graphlib
import re

from helpers import PROJECT

PACKAGE = PROJECT / "omni_tf"
MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
    if path.parent != PACKAGE or not path.name.startswith("__")
}


def find_imports(path):
    """Return the package modules that `path` imports, including function-level imports."""
    names = set()
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("omni_tf"):
            for alias in node.names:
                qualified_name = f"{node.module}.{alias.name}".removeprefix("omni_tf.")
                names.add(
                    qualified_name
                    if qualified_name in MODULES
                    else qualified_name.rpartition(".")[0]
                )
    return names & MODULES.keys()


IMPORTS = {module: find_imports(path) for module, path in MODULES.items()}


def test_no_module_imports_one_in_a_row_above_it():
    page = (PROJECT / "docs/architecture.md").read_text("utf-8")
    rows = [re.findall(r"\w+", cell) for cell in re.findall(r"^\| (`[^|]+)\|", page, re.M)]
    depth = {name: index for index, row in enumerate(rows) for name in row}
    assert depth.keys() == {module.partition(".")[0] for module in MODULES}
    upward = [
        (module, imported)
        for module, imports in IMPORTS.items()
        for imported in imports
        if depth[imported.partition(".")[0]] < depth[module.partition(".")[0]]
    ]
    assert upward == []


def test_no_modules_import_each_other():
    assert set(graphlib.TopologicalSorter(IMPORTS).static_order()) == MODULES.keys()


def test_nothing_outside_a_task_branches_on_the_task():
    task_pattern = re.compile(
        r"'pose'|'segmentation'|'joints'|\b(POSE|SEGMENTATION|Skeleton|Joints|Mask)\b"
    )
    task_checks = [
        (module, ast.unparse(node))
        for module, path in MODULES.items()
        if not module.startswith(("tasks.pose", "tasks.segmentation"))
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Compare)
        or (isinstance(node, ast.Call) and ast.unparse(node.func) == "isinstance")
        if task_pattern.search(ast.unparse(node))
    ]
    assert task_checks == []
