"""A transformer that solves Sudoku, and the board that it keeps in mind."""

from locos_tl.sudoku.heads import analyse_heads
from locos_tl.sudoku.naked_singles import find_neurons, logit_lens
from locos_tl.sudoku.patching import patch_units
from locos_tl.sudoku.probes import probe_board
from locos_tl.sudoku.puzzles import make_puzzles, read_puzzles, trace
from locos_tl.sudoku.solving import evaluate, load_model, solve
from locos_tl.sudoku.training import train

__all__ = [
    "analyse_heads",
    "evaluate",
    "find_neurons",
    "load_model",
    "logit_lens",
    "make_puzzles",
    "patch_units",
    "probe_board",
    "read_puzzles",
    "solve",
    "trace",
    "train",
]
