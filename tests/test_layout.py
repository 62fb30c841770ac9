"""Imports point down, and the public names are the ones that we have promised."""

import ast
from pathlib import Path

import locos_tl as lt

PACKAGE = Path(lt.__file__).parent
LEVELS = [  # a module may import from its own folder and from the levels before its own
    {"_version", "errors"},
    {"maths", "files", "display", "heads", "journal"},
    {"model", "plots"},
    {"head_scores", "work"},
    {"retrieval"},
    {"cli"},
    {"__init__", "__main__"},
]
LEVEL = {name: level for level, names in enumerate(LEVELS) for name in names}


def imports():
    for path in PACKAGE.rglob("*.py"):
        owner = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((owner, (prefix + alias.name).split(".")) for alias in node.names)


def test_imports_point_down():
    ours = {(owner, name[1]) for owner, name in imports() if name[0] == "locos_tl"}
    assert [(a, b) for a, b in ours if a != b and LEVEL[a] <= LEVEL[b]] == []


def test_only_the_model_layer_knows_the_model_libraries():
    assert {owner for owner, name in imports() if name[0].startswith("transformer")} == {"model"}


def test_public_names():
    promised = (
        "Capture Head HeadScores Trial Trials ablate ablation_curve attribute load make_trials"
    )
    assert lt.__all__ == f"{promised} phi_from_cache read_trials score_heads".split()
    assert [getattr(lt, name).__name__ for name in lt.__all__] == lt.__all__
    assert lt.maths.__all__ == ["phi", "spatial_contrast"]
