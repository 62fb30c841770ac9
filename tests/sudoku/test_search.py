"""Backtracking: the targets against a plain stack, and the bundled model that learnt them."""

from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
from cases import on_batches, open_report
from test_puzzles_and_training import digits, is_solved, options, singles, solutions, units

from locos_tl import sudoku
from locos_tl.sudoku import presets, probes, solver, training
from locos_tl.sudoku.board import board_of, states
from locos_tl.sudoku.presets import grow_from
from locos_tl.sudoku.puzzles import stream

BOARD = board_of(6)


@pytest.fixture(scope="module")
def hard():
    return sudoku.make_puzzles(100, needs_guess=True, seed=123)


@pytest.fixture(scope="module")
def model():
    return sudoku.load_model("search", device="cpu")


def plain_weights(grid, is_saved, failures):
    """The teacher's moves, each with its weight."""
    in_units = Counter((unit, d) for d, cell in zip(grid, units(6), strict=True) for unit in cell)
    if any(digit and count > 1 for (_, digit), count in in_units.items()):
        return {BOARD.pop: 1}
    if all(grid):
        return {BOARD.success: 1}
    if failures and not is_saved:
        return {BOARD.push: 1}
    left = {cell: [6 * cell + d - 1 for d in ds] for cell, ds in options(grid).items()}
    of = units(6)
    places = {(unit, d): [] for cell in of for unit in cell for d in range(6)}
    for cell, digit in enumerate(grid):
        for unit in of[cell]:
            places.pop((unit, digit - 1), None)
    for cell, tokens in left.items():
        for unit in of[cell]:
            for token in tokens:
                places[unit, token % 6].append(token)
    ways = [*left.values(), *places.values()]
    forced = {tokens[0]: 1 for tokens in ways if len(tokens) == 1}
    if not is_saved:
        return forced | {BOARD.push: 1}
    if not all(ways):
        return forced | {BOARD.pop: 2}
    if forced:
        return forced
    fewest = min(map(len, left.values()))
    promise = {
        token: sum(failures[token // 6 * 6 + d] for d in range(6)) - 2 * failures[token]
        for tokens in left.values()
        if len(tokens) == fewest
        for token in tokens
    }
    return {token: 1 for token in promise if promise[token] == max(promise.values())}


def test_the_targets_follow_a_plain_stack():
    traces, _ = training.round_of_traces(presets.PRESETS["search"], BOARD, 600, stream(0))
    traces = traces[(traces == BOARD.pop).sum(-1).topk(12).indices]
    state = states(BOARD, traces).at(torch.ones_like(traces, dtype=torch.bool))
    targets = solver.teacher_chances(BOARD, state).unflatten(0, traces.shape)
    n_slips = n_illegal = 0
    for trace, own in zip(traces.tolist(), targets, strict=True):
        grid, failures, stack = [0] * 36, Counter(), []
        for at, token in enumerate(trace[: trace.index(BOARD.success)]):
            if token < 216:
                n_illegal += token % 6 + 1 not in options(grid)[token // 6]
                grid[token // 6] = token % 6 + 1
            elif token == BOARD.push:
                stack.append(list(grid))
            elif token == BOARD.pop:
                failures.update(6 * c + d - 1 for c, d in enumerate(grid) if d != stack[-1][c])
                grid = stack.pop()
            if at >= trace.index(BOARD.clues_end):
                weights = plain_weights(grid, bool(stack), failures)
                want = {move: x / sum(weights.values()) for move, x in weights.items()}
                got = {move: chance for move, chance in enumerate(own[at].tolist()) if chance}
                assert got == pytest.approx(want)
                if trace[at + 1] not in want:
                    n_slips += 1
                    assert stack, "a slip that no pop can undo"
        assert is_solved(grid, "." * 36)
        assert trace.count(BOARD.pop) >= 2
    assert n_slips > n_illegal > 0


def test_puzzles_that_need_a_guess(hard):
    for puzzle in hard[:5]:
        grid = digits(puzzle)
        assert solutions(grid) == 1
        while moves := singles(grid):
            cell, digit = min(moves)
            grid[cell] = digit
        assert not all(grid)
    with pytest.raises(ValueError, match="needs a guess"):
        sudoku.make_puzzles(3, size=4, needs_guess=True)


def test_a_grown_model_starts_as_the_small_one():
    recipe = presets.PRESETS["search"]
    grown = recipe.untrained().eval()
    grow_from(grown, presets.bundled_folder("small"))
    tokens = torch.tensor(sudoku.trace(sudoku.make_puzzles(2)))
    with torch.no_grad():
        grown.transformer.wpe.weight.zero_()
        want = sudoku.load_model(device="cpu")(tokens)
        torch.testing.assert_close(grown(tokens).logits, want, atol=1e-3, rtol=0)


def test_the_bundled_model_guesses_and_backtracks(model, hard):
    grids = sudoku.solve(model, hard)
    assert sum(is_solved(digits(g), p) for g, p in zip(grids, hard, strict=True)) >= 70

    def no_pop(logits, hook):
        return logits - 1e4 * (torch.arange(221) == BOARD.pop)

    with model.hooks([on_batches("unembed.hook_out", no_pop)]):
        assert sudoku.evaluate(model, hard[:50]).puzzles["solved"].mean() < 0.6
    folder = presets.bundled_folder("search")
    assert sum(path.stat().st_size for path in folder.iterdir()) < 10e6
    assert presets.recipe_of(model.original_model.config.sudoku) == presets.PRESETS["search"]


@pytest.mark.parametrize(("follows_the_stack", "undone"), [(True, [0, 1, 1]), (False, [0, 0, 0])])
def test_a_planted_board_is_read_after_a_pop(model, follows_the_stack, undone):
    boards = []

    def look(tokens, hook):
        placed = states(BOARD, tokens).placed if follows_the_stack else BOARD.placed_after(tokens)
        boards.append(BOARD.position(placed).met[..., 36:])

    def plant(x, hook):
        return torch.cat([boards[-1], x[..., 108:]], dim=-1)

    reader = probes.Reader(model, [SimpleNamespace(predict=lambda x: x[:, :108] > 0)])
    with model.hooks([("embed.hook_in", look), ("blocks.0.hook_resid_post", plant)]):
        found = probes.after_pop(BOARD, {"trained": reader}, 12, 0)
    assert found.to_frame()["undone"].tolist() == undone
    assert found.to_frame()["kept"].tolist() == [1, 1, 1]
    verdict = "A pop restores" if follows_the_stack else "A pop does not restore"
    assert found.reading()[0].startswith(verdict)


def test_probes_that_go_blank_at_a_pop_show_no_restored_board():
    rows = [
        ("trained", moment, 0, gone, gone, gone, 1 - gone)
        for moment, gone in zip(probes.MOMENTS, (0.0, 1.0, 1.0), strict=True)
    ]
    columns = ["model", "moment", "layer", "undone", "low", "high", "kept"]
    first, second = probes.AfterPop(pd.DataFrame(rows, columns=columns), 10).reading()
    assert first.startswith("It is unclear")
    assert "1.00, 0.00 and 0.00 as there" in second


def test_a_folder_of_the_users_comes_before_a_bundled_model(command):
    assert sudoku.load_model("search", device="cpu").cfg.d_vocab == 221
    line = "sudoku train --preset search --size 4 --steps 2 --batch-size 2 --out search"
    assert command(line)[0] == 0
    assert sudoku.load_model("search", device="cpu").cfg.d_vocab == 69
    Path("search/config.json").unlink()
    with pytest.raises(FileNotFoundError):
        sudoku.load_model("search")


@pytest.mark.process
def test_the_study_of_a_model_that_backtracks(page, command):
    assert command("sudoku study --model search --n 10")[0] == 0
    assert open_report(page, "locos-sudoku") == 12
    assert page.locator("li", has_text="of minimal puzzles that need a guess").count() == 1
    assert len(pd.read_csv("locos-sudoku/after_pop.csv")) == 2 * 3 * 6
    solved = pd.read_csv("locos-sudoku/control.csv").iloc[0]
    assert (solved["trained"] >= 0.9, solved["untrained"]) == (True, 0)
