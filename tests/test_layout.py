"""Imports point down, nothing is too large to read, and the manual lists the public names."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

import pytest
from cases import ROOT

import locos_tl as lt

PACKAGE = Path(lt.__file__).parent
LEVELS = [  # a module may import from its own part, and from the levels before its own
    {"errors", "defaults"},
    {"maths", "heads"},
    {"io"},
    {"plots"},
    {"model"},
    {"rankings"},
    {"data"},
    {"runs"},
    {"curves"},
    {"circuits"},
    {"scoring", "transport", "sudoku"},
    {"causal"},
    {"uses"},
    {"citing"},
    {"jobs", "explorer"},
    {"cli"},
    {"__init__", "__main__"},
]


def module_name(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)


TREES = {module_name(p): ast.parse(p.read_text(encoding="utf-8")) for p in PACKAGE.rglob("*.py")}


def imports_of(tree):
    """Each as the name of a module, also those inside functions."""
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                whole = f"{node.module}.{alias.name}"
                is_module = whole in TREES or f"{whole}.__init__" in TREES
                names.append(whole if is_module else node.module)
    return [f"{name}.__init__" if f"{name}.__init__" in TREES else name for name in names]


IMPORTS = {name: imports_of(tree) for name, tree in TREES.items()}


def test_imports_point_down():
    level = {part: number for number, parts in enumerate(LEVELS) for part in parts}
    upward = []
    for module, imported in IMPORTS.items():
        for other in imported:
            if other.startswith("locos_tl."):
                own, theirs = module.split(".")[1], other.split(".")[1]
                if own != theirs and level[own] <= level[theirs]:
                    upward.append((module, other))
    assert upward == []


def test_there_is_no_import_cycle():
    order = list(TopologicalSorter(IMPORTS).static_order())  # which raises on a cycle
    assert set(TREES) <= set(order)


def test_only_the_model_layer_knows_the_model_libraries():
    knowing = [name for name, imported in IMPORTS.items() if "transformer" in " ".join(imported)]
    assert [name for name in knowing if ".model." not in name] == ["locos_tl.sudoku.presets"]


def test_the_tests_mirror_the_package():
    tests = ROOT / "tests"
    folders = {path.parent.relative_to(tests) for path in tests.rglob("test_*.py")}
    assert [folder for folder in folders if not (PACKAGE / folder).is_dir()] == []


def test_no_dataclass_or_function_takes_too_much():
    too_large = []
    for module, tree in TREES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef) and "dataclass" in ast.unparse(node.decorator_list):
                if sum(isinstance(line, ast.AnnAssign) for line in node.body) > 16:
                    too_large.append(f"{module}.{node.name}")
            elif isinstance(node, ast.FunctionDef) and not module.startswith("locos_tl.cli"):
                positional = [x for x in node.args.args if x.arg not in ("self", "cls")]
                if len(positional) > 6:
                    too_large.append(f"{module}.{node.name}")
    assert too_large == []


@pytest.mark.parametrize("module", [lt, lt.maths, lt.circuits, lt.transport, lt.sudoku])
def test_the_reference_lists_every_public_name(module):
    public = [name for name in module.__all__ if callable(getattr(module, name))]
    assert [getattr(module, name).__name__ for name in public] == public
    reference = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
    if module is not lt:
        [reference] = [line for line in reference.splitlines() if f"`{module.__name__}`" in line]
    assert [name for name in public if not re.search(rf"`{name}[`(]", reference)] == []
