"""Boards, the solver, puzzle files and training, against plain Python."""

import json
import shutil
from dataclasses import replace
from functools import partial
from math import isqrt

import pandas as pd
import pytest
import torch
from cases import SAMPLES
from safetensors.torch import load_file

from locos_tl import sudoku
from locos_tl.sudoku import presets, training
from locos_tl.sudoku.board import board_of
from locos_tl.sudoku.presets import Shape
from locos_tl.sudoku.puzzles import puzzles_in_range, stream, training_traces
from locos_tl.sudoku.training import orthogonalise

SMALL = "1..4.4....4.4..1"
TINY = {"size": 4, "batch_size": 4, "device": "cpu"}


def units(n):
    rows, columns = {4: (2, 2), 6: (2, 3), 9: (3, 3)}[n]
    return [
        (("r", r), ("c", c), ("b", r // rows, c // columns)) for r in range(n) for c in range(n)
    ]


def options(grid):
    """Each blank cell's candidates."""
    n = isqrt(len(grid))
    of = units(n)
    taken = {(unit, digit) for cell, digit in enumerate(grid) for unit in of[cell]}
    return {
        i: [d for d in range(1, n + 1) if all((u, d) not in taken for u in of[i])]
        for i, x in enumerate(grid)
        if not x
    }


def singles(grid):
    places = {}
    of = units(isqrt(len(grid)))
    for cell, digits in options(grid).items():
        for digit in digits:
            for key in (cell, *((unit, digit) for unit in of[cell])):
                places.setdefault(key, []).append((cell, digit))
    return {only[0] for only in places.values() if len(only) == 1}


def solutions(grid):
    if not (blank := options(grid)):
        return 1
    cell = min(blank, key=lambda i: len(blank[i]))
    return sum(solutions([*grid[:cell], digit, *grid[cell + 1 :]]) for digit in blank[cell])


def digits(text):
    return [int(x) for x in text.replace(".", "0")]


def is_solved(grid, puzzle):
    n = isqrt(len(grid))
    pairs = {
        (unit, digit) for cell, digit in zip(units(n), grid, strict=True) for unit in cell if digit
    }
    return len(pairs) == 3 * n * n and all(
        a in (0, b) for a, b in zip(digits(puzzle), grid, strict=True)
    )


def play(trace, n):
    """Every placement must be legal, and one that follows no push or pop a single."""
    grid = [0] * n * n
    stack = []
    end = trace.index(n**3)
    assert trace[-1] == n**3 + 4
    for place, token in enumerate(trace[:-1]):
        if token < n**3:
            cell = token // n
            digit = token % n + 1
            if place > end and len(trace) < 150:
                assert digit in options(grid)[cell]
                assert n**3 + 2 in trace[:place] or (cell, digit) in singles(grid)
            assert not grid[cell]
            grid[cell] = digit
        elif token == n**3 + 2:
            stack.append(list(grid))
        elif token == n**3 + 3:
            grid = stack.pop()
    return grid


def test_the_papers_vocabulary():
    board = board_of(9)
    assert (
        board.clues_end,
        board.pad,
        board.push,
        board.pop,
        board.success,
        board.d_vocab,
    ) == tuple(range(729, 735))
    assert board.words[81 * 2 + 9 * 7 + 5 - 1] == "r2c7=5"


@pytest.mark.parametrize("backtracking", [False, True])
@pytest.mark.parametrize("size", [4, 6, 9])
def test_puzzles_have_one_solution_and_traces_reach_it(size, backtracking):
    puzzles = sudoku.make_puzzles(6, size=size, clues=(0, 0), backtracking=backtracking)
    assert [solutions(digits(p)) for p in puzzles[: 2 if size == 9 else 6]] == [1] * (
        2 if size == 9 else 6
    )
    traces = sudoku.trace(puzzles)
    assert all(is_solved(play(t, size), p) for t, p in zip(traces, puzzles, strict=True))
    guesses = any(size**3 + 2 in trace for trace in traces)
    assert guesses <= backtracking
    assert guesses or not (backtracking and size == 9)


def test_puzzles_follow_their_seed_and_clue_range():
    puzzles = sudoku.make_puzzles(30, clues=(16, 18))
    assert (
        puzzles
        == sudoku.make_puzzles(30, clues=(16, 18))
        != sudoku.make_puzzles(30, clues=(16, 18), seed=1)
    )
    assert {36 - puzzle.count(".") for puzzle in puzzles} == {16, 17, 18}


def test_every_public_puzzle_replays_to_its_solution(shared_data):
    puzzles = [
        p for path in (shared_data / "sudoku").glob("*.txt") for p in sudoku.read_puzzles(path)
    ]
    assert len(puzzles) == 50 + 95 + 11
    assert all(
        is_solved(play(t, 9), p) for t, p in zip(sudoku.trace(puzzles), puzzles, strict=True)
    )
    with pytest.raises(ValueError, match=r"of 20 traces pass 90 tokens"):
        sudoku.trace(puzzles[::8], max_tokens=90)


def test_training_traces_are_whole_and_overlong_ones_are_counted():
    board = board_of(9)
    puzzles = partial(puzzles_in_range, clues=(17, 17), backtracking=True)
    traces, dropped = training_traces(board, 40, puzzles, stream(0), max_tokens=90, slips=None)
    assert (traces.shape, dropped > 0) == ((40, 90), True)
    assert all(is_solved(play(t[t != board.pad].tolist(), 9), "." * 81) for t in traces[:8])


@pytest.mark.parametrize(
    "text",
    [
        f"\ufeff# mine\r\n\r\n{SMALL.replace('.', '0')}  # easy\r\n",
        "Grid 01\n1 . | . 4\n. 4 | . .\n----+----\n. . | 4 .\n4 . | . 1\n",
        f'quizzes,solutions\n"{SMALL}",x\n',
        "1,,,4\n,4,,\n,,4,\n4,,,1\n",
    ],
)
def test_puzzle_files(tmp_path, text):
    (tmp_path / "p").write_bytes(text.encode())
    assert sudoku.read_puzzles(tmp_path / "p") == [SMALL]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (SMALL[1:], "line 2 has 15 cells"),
        ("x" + SMALL[1:], "line 2 holds 'x'"),
        ("5" + SMALL[1:], "line 2 holds a 5"),
        ("1....1" + "." * 10, "line 2 has the digit 1 twice in box 0"),
        ("12....3...4.....", "line 2 has no solution"),
        ("." * 36, "line 2 is 6×6, where 4×4 is needed"),
        ("1..4\n....", "line 2 starts a grid that ends after 2"),
    ],
)
def test_bad_puzzles(tmp_path, line, message):
    (tmp_path / "p").write_text(f"{SMALL}\n{line}\n")
    with pytest.raises(ValueError, match=message):
        sudoku.read_puzzles(tmp_path / "p")


def test_orthogonalise():
    x = torch.randn(9, 5, generator=stream(0))
    U, _, Vt = torch.linalg.svd(x, full_matrices=False)
    torch.testing.assert_close(U.T @ orthogonalise(x) @ Vt.T, torch.eye(5), atol=0.35, rtol=0)


def test_steps_lower_the_loss():
    recipe = presets.recipe_for("small", 4, 100, 8, 0)
    board = board_of(4)
    model = recipe.untrained()
    (traces, _) = training.round_of_traces(recipe, board, 8, stream(0))
    optimisers = training.make_optimisers(recipe, model)
    losses = [training.take_step(recipe, board, model, optimisers, traces, i) for i in range(15)]
    assert losses[-1] < losses[0] / 2


def test_training_resumes_exactly(tmp_path, monkeypatch):
    monkeypatch.setattr(training, "ROUND", 4)
    step = training.take_step
    model = sudoku.train(tmp_path / "a", steps=12, **TINY)
    assert pd.read_csv(tmp_path / "a/losses.csv")["step"].tolist() == [4, 8, 12]
    assert len(sudoku.solve(model, SMALL)[0]) == 16

    def interrupted(*arguments):
        if arguments[-1] == 6:
            raise KeyboardInterrupt
        return step(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(training, "take_step", interrupted)
        sudoku.train(tmp_path / "b", steps=12, **TINY)
    with pytest.raises(ValueError, match="seed: 0 there, 1 now"):
        sudoku.train(tmp_path / "b", steps=12, seed=1, **TINY)
    sudoku.train(tmp_path / "b", steps=12, **TINY)
    torch.testing.assert_close(
        *(load_file(tmp_path / x / "model.safetensors") for x in "ab"), atol=0, rtol=0
    )


def test_the_paper_preset_takes_steps(tmp_path):
    model = sudoku.train(tmp_path, preset="paper", steps=2, batch_size=2, device="cpu")
    cfg = model.cfg
    assert (cfg.n_layers, cfg.n_heads, cfg.d_model, cfg.d_mlp, cfg.d_vocab) == (
        8,
        8,
        576,
        3456,
        734,
    )
    assert 3 < pd.read_csv(tmp_path / "losses.csv")["loss"][0] < 10
    shutil.rmtree(tmp_path)


def test_version_1_checkpoint_resumes(tmp_path, monkeypatch):
    monkeypatch.setitem(
        presets.PRESETS,
        "small",
        replace(presets.PRESETS["small"], shape=Shape(1, 1, 4, 4, 48, False, 0.3)),
    )
    monkeypatch.setattr(training, "take_step", lambda *_: pytest.fail("trained again"))
    shutil.copy(
        SAMPLES / "sudoku_checkpoint_v1.safetensors",
        tmp_path / "checkpoint.safetensors",
    )
    assert sudoku.train(tmp_path, steps=2, **TINY).cfg.d_model == 4
    config = json.loads((tmp_path / "config.json").read_text())
    config["sudoku"]["version"] = 2
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="format version 2"):
        sudoku.load_model(tmp_path)
