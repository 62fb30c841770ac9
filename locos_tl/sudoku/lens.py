"""When is a naked single's digit decided, and by which component?"""

import pandas as pd
import torch
from jaxtyping import Float
from plotly.graph_objects import Figure
from torch import Tensor

from locos_tl.io.display import Result, Summary
from locos_tl.maths.statistics import share_interval
from locos_tl.model.checking.self_check import checked_view
from locos_tl.model.view.protocol import Model
from locos_tl.model.view.undo import borrows_model
from locos_tl.plots import figures
from locos_tl.plots.boards import boards
from locos_tl.sudoku.board import Board
from locos_tl.sudoku.readout import FINAL_SCALE, naked_singles, placement_directions
from locos_tl.sudoku.sample import sample


class Lens(Result):
    """The logit lens and direct attribution over every naked single on the way to a solution."""

    def __init__(
        self, board: Board, frame: pd.DataFrame, by_cell: Float[Tensor, "component cell"]
    ) -> None:
        self._board = board
        self._frame = frame
        self._by_cell = by_cell

    def to_frame(self) -> pd.DataFrame:
        """A row a component, in order. `first, low, high`: how often the right digit leads its
        cell once that component has written. `digit` and `cell`: what the component adds to that
        digit's logit over the cell's mean, and to the cell's mean over the board's."""
        return self._frame.copy()

    def plot(self) -> Figure:
        """How often the right digit leads, component by component."""
        rows = self._frame.assign(series="")[["series", "component", "first", "low", "high"]]
        title = "Logit lens on naked singles"
        subtitle = "The line is chance"
        return figures.dots(
            rows,
            title,
            subtitle,
            "share with the right digit first in its cell",
            level=1 / self._board.size,
        )

    def plot_board(self) -> Figure:
        """The same by cell, after the first attention and before and after the last MLP."""
        names = self._frame["component"].tolist()
        panels = {names[i]: self._by_cell[i].numpy() for i in (1, -2, -1)}
        return boards(panels, self._board.box, "Right digit first, by cell", "share", top=1)

    def _summary(self) -> Summary:
        note = (
            "first: the right digit leads its cell after this component. digit, cell: the logits "
            "that it adds to that digit within the cell, and to the cell within the board."
        )
        return Summary("Naked singles, component by component", self._frame, [note])


@borrows_model
def logit_lens(model: Model, *, n: int = 1000, seed: int = 0) -> Lens:
    """Read the residual stream through the final norm and W_U after each attention and MLP."""
    view = checked_view(model)
    data = sample(model, n, "lens", seed)
    board = data.board
    directions = placement_directions(view, data.board)
    hooks = {"embedding": "blocks.0.hook_resid_pre"}
    for i in range(view.n_layers):
        hooks |= {
            f"attention {i}": f"blocks.{i}.hook_attn_out",
            f"MLP {i}": f"blocks.{i}.hook_mlp_out",
        }
    W_U = model.unembed.W_U.detach()[:, : board.n_placements].float().cpu()
    b_U = model.unembed.b_U.detach()[: board.n_placements].float().cpu()
    by_cell_and_digit = (-1, board.size)
    leads = []
    added = []
    cells = []
    puzzles = []
    for number, batch in enumerate(data.batches()):
        seen = batch.read(model, [*hooks.values(), FINAL_SCALE], batch.solving)
        _, singles = naked_singles(board, batch.placed(batch.solving))
        state, token = singles.nonzero().T
        cell = token // board.size
        digit = token % board.size
        writes = torch.stack([seen[name] for name in hooks.values()])
        with view.hooks_set_aside(), view.inference():
            lens = view.normed(view.wiring.final_norm, writes.cumsum(0)) @ W_U + b_U
        leads.append(lens.unflatten(-1, by_cell_and_digit)[:, state, cell].argmax(-1) == digit)

        parts = (writes / seen[FINAL_SCALE] @ directions.T).unflatten(-1, by_cell_and_digit)
        own_cell = parts[:, state, cell]
        to_the_digit = own_cell[:, torch.arange(len(token)), digit] - own_cell.mean(-1)
        to_the_cell = own_cell.mean(-1) - parts.mean((2, 3))[:, state]
        added.append(torch.stack([to_the_digit, to_the_cell]))
        cells.append(cell)
        puzzles.append(batch.solving.nonzero()[state, 0] + number * n)
    first = torch.cat(leads, dim=1).T.float()
    by_puzzle, counts = _means(first, torch.cat(puzzles).unique(return_inverse=True)[1])
    low, high = share_interval(by_puzzle, seed, weights=counts).tolist()
    on_digit, on_cell = torch.cat(added, dim=2).mean(2).tolist()
    frame = pd.DataFrame(
        {
            "component": list(hooks),
            "first": first.mean(0).tolist(),
            "low": low,
            "high": high,
            "digit": on_digit,
            "cell": on_cell,
        }
    )
    return Lens(board, frame, _means(first, torch.cat(cells), board.n_cells)[0].T)


def _means(x: Float[Tensor, "item column"], groups: Tensor, size: int = 0) -> tuple[Tensor, Tensor]:
    counts = groups.bincount(minlength=size)
    return x.new_zeros(len(counts), x.shape[1]).index_add(0, groups, x) / counts[:, None], counts
