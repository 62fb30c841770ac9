"""Imports point down, and the public names are the ones that we have promised."""

import ast
from pathlib import Path

import pytest

import locos_tl as lt

PACKAGE = Path(lt.__file__).parent
LEVELS = [  # a module may import from its own folder and from the levels before its own
    {"errors"},
    {"maths", "heads"},
    {"io", "plots"},
    {"model"},
    {"scores", "circuits"},
    {"runs"},
    {"retrieval", "transport", "sudoku"},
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


@pytest.mark.parametrize(
    ("module", "promised"),
    [
        (
            lt,
            "Capture Head HeadScores Trial Trials TunedLens ablate ablation_curve attribute "
            "cache_curve compare direct_path_check load make_trials patch_heads patch_paths "
            "patch_residual phi_from_cache read_trials score_heads specificity",
        ),
        (lt.maths, "phi spatial_contrast"),
        (lt.circuits, "ablate_neurons fit_probe patch_directions record selectivity"),
        (lt.transport, "diagnose evaluate lc_auroc lc_auroc_interval measure"),
        (
            lt.sudoku,
            "analyse_heads evaluate find_neurons load_model logit_lens make_puzzles patch_units "
            "probe_board read_puzzles solve trace train",
        ),
    ],
)
def test_public_names(module, promised):
    assert module.__all__ == promised.split()
    assert [getattr(module, name).__name__ for name in module.__all__] == module.__all__
    reference = (PACKAGE.parent / "docs" / "reference.md").read_text(encoding="utf-8")
    assert [name for name in module.__all__ if f"`{name}" not in reference] == []
