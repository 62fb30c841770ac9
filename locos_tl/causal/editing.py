"""`edit` and `knock_out`: a user's own interventions, which keep batching and the KV cache."""

from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from locos_tl.errors import InputError, first_line
from locos_tl.heads import HeadLike, as_choice, head_mask, in_words
from locos_tl.maths.statistics import seeded
from locos_tl.model import Hook, Model
from locos_tl.model.checking.self_check import checked_view
from locos_tl.model.intervening.places import PlainPasses
from locos_tl.model.intervening.token_edits import (
    Activations,
    Edits,
    Function,
    KnockOut,
    TokenEdit,
)
from locos_tl.model.view.hook_points import attention_hook
from locos_tl.model.view.identity import bytes_digest
from locos_tl.model.view.model_view import ModelView
from locos_tl.model.view.undo import borrows_model

_PROBE = (2, 23)  # rows and tokens, in numbers that no other axis is likely to have
_CUTS = [1, 3, 20]  # where the probe's tokens are cut into pieces

Positions = int | str | Iterable[int | str]


@borrows_model
def edit(
    model: Model, hook_name: str, function: Function, *, positions: Positions | None = None
) -> Edits:
    """Edit an activation, inside a `with` block or through `.fwd_hooks`. It holds in every
    experiment, in `generate`, and in a plain call of the model.

    Args:
        hook_name: Such as "blocks.5.hook_mlp_out" or "blocks.5.attn.hook_z".
        function: From some tokens' activations, token × …, to new ones of that shape. It must treat
            each token on its own, and is tried on real activations to see that it does.
        positions: Indices of the prompt's tokens; "needle"; "answer", which is from the prompt's
            last token on; a task's name for some tokens; or a list of those. By default all.
    """
    view = checked_view(model)
    if not callable(function):
        raise InputError(f"function must be a function of activations, not {function!r:.40}.")
    choice = as_choice(positions)
    x = _sample(view, hook_name)
    checked = partial(_checked, function)
    with torch.no_grad():
        edited = _tried(checked, x, view.tolerance)

    name = getattr(function, "__name__", type(function).__name__).strip("<>") + in_words(choice)
    passes = PlainPasses(model)
    hook = TokenEdit(name, checked, passes, choice, bytes_digest(edited.cpu()))
    hook.is_the_users = True
    added = (edited - x).float()
    hook.adds_a_constant = bool((added - added[0]).norm() <= view.tolerance * edited.float().norm())
    return Edits(model, [(hook_name, hook)], passes)


@borrows_model
def knock_out(
    model: Model,
    heads: HeadLike | Iterable[HeadLike],
    *,
    keys: Positions = "needle",
    positions: Positions | None = None,
) -> Edits:
    """Keep some heads from attending to some keys, inside a `with` block or through `.fwd_hooks`.

    Their attention goes to the other keys, in proportion. A token that sees no other key keeps it.

    Args:
        keys: The positions that cannot be attended to. They are named as in `edit`.
        positions: The positions that cannot attend to them. By default all.
    """
    view = checked_view(model)
    view.require_score_edits()
    chosen = view.checked_heads(heads)
    lost, queries = as_choice(keys) or ("all",), as_choice(positions)
    passes = PlainPasses(model)
    hooks: list[Hook] = []
    for layer, mask in enumerate(head_mask(chosen, view.shape)):
        if own := " ".join(str(head) for head in chosen if head.layer == layer):
            name = f"knock-out of {', '.join(map(str, lost))} for {own}{in_words(queries)}"
            hook = KnockOut(name, mask[None], lost, queries or ("all",), passes.places)
            hooks.append((attention_hook(layer, "attn_scores"), hook))
    return Edits(model, hooks, passes)


class _Sampled(Exception):
    """Ends the probe's pass."""


def _sample(view: ModelView, name: str) -> Activations:
    """Real activations at a hook point, from a short pass."""
    if not isinstance(name, str) or name not in view.hooks:
        raise InputError(f"The model has no hook {name!r}: see model.hook_dict.")
    seen = []

    def keep(x: Tensor, hook: Any) -> None:
        seen.append(x)
        raise _Sampled

    shape = _PROBE[0], min(_PROBE[1], view.n_ctx)
    tokens = torch.randint(view.d_vocab, shape, generator=seeded(0)).to(view.device)
    keeping = view.hooks.attached([(name, keep)])
    with view.hooks_set_aside(), keeping, view.inference(), suppress(_Sampled):
        view.model(tokens, attention_mask=torch.ones_like(tokens))
    if not seen:
        raise InputError(f"{name} is never reached in a pass of {view.name}: choose another hook.")
    if seen[0].shape[:2] != shape or name.endswith(("hook_pattern", "hook_attn_scores")):
        raise InputError(
            f"{name} does not hold one activation for each token. Use knock_out for attention, "
            "or a plain hook, which is slower."
        )
    return seen[0].flatten(0, 1)


def _checked(function: Function, x: Activations) -> Activations:
    """The function's result, if it is laid out as the activations are."""
    edited = function(x.clone())  # which it may change in place
    if not isinstance(edited, Tensor):
        raise InputError(f"An edit's function must return a tensor, and gave {edited!r:.40}.")
    for what in ("shape", "dtype", "device"):
        if getattr(edited, what) != getattr(x, what):
            raise InputError(
                f"An edit's function must keep the {what} of the activations, {getattr(x, what)}, "
                f"and gave {getattr(edited, what)}. It gets token × …; and .to(x) suits a vector."
            )
    return edited


def _tried(function: Function, x: Activations, tolerance: float) -> Activations:
    """The function's result on those activations, if it gives the same on pieces of them."""
    way_out = "To pick tokens, give positions=. To mix them, use a plain hook, which is slower."
    try:
        whole = function(x)
        in_pieces = torch.cat([function(piece) for piece in x.flip(0).tensor_split(_CUTS)]).flip(0)
    except (RuntimeError, IndexError, TypeError) as error:
        raise InputError(
            f"The function raised {first_line(error)!r}. It gets any number of tokens, here as "
            f"{tuple(x.shape)} in {x.dtype} on {x.device}. {way_out}"
        ) from error
    if not whole.isfinite().all():
        raise InputError("The function gave NaN or overflow on real activations.")
    sizes = torch.maximum(whole.float().abs().max(), x.float().abs().max())
    if (whole - in_pieces).float().abs().max() > tolerance * sizes:
        raise InputError(
            "The function gives another result on some tokens than on those among others, so it "
            f"mixes tokens, counts them, or is random. {way_out}"
        )
    return whole
