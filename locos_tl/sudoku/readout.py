"""From the residual stream to the placements' logits."""

import torch
from jaxtyping import Float
from torch import Tensor

from locos_tl.maths.contribution import through_norm
from locos_tl.model.view.model_view import ModelView
from locos_tl.sudoku.board import Board

FINAL_SCALE = "ln_final.hook_scale"


def residual(layer: int) -> str:
    return f"blocks.{layer}.hook_resid_post"


def placement_directions(view: ModelView, board: Board) -> Float[Tensor, "placement d_model"]:
    """What each placement's logit reads before the final norm, at a scale of 1."""
    u = view.unembedding(torch.arange(board.n_placements))
    norm = view.wiring.final_norm
    if norm is not None:
        u = through_norm(u, view.gain(norm), u.new_ones(1), norm.centres)
    return u.cpu()


def naked_singles(board: Board, placed: Tensor) -> tuple[Tensor, Tensor]:
    """Each cell's number of candidates, and which placements are a cell's only one."""
    position = board.position(placed)
    counts = position.options[:, : board.n_cells].long()
    return counts, position.candidates & (counts == 1).repeat_interleave(board.size, dim=1)
