"""How the model finds a naked single, a cell with one candidate left: a logit lens shows which
component decides its digit, and `find_neurons` looks for neurons that detect it.
"""

from numbers import Real

import pandas as pd
import torch
from jaxtyping import Float
from plotly.graph_objects import Figure
from torch import Tensor

from locos_tl.circuits import ablate_neurons, selectivity
from locos_tl.errors import InputError, counted
from locos_tl.io.display import Result, Summary
from locos_tl.maths.statistics import share_interval
from locos_tl.model import Model
from locos_tl.model.checking.self_check import checked_view
from locos_tl.model.view.undo import borrows_model
from locos_tl.plots import figures
from locos_tl.plots.boards import boards
from locos_tl.sudoku.board import Board
from locos_tl.sudoku.sample import FINAL_SCALE, naked_singles, placement_directions, sample

_COLUMNS = "cell neurons margin logits_cell logits_elsewhere drop_cell drop_elsewhere"
_BEST = "cell neuron d_prime drop_cell drop_elsewhere"


class Lens(Result):
    """The logit lens and direct attribution over every naked single on the way to a solution."""

    def __init__(
        self, board: Board, frame: pd.DataFrame, by_cell: Float[Tensor, "component cell"]
    ) -> None:
        self._board = board
        self._frame = frame
        self._by_cell = by_cell

    def to_frame(self) -> pd.DataFrame:
        """A table with a row for each component, in order. `first, low, high`: how often the right
        digit leads its cell once that component has written. `digit` and `cell`: what the component
        adds to that digit's logit over the cell's mean, and to the cell's mean over the board's.
        """
        return self._frame.copy()

    def plot(self) -> Figure:
        """A figure of how often the right digit leads, component by component."""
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
        """Boards of how often it leads: after the first attention, and around the last MLP."""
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


class Neurons(Result):
    """Naked-single neurons, and what ablating them does.

    Attributes:
        margins: By how much each neuron's mean with one candidate left in a cell beats its mean
            with any other number, a filled cell's none included.
    """

    def __init__(
        self,
        board: Board,
        margins: Float[Tensor, "cell neuron"],
        margin: float,
        frame: pd.DataFrame,
        best: pd.DataFrame,
    ) -> None:
        self._board = board
        self.margins = margins
        self._margin = margin
        self._frame = frame
        self._best = best

    def to_frame(self) -> pd.DataFrame:
        """A table with a row for each cell that has such `neurons`, with their best `margin`.

        `logits_cell` and `logits_elsewhere`: what they add, when the cell is a naked single, to
        its placements and to the others. `drop_cell` and `drop_elsewhere`: the probability that a
        naked single loses, there and in other cells, when they are mean-ablated on other puzzles.
        """
        return self._frame.copy()

    def best(self) -> pd.DataFrame:
        """A table of `cell, neuron, d_prime, drop_cell, drop_elsewhere`: each cell's most selective
        neuron.

        d′ is the margin in standard deviations, so it does not depend on the scale of the
        activations: 1 is an AUROC of about 0.76, and 3 of 0.98. The neuron is chosen on some
        puzzles, and measured and ablated on others.
        """
        return self._best.copy()

    def plot_best(self) -> Figure:
        """A board with the d′ of each cell's most selective neuron."""
        d_primes = self._best.set_index("cell")["d_prime"].reindex(self._board.cell_names)
        title = "The most selective naked-single neuron of each cell"
        top = max(3, d_primes.max())
        return boards({"": d_primes.to_numpy()}, self._board.box, title, "d′", top=top)

    def reading(self) -> list[str]:
        """A sentence on the neurons' d′."""
        if not len(self._best):
            return []
        best = self._best
        return [
            f"Each cell's most selective neuron has a median d′ of {best['d_prime'].median():.2f} "
            f"({best['d_prime'].min():.2f} to {best['d_prime'].max():.2f}). Ablating it costs a "
            f"naked single {best['drop_cell'].mean():.3f} of probability in that cell, and "
            f"{best['drop_elsewhere'].mean():.3f} elsewhere."
        ]

    def plot(self) -> Figure:
        """A board with each cell's best margin."""
        best = self.margins.nan_to_num(-torch.inf).amax(-1).nan_to_num(neginf=torch.nan)
        title = f"The best naked-single neuron of each cell (the bar is {self._margin:g})"
        return boards(
            {"": best.numpy()},
            self._board.box,
            title,
            "margin",
            top=max(self._margin, float(best.nan_to_num().max())),
        )

    def _summary(self) -> Summary:
        count = int((self.margins > self._margin).any(0).sum())
        if not count:
            best = float(self.margins.nan_to_num().max())
            title = (
                f"No naked-single neuron clears a margin of {self._margin:g}: the best has "
                f"{best:.2f}."
            )
            return Summary(title, pd.DataFrame(), self.reading())
        title = (
            f"{counted(count, 'naked-single neuron')} above a margin of {self._margin:g}, for "
            f"{len(self._frame)} of {self._board.n_cells} cells. Means over those cells:"
        )
        return Summary(title, self._frame[_COLUMNS.split()[2:]].mean().to_frame().T, self.reading())


@borrows_model
def find_neurons(model: Model, *, margin: float = 3.0, n: int = 1000, seed: int = 0) -> Neurons:
    """Find naked-single neurons on n puzzles, and ablate each cell's on n/4 others."""
    if not isinstance(margin, Real) or not margin >= 0:
        raise InputError(f"margin must be a number of at least 0, not {margin!r}.")
    view = checked_view(model)
    data = sample(model, n, "neurons", seed)
    board = data.board
    others = sample(model, max(10, n // 4), "neuron ablation", seed)
    name = f"blocks.{view.n_layers - 1}.mlp.hook_post"
    W_out = model.blocks[-1].mlp.W_out.detach()
    seen = data.read(model, [name, FINAL_SCALE], data.solving)
    counts, _ = naked_singles(board, data.placed(data.solving))
    margins = selectivity(seen[name], counts, 1)
    means = seen[name].mean(0)
    writes = W_out.float().cpu() @ placement_directions(view, board).T
    other_counts, singles = naked_singles(board, others.placed(others.solving))
    before = others.chances(model)
    cell_of = torch.arange(board.n_placements) // board.size

    def drops(cell: int, neurons: list[int]) -> dict[str, float]:
        drop = before - others.chances(model, ablate_neurons(name, neurons, means))
        return {
            "drop_cell": float(drop[singles & (cell_of == cell)].mean()),
            "drop_elsewhere": float(drop[singles & (cell_of != cell)].mean()),
        }

    d_primes = selectivity(seen[name], counts, 1, standardise=True)
    other_activations = others.read(model, [name], others.solving)[name]
    held_out = selectivity(other_activations, other_counts, 1, standardise=True)
    best = []
    for cell in d_primes.isfinite().any(-1).nonzero()[:, 0].tolist():
        neuron = int(d_primes[cell].nan_to_num(-torch.inf).argmax())
        row = {"cell": board.cell_names[cell], "neuron": neuron}
        best.append(row | {"d_prime": float(held_out[cell, neuron])} | drops(cell, [neuron]))

    rows = []
    for cell in (margins > margin).any(-1).nonzero()[:, 0].tolist():
        neurons = (margins[cell] > margin).nonzero()[:, 0].tolist()
        inside = cell_of == cell
        single = counts[:, cell] == 1
        above_the_mean = (seen[name][single] - means) / seen[FINAL_SCALE][single]
        logits = above_the_mean.mean(0)[neurons] @ writes[neurons]
        rows.append(
            {
                "cell": board.cell_names[cell],
                "neurons": neurons,
                "margin": float(margins[cell, neurons].max()),
                "logits_cell": float(logits[inside].mean()),
                "logits_elsewhere": float(logits[~inside].mean()),
                **drops(cell, neurons),
            }
        )
    frame = pd.DataFrame(rows, columns=_COLUMNS.split())
    return Neurons(board, margins, margin, frame, pd.DataFrame(best, columns=_BEST.split()))
