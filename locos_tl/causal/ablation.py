"""Ablating heads and MLPs while you run the model yourself."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from jaxtyping import Float
from torch import Tensor

from locos_tl.causal.calibration import Calibration, calibrate, mlp_stand_ins, tokenised
from locos_tl.causal.sweep import TASK_MODES
from locos_tl.data.task import Task
from locos_tl.data.trial import Trial
from locos_tl.errors import InputError, one_of
from locos_tl.heads import (
    MLP,
    Choice,
    Head,
    HeadLike,
    Marks,
    as_choice,
    head_mask,
    in_words,
    token_positions,
)
from locos_tl.model import Hook, Model
from locos_tl.model.intervening.head_edits import SITES, Replacement, overwritten, without_gates
from locos_tl.model.intervening.places import PlainPasses
from locos_tl.model.intervening.stand_ins import Resampling, position_means
from locos_tl.model.intervening.token_edits import Activations, Edits, TokenEdit
from locos_tl.model.text.prompt import Prompt
from locos_tl.model.view.devices import Sent
from locos_tl.model.view.hook_points import attention_hook
from locos_tl.model.view.identity import bytes_digest
from locos_tl.model.view.undo import borrows_model
from locos_tl.runs.runner import Runner


class Ablation(Edits):
    """Edits that ablate `heads` and `mlps`. Enter it, or pass `fwd_hooks` to TransformerLens."""

    heads: list[Head]
    mlps: list[int]
    site: str
    mode: str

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
    positions: int | str | Sequence[int | str] | None = None,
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
        positions: As in `edit`: indices of the prompt's tokens, "needle", "answer" or a task's
            names. By default all. With a source, the reply is left alone.
    """
    runner = Runner(model, 0, batch_size, chunk_size, progress)
    view = runner.view
    parts = view.checked_parts(heads)
    chosen = [part for part in parts if not isinstance(part, MLP)]
    mlps = [part.layer for part in parts if isinstance(part, MLP)]
    only_mlps = bool(mlps) and not chosen
    site = site or ("output" if only_mlps or source is not None else "query")
    _check_options(site, mode, only_mlps, calibrate_on, source)
    choice = as_choice(positions)

    targets = {attention_hook(head.layer, SITES[site]): head.layer for head in sorted(chosen)}
    masks = {name: head_mask(chosen, view.shape)[None, layer] for name, layer in targets.items()}
    targets |= {name: layer for layer in mlps for name in view.mlp_hooks(layer)}
    sources = [] if source is None else _sources(runner, source, choice)
    if sources:
        values = _on_source(runner, targets, masks, sources, mode)
    else:
        by_layer = mlp_stand_ins(runner, mlps, mode, calibrate_on)
        values = {name: x for own in by_layer.values() for name, x in own.items()}
        if not only_mlps:
            means = cast(
                Replacement, calibrate(runner, site, mode, calibrate_on).replacement
            ).values
            values |= {name: means[targets[name]] for name in masks}

    marks = [prompt.marks for prompt in sources]
    if mode == "mean" and any(own != marks[0] for own in marks):
        marks = [Marks(marks[0].length)]  # no row is any one source's
    passes = PlainPasses(model, marks)
    hooks: list[Hook] = []
    for name, layer in targets.items():
        own = (
            [head for head in chosen if head.layer == layer] if name in masks else [MLP(layer, -1)]
        )
        label = f"{mode} ablation of {' '.join(map(str, own))}{in_words(choice)}"
        if sources:
            hooks.append((name, Resampling(label, values[name], masks.get(name), passes, choice)))
        else:
            put_in = partial(
                _overwritten, Sent(values[name]), Sent(masks[name]) if name in masks else None
            )
            fingerprint = bytes_digest(values[name].cpu())
            hooks.append((name, TokenEdit(label, put_in, passes, choice, fingerprint)))
    ablation = Ablation(model, hooks, passes)
    ablation.heads, ablation.mlps, ablation.site, ablation.mode = chosen, mlps, site, mode
    return ablation


def _overwritten(value: Sent, heads: Sent | None, x: Activations) -> Activations:
    return overwritten(x[None], value.beside(x), heads=heads.beside(x) if heads else None)[0]


def _check_options(site: str, mode: str, only_mlps: bool, calibrate_on: Any, source: Any) -> None:
    one_of("site", site, SITES)
    one_of("mode", mode, TASK_MODES)
    if only_mlps and site == "query":
        raise InputError("An MLP has no query: use site='output'.")
    if mode == "resample" and source is None:
        raise InputError("Resampling needs a source: the prompt whose activations are put in.")
    if source is not None and (mode == "zero" or calibrate_on is not None):
        raise InputError("A source goes with neither mode='zero' nor calibrate_on: drop one.")


def _sources(runner: Runner, source: Any, choice: Choice | None) -> list[Prompt]:
    prompts = tokenised(runner.tokenizer, source, "Source")
    length = len(prompts[0].tokens)
    for index, prompt in enumerate(prompts):
        if len(prompt.tokens) != length:
            raise InputError(
                f"Source {index} has {len(prompt.tokens)} tokens and source 0 has {length}: they "
                "must all have the same length."
            )
    token_positions([x for x in choice or () if isinstance(x, int)] or "all", length)
    # A plain text marks no needle, which an edit of the needle must not pass over in silence.
    return [replace(x, named={name: at for name, at in x.named.items() if at}) for x in prompts]


def _on_source(
    runner: Runner,
    names: Iterable[str],
    of_heads: Collection[str],
    sources: list[Prompt],
    mode: str,
) -> dict[str, Float[Tensor, "batch pos *rest"]]:
    """The sources' activations at those hooks: their mean, or a row for each."""
    view = runner.view
    rows = [sources] if mode == "mean" else [[prompt] for prompt in sources]
    means = [position_means(view, runner.batching, some, list(names)) for some in rows]
    values = {name: torch.stack([row[name] for row in means]) for name in names}
    return values | {name: without_gates(values[name], view.n_heads) for name in of_heads}
