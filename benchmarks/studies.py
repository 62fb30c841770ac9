"""Contenders in transport, Sudoku and reading files."""

import atexit
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import pandas as pd
import torch
from common import MODEL, Timed

import locos_tl as lt
from locos_tl.maths.spectra import transport_operator
from locos_tl.sudoku import training
from locos_tl.sudoku.board import board_of
from locos_tl.sudoku.presets import PRESETS
from locos_tl.sudoku.puzzles import stream

_BATCH = {"small": 96, "search": 96, "paper": 16}


def _on_patterns(work: Callable[[torch.Tensor], object]) -> Timed:
    """Every head's pattern on 512 tokens of prose, captured before the clock starts."""
    model = lt.load(MODEL, device="cpu")
    tokens = model.to_tokens(lt.make_trials(model, n=1, lengths=[600])[0].prompt)[:, :512]
    names = [f"blocks.{layer}.attn.hook_pattern" for layer in range(model.cfg.n_layers)]
    seen = lt.circuits.record(model, tokens, names)
    patterns = torch.cat([seen[name][0] for name in names])

    def run(trials: lt.Trials) -> None:
        is_warm_up = len(trials[0].prompt) < 1000
        work(patterns[:2] if is_warm_up else patterns)

    return run


def svd() -> Timed:
    return _on_patterns(lambda A: [torch.linalg.svd(M) for M in transport_operator(A)])


def transport() -> Timed:
    return _on_patterns(lt.transport.measure)


def sudoku_step(preset: str) -> Timed:
    recipe = PRESETS[preset]
    board = board_of(recipe.size)
    model = recipe.untrained()
    traces, _ = training.round_of_traces(recipe, board, _BATCH[preset], stream(0))
    optimisers = training.make_optimisers(recipe, model)
    return lambda _: training.take_step(recipe, board, model, optimisers, traces, 0)


def sudoku_traces(preset: str) -> Timed:
    """For one round of steps."""
    recipe = PRESETS[preset]
    count = training.ROUND * _BATCH[preset]
    return lambda _: training.round_of_traces(recipe, board_of(recipe.size), count, stream(0))


def reading(count: int) -> Timed:
    """`count` rows of CSV with prompts of 96 tokens."""
    path = Path(tempfile.mkdtemp(), "trials.csv")
    atexit.register(shutil.rmtree, path.parent)
    needles = [f"Code {i} is red." for i in range(count)]
    rows = [(f"{'The road was quiet. ' * 18}{needle} It is", needle, "red") for needle in needles]
    pd.DataFrame(rows, columns=["prompt", "needle", "answer"]).to_csv(path, index=False)
    return lambda _: lt.read_trials(path)
