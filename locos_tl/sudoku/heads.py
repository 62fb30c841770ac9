"""Do heads watch one region of the board, and rule out the digits that they see there?"""

from itertools import product
from typing import Any

import pandas as pd
import torch
from einops import einsum
from jaxtyping import Float
from plotly.graph_objects import Figure
from torch import Tensor
from torch.nn.functional import one_hot

from locos_tl.circuits import ablate_neurons, record
from locos_tl.errors import one_of
from locos_tl.heads import Head
from locos_tl.io.display import Result, Summary
from locos_tl.model import Model
from locos_tl.model.checking.self_check import checked_view
from locos_tl.model.view.hook_points import attention_hook
from locos_tl.model.view.model_view import ModelView
from locos_tl.model.view.undo import borrows_model
from locos_tl.plots.boards import boards
from locos_tl.rankings.head_scores import HeadScores
from locos_tl.sudoku.board import Board
from locos_tl.sudoku.sample import FINAL_SCALE, PuzzleSample, placement_directions, sample


class HeadRoles(Result):
    """Where each head looks, what it writes, and what goes wrong without it.

    Attributes:
        attention: Each head's share of attention on every placement token, summing to 1.
    """

    def __init__(
        self, board: Board, attention: Float[Tensor, "layer head placement"], frame: pd.DataFrame
    ) -> None:
        self._board = board
        self.attention = attention
        self._frame = frame

    def to_frame(self) -> pd.DataFrame:
        """A table with a row for each head.

        `unit` is the one it attends to most, and `focus` that unit's share over an even share;
        `digit_focus` is the same for its favourite digit. `same_digit` is what attending to a token
        adds directly to that digit's logits in the token's row, column and box, and `other_digits`
        to the others' there. `illegal_inside` and `illegal_outside` are how much mean-ablating the
        head raises the probability of illegal placements in an average cell of `unit`, and outside.
        """
        return self._frame.copy()

    def scores(self, column: str = "focus") -> HeadScores:
        """One numeric column as `HeadScores`."""
        one_of("column", column, [x for x in self._frame if x not in ("layer", "head", "unit")])
        return HeadScores(
            torch.tensor(self._frame[column].tolist()).reshape(self.attention.shape[:2]),
            method=column,
        )

    def plot(self) -> Figure:
        """A board for each head, with its attention to each cell divided by an even share."""
        board = self._board
        by_cell = self.attention.unflatten(-1, (-1, board.size)).sum(-1) * board.n_cells
        panels = {
            str(Head(*head)): by_cell[head].numpy()
            for head in product(*map(range, by_cell.shape[:2]))
        }
        return boards(panels, board.box, "Where each head attends while solving", "× even")

    def _summary(self) -> Summary:
        table = self._frame.nlargest(12, "focus").sort_index()
        table["head"] = [str(Head(r.layer, r.head)) for r in table.itertuples()]
        note = (
            f"focus is 1 for even attention and {self._board.size} for one unit alone; digit_focus "
            "is the same for the head's favourite digit. same_digit and other_digits are the "
            "logits that it writes to the digit that it sees and to the others, in the same units. "
            "illegal_inside and illegal_outside are how much its ablation raises illegal "
            "placements, inside its unit and outside."
        )
        return Summary(
            "Heads by the unit that they attend to most", table.drop(columns="layer"), [note]
        )


def _observe(view: ModelView, data: PuzzleSample) -> tuple[Tensor, Tensor, Tensor]:
    """Over the positions at which a placement is due: attention by source token, the z that comes
    from each source token (in the final norm's units), and the mean z."""
    board = data.board
    layers = range(view.n_layers)
    names = [attention_hook(i, x) for i in layers for x in ("pattern", "v", "z")]
    attention = torch.zeros(view.n_layers, view.n_heads, board.n_placements)
    carried = torch.zeros(*attention.shape, view.d_head)
    mean = torch.zeros(view.n_layers, view.n_heads, view.d_head)
    for batch in data.batches():
        seen = record(view.model, batch.traces, [*names, FINAL_SCALE])
        due = batch.solving.float()
        token = one_hot(batch.traces, board.d_vocab)[..., : board.n_placements].float()
        for i in layers:
            pattern = seen[attention_hook(i, "pattern")]
            v = seen[attention_hook(i, "v")]
            z = seen[attention_hook(i, "z")]
            received = einsum(pattern, due, "b h q k, b q -> b k h")
            scaled = einsum(pattern, due / seen[FINAL_SCALE][..., 0], "b h q k, b q -> b k h")
            values = scaled[..., None] * v.repeat_interleave(view.n_heads // v.shape[2], dim=2)
            attention[i] += einsum(received, token, "b k h, b k token -> h token")
            carried[i] += einsum(values, token, "b k h d, b k token -> h token d")
            mean[i] += z[batch.solving].sum(0)
    count = data.solving.sum()
    return attention / attention.sum(-1, keepdim=True), carried / count, mean / count


@borrows_model
def analyse_heads(model: Model, *, n: int = 1000, seed: int = 0) -> HeadRoles:
    """Measure each head's attention and writes on n puzzles, and mean-ablate it on n/4 others."""
    view = checked_view(model)
    data = sample(model, n, "heads", seed)
    board = data.board
    others = sample(model, max(10, n // 4), "head ablation", seed)
    attention, carried, means = _observe(view, data)
    cell = torch.arange(board.n_placements) // board.size
    digit = torch.arange(board.n_placements) % board.size
    peers = (board.shared_units > 0)[cell][:, cell] & (cell[:, None] != cell)
    same = digit[:, None] == digit
    directions = placement_directions(view, board)
    illegal = ~board.position(others.placed(others.solving)).candidates

    def illegal_by_cell(hooks: Any) -> Float[Tensor, " cell"]:
        by_placement = (others.chances(model, hooks) * illegal).mean(0)
        return by_placement.unflatten(0, (-1, board.size)).sum(-1)

    before = illegal_by_cell(())
    rows = []
    for layer, head in product(range(view.n_layers), range(view.n_heads)):
        shares = attention[layer, head].unflatten(0, (-1, board.size))
        focus, unit = (board.units.float() @ shares.sum(1) * board.size).max(0)
        logits = carried[layer, head] @ view.W_O(layer)[head].float().cpu() @ directions.T
        logits = (logits - logits.mean(-1, keepdim=True)) * board.n_placements
        ablation = ablate_neurons(attention_hook(layer, "z"), [head], means[layer])
        rise = illegal_by_cell(ablation) - before
        numbers = {
            "focus": focus,
            "digit_focus": shares.sum(0).max() * board.size,
            "same_digit": logits[peers & same].mean(),
            "other_digits": logits[peers & ~same].mean(),
            "illegal_inside": rise[board.units[unit]].mean(),
            "illegal_outside": rise[~board.units[unit]].mean(),
        }
        row = {"layer": layer, "head": head, "unit": board.unit_names[unit]}
        rows.append(row | {name: float(number) for name, number in numbers.items()})
    return HeadRoles(board, attention, pd.DataFrame(rows))
