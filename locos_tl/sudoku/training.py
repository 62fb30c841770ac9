"""Training on solver traces: the optimiser, the checkpoint and the loop.

A round's data follows from its number, so a run resumes exactly.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn import Module
from torch.nn.functional import cross_entropy, pad
from torch.optim import Optimizer
from tqdm import tqdm

from locos_tl.errors import InputError, ModelError
from locos_tl.io.files import PathLike, read_tensors, write_csv, write_tensors
from locos_tl.model import Model
from locos_tl.model.loading.load import load
from locos_tl.model.view.devices import best_device
from locos_tl.runs.folder import require_same
from locos_tl.runs.ledger import ranks
from locos_tl.sudoku.board import Board, BoardStates, board_of, states
from locos_tl.sudoku.presets import Recipe, bundled_folder, grow_from, recipe_for, save_model
from locos_tl.sudoku.puzzles import minimal_puzzles, puzzles_in_range, stream, training_traces
from locos_tl.sudoku.solver import teacher_chances

_MOMENTUM = 0.95
_QUINTIC = (3.4445, -4.7750, 2.0315)

_FORMAT = "locos_tl.sudoku_checkpoint"
_VERSION = 1
Log = list[dict[str, float]]  # a row a round: step, loss, dropped

ROUND = 50  # steps from one batch of new puzzles, and one checkpoint, to the next
_CPU_PARTS = 4


def orthogonalise(x: Float[Tensor, "rows columns"]) -> Float[Tensor, "rows columns"]:
    """The same singular vectors, with singular values near 1: five Newton-Schulz steps."""
    if x.shape[0] > x.shape[1]:
        return orthogonalise(x.T).T
    (a, b, c) = _QUINTIC
    x = x / x.norm().clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x


class Muon(torch.optim.Optimizer):
    """The Muon optimiser (Jordan et al., 2024).

    PyTorch's own always works in bfloat16, which takes longer than all the rest of a training step
    on a CPU that has no instructions for it. This one follows `torch.autocast`.
    """

    def __init__(self, matrices: Iterable[Tensor], weight_decay: float) -> None:
        super().__init__(matrices, {"lr": 0.0, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        [group] = self.param_groups
        for weight in group["params"]:
            mean = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
            update = weight.grad.lerp(mean.lerp_(weight.grad, 1 - _MOMENTUM), _MOMENTUM)
            widening = max(1, weight.shape[1] / weight.shape[0]) ** 0.5
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.sub_(orthogonalise(update), alpha=group["lr"] * widening)


def save_checkpoint(
    path: Path, recipe: Recipe, model: Module, optimisers: Sequence[Optimizer], log: Log
) -> None:
    tensors = {f"model/{name}": x for name, x in model.state_dict().items()}
    for number, optimiser in enumerate(optimisers):
        for index, state in optimiser.state_dict()["state"].items():
            tensors |= {f"{number}/{index}/{name}": x for name, x in state.items()}
    write_tensors(path, _FORMAT, _VERSION, tensors, {"recipe": asdict(recipe), "log": log})


def restore(path: Path, recipe: Recipe, model: Module, optimisers: Sequence[Optimizer]) -> Log:
    """Load the checkpoint into the model and the optimisers, if there is one."""
    if not path.exists():
        return []
    named, notes = read_tensors(path, _FORMAT, _VERSION)
    tensors = {tuple(name.split("/")): x for name, x in named.items()}
    stored = {"cooling": Recipe.cooling} | notes["recipe"]  # an older checkpoint has none
    require_same(path.parent, stored, asdict(recipe))
    model.load_state_dict({key[1]: x for key, x in tensors.items() if key[0] == "model"})
    for number, optimiser in enumerate(optimisers):
        state: dict[int, dict[str, Any]] = {}
        for key, x in tensors.items():
            if key[0] == str(number):
                state.setdefault(int(key[1]), {})[key[2]] = x
        optimiser.load_state_dict(optimiser.state_dict() | {"state": state})
    return notes["log"]


@torch.inference_mode(False)  # the user may have turned it on
def train(
    out: PathLike,
    *,
    preset: str = "small",
    size: int | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    device: str | None = None,
    progress: bool = True,
) -> Model:
    """Train in the folder `out`, or resume there, and return the TransformerLens model.

    Args:
        preset: "small" (6×6, singles only) or "search" (6×6 with backtracking), which give the
            bundled models on a CPU; or "paper" (9×9 with backtracking, for a GPU).
        size: 4, 6 or 9. With `steps` and `batch_size`, it overrides the preset's.

    Under `accelerate launch` or `torchrun`, the processes share each batch.
    """
    recipe = recipe_for(preset, size, steps, batch_size, seed)
    out = Path(out).expanduser()
    checkpoint = out / "checkpoint.safetensors"
    group = ranks()
    rank = group.process_index if group else 0
    world = group.num_processes if group else 1
    if not checkpoint.exists() and any((out / x).exists() for x in ("config.json", "losses.csv")):
        raise InputError(
            f"{out} holds a model with no checkpoint to resume: choose another folder."
        )
    if recipe.batch_size % world:
        raise InputError(f"{world} processes cannot share a batch of {recipe.batch_size} evenly.")
    board = board_of(recipe.size, group.device if group else best_device(device))
    model = recipe.untrained()
    if recipe.grown_from:
        grow_from(model, bundled_folder(recipe.grown_from))
    if board.device.type == "cpu":  # where the fused kernel's backward pass is slow on short traces
        model.set_attn_implementation("eager")
    shared = model.to(board.device)
    optimisers = make_optimisers(recipe, model)
    log = restore(checkpoint, recipe, model, optimisers)
    if group:
        from accelerate import Accelerator

        shared = Accelerator(cpu=board.device.type == "cpu").prepare_model(model)

    done = min(len(log) * ROUND, recipe.steps)
    mine = recipe.batch_size // world
    options = {} if progress and not rank else {"disable": True}
    with tqdm(desc="training", total=recipe.steps, initial=done, leave=False, **options) as bar:
        for start in range(done, recipe.steps, ROUND):
            numbers = range(start, min(start + ROUND, recipe.steps))
            source = stream("training", recipe.seed, start, rank)
            traces, dropped = round_of_traces(recipe, board, len(numbers) * mine, source)
            total = 0.0
            for number, batch in zip(numbers, traces.split(mine), strict=True):
                total += take_step(recipe, board, shared, optimisers, batch, number)
                bar.update()
            log.append({"step": numbers.stop, "loss": total / len(numbers), "dropped": dropped})
            bar.set_postfix(loss=log[-1]["loss"])
            if not rank:
                save_checkpoint(checkpoint, recipe, model, optimisers, log)
    if not rank:
        write_csv(out / "losses.csv", pd.DataFrame(log))
        save_model(model, board.words, board.words[board.pad], out)
    if group:
        group.wait_for_everyone()
    return load(out, device=board.device)


def round_of_traces(
    recipe: Recipe, board: Board, count: int, source: torch.Generator
) -> tuple[Int[Tensor, "batch pos"], int]:
    in_range = partial(puzzles_in_range, clues=recipe.clues, backtracking=recipe.backtracking)
    return training_traces(
        board,
        count,
        in_range if recipe.slips is None else minimal_puzzles,
        source,
        max_tokens=recipe.shape.n_ctx,
        slips=recipe.slips,
    )


def make_optimisers(recipe: Recipe, model: torch.nn.Module) -> list[torch.optim.Optimizer]:
    weights = {name: x for name, x in model.named_parameters() if x.requires_grad}
    matrices = [x for name, x in weights.items() if x.ndim == 2 and ".h." in name]
    rest = [x for x in weights.values() if not any(x is matrix for matrix in matrices)]
    kind = torch.optim.AdamW if recipe.follows_paper else Muon
    return [
        kind(matrices, weight_decay=recipe.weight_decay),
        torch.optim.AdamW(rest, weight_decay=0),
    ]


def take_step(
    recipe: Recipe,
    board: Board,
    model: torch.nn.Module,
    optimisers: list[torch.optim.Optimizer],
    traces: Int[Tensor, "batch pos"],
    number: int,
) -> float:
    """One update. Returns the loss."""
    n_counted = int(_counted(board, traces).sum())
    loss = 0.0
    for part in _parts_by_length(board, traces):
        with torch.enable_grad():
            with _precision(board.device):
                logits = model(part[:, :-1], use_cache=False).logits
            share = _summed_loss(recipe, board, logits, part) / n_counted
            share.backward()
        loss += share.item()
    if not math.isfinite(loss):
        raise ModelError(f"The loss is not finite at step {number}: try another seed.")
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    for optimiser in optimisers:
        optimiser.param_groups[0]["lr"] = recipe.rate(number)
        with _precision(board.device):
            optimiser.step()
        optimiser.zero_grad()
    return loss


def _precision(device: torch.device) -> torch.autocast:
    """A block with products in bfloat16, where the hardware has instructions for them."""
    if device.type == "cuda":
        return torch.autocast("cuda", torch.bfloat16, enabled=torch.cuda.is_bf16_supported())
    can_say = hasattr(torch.cpu, "get_capabilities")  # an older PyTorch cannot
    is_fast = can_say and torch.cpu.get_capabilities().get("avx512_bf16", False)
    return torch.autocast("cpu", torch.bfloat16, enabled=is_fast)


def _parts_by_length(
    board: Board, traces: Int[Tensor, "batch pos"]
) -> Iterator[Int[Tensor, "part shorter"]]:
    """The batch in parts of similar length, so that a CPU computes little padding."""
    lengths, order = (traces != board.pad).sum(-1).sort(stable=True)
    n_parts = _CPU_PARTS if board.device.type == "cpu" else 1
    for rows, their_lengths in zip(order.chunk(n_parts), lengths.chunk(n_parts), strict=True):
        yield traces[rows, : int(their_lengths.max())]


def _counted(board: Board, traces: Int[Tensor, "batch pos"]) -> Bool[Tensor, "batch pos-1"]:
    """The positions after which the solver writes a token."""
    past_the_clues = (traces[:, :-1] == board.clues_end).cumsum(-1) > 0
    return past_the_clues & (traces[:, 1:] != board.pad)


def _summed_loss(
    recipe: Recipe,
    board: Board,
    logits: Float[Tensor, "batch pos-1 d_vocab"],
    traces: Int[Tensor, "batch pos"],
) -> Float[Tensor, ""]:
    counted = _counted(board, traces)
    predicted = logits[counted].float()
    if recipe.follows_paper:
        return cross_entropy(predicted, traces[:, 1:][counted], reduction="sum")
    state = states(board, traces[:, :-1]).at(counted)
    targets = _singles(board, state) if recipe.slips is None else teacher_chances(board, state)
    return cross_entropy(predicted, targets, reduction="sum") - torch.special.entr(targets).sum()


def _singles(board: Board, state: BoardStates) -> Float[Tensor, "state d_vocab"]:
    """The target in which every single is equally likely, or else `success`."""
    position = board.position(state.placed)
    moves = pad(position.singles, (0, board.d_vocab - board.n_placements))
    moves[:, board.success] = position.solved
    return moves / moves.sum(-1, keepdim=True)
