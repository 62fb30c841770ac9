"""Train on solver traces. A round's data follows from its number, so a run resumes exactly."""

from contextlib import nullcontext
from pathlib import Path

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import cross_entropy, pad
from tqdm.auto import tqdm

from locos_tl.errors import InputError, ModelError
from locos_tl.io.files import PathLike, write_csv
from locos_tl.model.loading import best_device, load
from locos_tl.model.protocol import Model
from locos_tl.model.scratch import save_model
from locos_tl.runs.ranks import ranks
from locos_tl.sudoku.board import Board, board_of
from locos_tl.sudoku.checkpoint import restore, save_checkpoint
from locos_tl.sudoku.generator import stream, training_traces
from locos_tl.sudoku.muon import Muon
from locos_tl.sudoku.presets import Recipe, recipe_for

ROUND = 50  # steps from one batch of new puzzles, and one checkpoint, to the next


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
        preset: "small" (6×6, for a CPU) or "paper" (9×9 with backtracking, for a GPU).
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
    model = recipe.untrained().to(board.device)
    shared = model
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
    limit = recipe.shape.n_ctx
    return training_traces(board, count, recipe.clues, recipe.backtracking, limit, source)


def make_optimisers(recipe: Recipe, model: torch.nn.Module) -> list[torch.optim.Optimizer]:
    weights = {name: x for name, x in model.named_parameters() if x.requires_grad}
    matrices = [x for name, x in weights.items() if x.ndim == 2 and ".h." in name]
    rest = [x for x in weights.values() if not any(x is matrix for matrix in matrices)]
    kind = torch.optim.AdamW if recipe.backtracking else Muon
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
    """One update. Returns the loss above the least that any model could have on soft targets."""
    traces = traces[:, : int((traces != board.pad).sum(-1).max())]
    read = traces[:, :-1]
    following = traces[:, 1:]
    counted = ((read == board.clues_end).cumsum(-1) > 0) & (following != board.pad)
    with torch.enable_grad():
        half = board.device.type == "cuda" and torch.cuda.is_bf16_supported()
        precision = torch.autocast("cuda", torch.bfloat16) if half else nullcontext()
        with precision:
            logits = model(read, use_cache=False).logits[counted].float()
        if recipe.backtracking:
            loss = cross_entropy(logits, following[counted])
        else:
            targets = _valid_moves(board, board.placed_after(read)[counted])
            loss = cross_entropy(logits, targets) - torch.special.entr(targets).sum(-1).mean()
        if not loss.isfinite():
            raise ModelError(f"The loss is not finite at step {number}: try another seed.")
        loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    for optimiser in optimisers:
        optimiser.param_groups[0]["lr"] = recipe.rate(number)
        optimiser.step()
        optimiser.zero_grad()
    return loss.item()


def _valid_moves(board: Board, placed: Tensor) -> Float[Tensor, "batch d_vocab"]:
    """Every single alike, or `success`."""
    position = board.position(placed)
    moves = pad(position.singles, (0, board.d_vocab - board.n_placements))
    moves[:, board.success] = position.solved
    return moves / moves.sum(-1, keepdim=True)
