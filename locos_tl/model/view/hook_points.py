"""Hook points by name, and hooks that stay exactly as long as they should."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from jaxtyping import Float
from torch import Tensor

from locos_tl.model import Hook, Model
from locos_tl.model.view import internals
from locos_tl.model.view.undo import UserBlock

_HookSet = TypeVar("_HookSet", bound="HookSet")


def attention_hook(layer: int, name: str) -> str:
    """The full name of `hook_q`, `hook_v`, `hook_pattern` or `hook_z`."""
    return f"blocks.{layer}.attn.hook_{name}"


def block_hook(layer: int, name: str) -> str:
    """The full name of `hook_resid_pre`, `hook_attn_out`, `hook_mlp_out` or `hook_resid_post`."""
    return f"blocks.{layer}.hook_{name}"


class EvenHook:
    """A hook of `ablate` or `scale`. It treats every position and every row alike, so a prompt can
    still be read in pieces and in batches.

    Attributes:
        factors: What it multiplies each head's write by. A constant comes from no position, so a
            head that is replaced by one has 0.
    """

    def __init__(
        self, edit: Callable[..., Tensor | None], layer: int, factors: Float[Tensor, " head"]
    ) -> None:
        self.__name__ = edit.__name__
        self._edit = edit
        self.layer = layer
        self.factors = factors

    def __call__(self, x: Tensor, hook: Any) -> Tensor | None:
        return self._edit(x, hook=hook)


class HookPoints:
    """A model's hook points, under their names and their aliases."""

    def __init__(self, model: Model) -> None:
        self.points: dict[str, Any] = dict(model.hook_dict)

    def __contains__(self, name: str) -> bool:
        return name in self.points

    @contextmanager
    def attached(self, hooks: Iterable[Hook], *, first: bool = False) -> Iterator[None]:
        """Add hooks for the length of a block, then remove those and no others.

        They run after the user's own, or else `first`. They are marked permanent, so that a
        `reset_hooks()` inside the block cannot end an ablation without a word.
        """
        with ExitStack() as stack:
            for name, function in hooks:
                point = self.points[name]
                add = partial(point.add_hook, function, is_permanent=True, prepend=first)
                stack.enter_context(internals.hook_added(point, add))
            yield


def savers(
    names: Iterable[str], seen: dict[str, list[Any]], keep: Callable[[Tensor], Any] = torch.clone
) -> list[Hook]:
    """Hooks that add what `keep` makes of an activation to `seen`, under its name, in each pass."""

    def saver(name: str) -> Hook:
        return name, lambda x, hook: seen.setdefault(name, []).append(keep(x))

    return [saver(name) for name in dict.fromkeys(names)]


def joined(seen: dict[str, list[Tensor]], dim: int = 0) -> dict[str, Tensor]:
    """The pieces that `savers` kept, as one tensor for each name."""
    return {name: x[0] if len(x) == 1 else torch.cat(x, dim) for name, x in seen.items()}


class HookSet:
    """Hooks for a user: enter it, or pass its `fwd_hooks` to TransformerLens."""

    def __init__(self, model: Model, hooks: list[Hook]) -> None:
        self.fwd_hooks = hooks
        self._model = model
        self._entered: list[UserBlock] = []

    def __enter__(self: _HookSet) -> _HookSet:
        attaching = HookPoints(self._model).attached(self.fwd_hooks)
        self._entered.append(UserBlock(self._model, attaching))
        return self

    def __exit__(self, *error: object) -> None:
        self._entered.pop().close()
