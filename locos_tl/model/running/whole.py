"""Reading under a hook of the user's.

Such a hook may pick positions or rows, as `x[:, -1]` and `z[0]` do, and no probe could tell. So it
is never shown a piece or a batch. Each prediction comes from one plain pass over that sequence so
far, as with `model.run_with_hooks`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from locos_tl.model.view import internals
from locos_tl.model.view.model_view import ModelView
from locos_tl.model.view.protocol import Hook


def by_pass(view: ModelView, steps: Sequence[int]) -> list[list[int]]:
    """Which steps can be read off one pass: all of them, or under a user's hook each alone."""
    if view.reads_whole:
        return [[step] for step in steps]
    return [list(steps)]


def from_position(start: int, hooks: Sequence[Hook]) -> list[Hook]:
    """Our own hooks, made to see and edit only the positions from `start` on."""

    def narrowed(name: str, function: Callable[..., Tensor | None]) -> Hook:
        axis = 2 if name.endswith(("hook_pattern", "hook_attn_scores")) else 1

        def on_the_rest(x: Tensor, hook: Any) -> Tensor | None:
            earlier, rest = x.tensor_split([start], dim=axis)
            edited = function(rest, hook=hook)
            return None if edited is None else torch.cat([earlier, edited], dim=axis)

        return name, on_the_rest

    return [narrowed(*hook) if start else hook for hook in hooks]


def whole_pass(
    view: ModelView,
    tokens: Sequence[int],
    positions: list[int],
    *,
    unembed: bool = True,
    gradients: bool = False,
    **options: Any,
) -> Float[Tensor, "position d_out"]:
    """The logits at some positions; without `unembed`, what the unembedding reads there."""
    unembedding = view.model.unembed
    ends: list[Any] = [view.model, view.backend.root, *torch.nn.Module.modules(unembedding)]
    needs_every_logit = any(map(internals.added_hooks, ends))
    normed = []

    def select(module: Any, inputs: tuple[Tensor]) -> tuple[Tensor]:
        return inputs if needs_every_logit else (inputs[0][:, positions],)

    def keep(module: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        normed.append(output if module is not unembedding else inputs[0])

    ids = torch.tensor([list(tokens)], device=view.device)
    with ExitStack() as stack:
        stack.enter_context(internals.before_module(unembedding, select))
        reads = view.hooks.points.get("unembed.hook_in", unembedding)
        stack.enter_context(internals.after_module(reads, keep))
        stack.enter_context(view.pinned(len(tokens)))
        stack.enter_context(view.inference(gradients))
        stack.enter_context(view.fast_products(gradients))
        if gradients:
            stack.enter_context(_with_copies_to_edit(view))
        logits = view.model(ids, attention_mask=torch.ones_like(ids), **options)
    output = logits if unembed else normed[0]
    return (output[0, positions] if needs_every_logit else output[0]).float()


def _with_copies_to_edit(view: ModelView) -> AbstractContextManager[None]:
    """A hook may edit in place what the backward pass still needs."""
    hooked = {point: name for name, point in view.hooks.points.items() if point.fwd_hooks}
    copiers: list[Hook] = [(name, lambda x, hook: x.clone()) for name in hooked.values()]
    return view.hooks.attached(copiers, first=True)


@contextmanager
def saving_outputs(
    view: ModelView, names: Sequence[str], seen: dict[str, list[Tensor]]
) -> Iterator[None]:
    """Save the output of each hook point's module. A PyTorch hook edits it after the point."""

    def saver(name: str) -> Callable[..., None]:
        def save(module: Any, inputs: Any, output: Any) -> None:
            x = output[0] if isinstance(output, tuple) else output
            seen.setdefault(name, []).append(x[0].clone())

        return save

    with ExitStack() as stack:
        for name in names:
            module = view.hooks.points[name]
            if module.name.endswith(".hook_out"):
                module = view.module(module.name.removesuffix(".hook_out"))
            stack.enter_context(internals.after_module(module, saver(name)))
        yield
