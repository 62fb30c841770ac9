"""Ablating heads and MLPs while you run the model yourself."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from locos_tl.causal.calibration import Calibration, calibrate, tokenised
from locos_tl.causal.sweep import TASK_MODES
from locos_tl.data.task import Task
from locos_tl.data.trial import Trial
from locos_tl.errors import InputError, as_list, one_of
from locos_tl.heads import Head, HeadLike, head_mask, token_positions
from locos_tl.model import Hook, Model
from locos_tl.model.intervening.head_edits import SITES, without_gates
from locos_tl.model.intervening.stand_ins import Padding, StandIn, position_means
from locos_tl.model.view.hook_points import EvenHook, HookSet, attention_hook
from locos_tl.model.view.model_view import ModelView
from locos_tl.model.view.undo import borrows_model
from locos_tl.runs.runner import Runner

_MLP = re.compile(r"MLP\s?(\d+)", re.IGNORECASE)

Values = dict[str, Float[Tensor, "batch pos *rest"]]  # by hook


class Ablation(HookSet):
    """Hooks that ablate `heads` and `mlps`. Enter it, or pass `fwd_hooks` to TransformerLens."""

    def __init__(
        self,
        model: Model,
        hooks: list[Hook],
        heads: list[Head],
        mlps: list[int],
        site: str,
        mode: str,
    ) -> None:
        super().__init__(model, hooks)
        self.heads = heads
        self.mlps = mlps
        self.site = site
        self.mode = mode

    def __repr__(self) -> str:
        names = [*map(str, self.heads), *(f"MLP{layer}" for layer in self.mlps)]
        return f"Ablation({self.mode} {self.site} of [{', '.join(names)}])"


@borrows_model
def ablate(
    model: Model,
    heads: HeadLike | Iterable[HeadLike],
    *,
    site: str | None = None,
    mode: str = "mean",
    calibrate_on: Calibration | None = None,
    source: str | Trial | Sequence[str | Trial] | Task | None = None,
    positions: int | Sequence[int] | None = None,
    batch_size: int | None = None,
    chunk_size: int | None = None,
    progress: bool = True,
) -> Ablation:
    """Ablate heads and MLPs, inside a `with` block or through `.fwd_hooks`.

    Args:
        heads: Such as `["L23H4", "MLP0"]`.
        site: "query", the paper's choice, edits `hook_q`: the head no longer chooses where to look,
            but still writes. "output" edits `hook_z`, and is the default with a source. Of an MLP
            it is always the output that is ablated.
        mode: "mean" puts in a mean, "zero" zero, and "resample" the activation on `source`.
        calibrate_on: Trials or plain prompts. The mean is over tokens, then over prompts.
        source: Prompts with as many tokens as the one that you will run; of a task, the corrupted
            ones. Their mean is taken for each position. To resample, give one, or one for each row.
        positions: Indices of the prompt's tokens, not counting padding. By default all; with a
            source, none of the reply.
    """
    runner = Runner(model, 0, batch_size, chunk_size, progress)
    view = runner.view
    chosen, mlps = _components(view, heads)
    only_mlps = bool(mlps) and not chosen
    site = site or ("output" if only_mlps or source is not None else "query")
    _check_options(site, mode, only_mlps, calibrate_on, source)
    at = _checked_positions(positions)

    targets: dict[str, tuple[int, list[int] | None]] = {}  # by hook: its layer, and any heads
    for layer in sorted({head.layer for head in chosen}):
        own = [head.head for head in chosen if head.layer == layer]
        targets[attention_hook(layer, SITES[site])] = layer, own
    targets |= {name: (layer, None) for layer in mlps for name in view.mlp_hooks(layer)}
    if source is None:
        values = _constants(runner, targets, site, mode, calibrate_on)
    else:
        values = _on_source(runner, targets, source, mode, at)

    is_even = at is None and source is None
    padding = Padding(view)
    hooks = [] if is_even else [padding.hook()]
    for name, (layer, some) in targets.items():
        ablated = " ".join(str(Head(layer, head)) for head in some or ()) or f"MLP{layer}"
        label = f"{mode} ablation of {ablated}"
        mask = None if some is None else head_mask(chosen, view.shape)[layer]
        hook = StandIn(label, values[name], mask, at, source is not None, padding)
        factors = torch.ones(view.n_heads)
        if site == "output":
            factors[some or []] = 0
        hooks.append((name, EvenHook(hook, layer, factors) if is_even else hook))
    return Ablation(model, hooks, chosen, mlps, site, mode)


def _components(view: ModelView, given: Any) -> tuple[list[Head], list[int]]:
    """The heads that the user named, and the layers of the MLPs."""
    listed = [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
    heads = []
    mlps = []
    for item in listed:
        if isinstance(item, str) and (match := _MLP.fullmatch(item.strip())):
            mlps.append(int(match[1]))
        else:
            heads.append(item)
    for layer in mlps:
        if layer >= view.n_layers or not view.mlp_hooks(layer):
            raise InputError(f"There is no MLP{layer}: the layers are 0 to {view.n_layers - 1}.")
    return view.checked_heads(heads), list(dict.fromkeys(mlps))


def _check_options(site: str, mode: str, only_mlps: bool, calibrate_on: Any, source: Any) -> None:
    one_of("site", site, SITES)
    one_of("mode", mode, TASK_MODES)
    if only_mlps and site == "query":
        raise InputError("An MLP has no query: use site='output'.")
    if mode == "resample" and source is None:
        raise InputError("Resampling needs a source: the prompt whose activations are put in.")
    if source is not None and (mode == "zero" or calibrate_on is not None):
        raise InputError("A source goes with neither mode='zero' nor calibrate_on: drop one.")


def _checked_positions(positions: Any) -> list[int] | None:
    if positions is None:
        return None
    listed = as_list(positions)
    if not listed or not all(type(position) is int for position in listed):
        raise InputError(f"positions must be some indices of tokens, not {positions!r}.")
    return listed


def _constants(
    runner: Runner, targets: dict[str, Any], site: str, mode: str, calibrate_on: Any
) -> Values:
    view = runner.view
    values = {}
    of_mlps = [name for name, (_, heads) in targets.items() if heads is None]
    if len(of_mlps) < len(targets) or not targets:
        means = calibrate(runner, site, mode, calibrate_on).replacement.values
        values = {name: means[layer] for name, (layer, _) in targets.items()}
    values |= {name: torch.zeros(view.model.cfg.d_model) for name in of_mlps}
    if of_mlps and mode == "mean":
        prompts = tokenised(runner.tokenizer, calibrate_on)
        for prompt in prompts:
            for name, x in position_means(view, runner.batching, [prompt.tokens], of_mlps).items():
                values[name] += x.mean(0).cpu() / len(prompts)
    return {name: value[None, None] for name, value in values.items()}


def _on_source(runner: Runner, targets: dict[str, Any], source: Any, mode: str, at: Any) -> Values:
    view = runner.view
    sequences = [prompt.tokens for prompt in tokenised(runner.tokenizer, source, "Source")]
    length = len(sequences[0])
    for index, tokens in enumerate(sequences):
        if len(tokens) != length:
            raise InputError(
                f"Source {index} has {len(tokens)} tokens and source 0 has {length}: they must all "
                "have the same length."
            )
    if at is not None:
        token_positions(at, length)
    rows = [sequences] if mode == "mean" else [[tokens] for tokens in sequences]
    means = [position_means(view, runner.batching, some, list(targets)) for some in rows]
    values = {}
    for name, (_, heads) in targets.items():
        stacked = torch.stack([row[name] for row in means])
        values[name] = stacked if heads is None else without_gates(stacked, view.n_heads)
    return values
