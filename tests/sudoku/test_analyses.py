"""The bundled model, and the analyses."""

from pathlib import Path

import pytest
import torch
from cases import on_batches
from test_puzzles_and_training import digits, is_solved, options

from locos_tl import sudoku
from locos_tl.sudoku.board import board_of
from locos_tl.sudoku.sample import sample

BOARD = board_of(6)


@pytest.fixture(scope="module")
def model():
    return sudoku.load_model(device="cpu")


def test_the_bundled_model_solves_unseen_puzzles(model):
    puzzles = sudoku.make_puzzles(300, seed=123)
    grids = sudoku.solve(model, puzzles)
    solved = [is_solved(digits(grid), puzzle) for grid, puzzle in zip(grids, puzzles, strict=True)]
    assert sum(solved) >= 0.95 * 300
    assert sudoku.evaluate(model, puzzles[:60]).puzzles["solved"].tolist() == solved[:60]
    assert (Path(sudoku.__file__).parent / "small" / "model.safetensors").stat().st_size <= 6e6


def test_nothing_but_the_model_is_behind_solve(model):
    def stubborn(logits, hook):
        return logits + 1e4 * (torch.arange(221) == 5)

    [puzzle] = sudoku.make_puzzles(1)
    with model.hooks([("unembed.hook_out", stubborn)]):
        assert sudoku.solve(model, puzzle) == ["6" + puzzle[1:]]
    with pytest.raises(ValueError, match="Puzzle 2 is 9×9, where 6×6 is needed"):
        sudoku.solve(model, [puzzle, "." * 81])


def test_probes_and_patching_beat_their_controls(model):
    probes = sudoku.probe_board(model, n=120)
    best = probes.to_frame().groupby(["model", "kind"])["exact_match"].max()
    assert best["trained", "unit"] >= 0.99 > 0.5 > best["untrained", "unit"]
    assert probes.across_layers().iloc[1, 1] == probes.to_frame()["exact_match"][1]
    assert probes.across_positions()["exact_match"][0] == pytest.approx(
        best["trained", "unit"], abs=2e-3
    )
    change = (
        sudoku.patch_units(model, probes, n=20)
        .to_frame()
        .query(f"layer == {probes.layer}")["change"]
    )
    assert change.iloc[0] < -5 < -1 < change.iloc[1:].min()


def test_a_planted_head_is_found(model):
    data = sample(model, 20, "heads", 0)
    in_row_2 = (data.traces // 36 == 2)[:, None, :]

    def watch(scores, hook):
        if scores.shape[::2] == data.traces.shape:
            scores[:, 1] = scores[:, 1].clamp(max=0) + 50 * in_row_2
        return scores

    with model.hooks([on_batches("blocks.2.attn.hook_attn_scores", watch)]):
        roles = sudoku.analyse_heads(model, n=20)
    assert roles.scores().top(1) == [(2, 1)]
    assert roles.to_frame().iloc[7][["unit", "focus"]].tolist() == [
        "row 2",
        pytest.approx(6, abs=0.3),
    ]


def test_the_lens_ends_at_the_models_own_logits(model):
    data = sample(model, 10, "lens", 0)
    leads = []
    margins = []
    for trace, logits in zip(data.traces.tolist(), model(data.traces).detach(), strict=True):
        grid = [0] * 36
        for position, token in enumerate(trace):
            if token < 216:
                grid[token // 6] = token % 6 + 1
            for cell, left in options(grid).items():
                if position >= trace.index(216) and len(left) == 1:
                    own = logits[position, 6 * cell : 6 * cell + 6]
                    leads.append(int(own.argmax()) + 1 == left[0])
                    margins.append(float(own[left[0] - 1] - own.mean()))
    frame = sudoku.logit_lens(model, n=10).to_frame()
    assert frame["first"].iloc[-1] == pytest.approx(sum(leads) / len(leads))
    assert frame["digit"].sum() == pytest.approx(sum(margins) / len(margins), abs=0.1)  # biases


def test_planted_neurons_are_found_and_no_others(model):
    counts = []

    def look(tokens, hook):
        counts.append(BOARD.position(BOARD.placed_after(tokens)).options)

    def plant(x, hook):
        x = x.clamp(-1, 1)
        x[..., 5] = 4.0 * (counts[-1][..., 8] == 1)
        x[..., 6] = 4.0 * (counts[-1][..., 8] >= 1)  # fires for any blank cell
        x[..., 7] = 2.5 * (counts[-1][..., 30] == 1)
        x[..., 9] = (x[..., 9] + 9 * (counts[-1][..., 20] == 1)) / 1000  # faint, and clear
        return x

    with model.hooks(
        [on_batches("embed.hook_in", look), on_batches("blocks.3.mlp.hook_post", plant)]
    ):
        results = [sudoku.find_neurons(model, n=40, margin=m) for m in (3, 2.2)]
    found = [result.to_frame() for result in results]
    assert results[0].best().query("d_prime > 8")["neuron"].tolist() == [5, 9, 7]
    assert found[0][["cell", "neurons", "margin"]].values.tolist() == [["r1c2", [5], 4]]
    assert found[1]["neurons"].tolist() == [[5], [7]]


def test_the_analyses_serve_another_size(command):
    assert command("sudoku train --size 4 --steps 3 --batch-size 2 --out m")[0] == 0
    assert command("sudoku study --model m --n 10 --margin 0.3")[0] == 0
    assert "A 4×4 Sudoku world model" in Path("locos-sudoku/report.html").read_text()


def test_the_solve_command(command):
    first, second = sudoku.make_puzzles(2, clues=(28, 28))
    Path("p.txt").write_text(f"{second}\n")
    status, out, err = command(f"sudoku solve {first} p.txt")
    assert (status, err) == (0, "Solved 2 of 2.\n")
    assert all(is_solved(digits(g), p) for g, p in zip(out.split(), (first, second), strict=True))
