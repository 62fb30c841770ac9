"""Hook points by name, and hooks that stay exactly as long as they should."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from locos_tl.heads import Choice
from locos_tl.model import Hook, Model
from locos_tl.model.view import internals


def attention_hook(layer: int, name: str) -> str:
    """The full name of `hook_q`, `hook_v`, `hook_pattern` or `hook_z`."""
    return f"blocks.{layer}.attn.hook_{name}"


def block_hook(layer: int, name: str) -> str:
    """The full name of `hook_resid_pre`, `hook_attn_out`, `hook_mlp_out` or `hook_resid_post`."""
    return f"blocks.{layer}.hook_{name}"


class TokenHook:
    """The base of hooks that treat each token on its own, as those of `edit` and `ablate` do.

    Attributes:
        choices: The positions by which it chooses tokens, if it does.
        fingerprint: Tells it from another hook of its name, where results are saved.
        is_the_users: Whether it runs a function of the user's, which may do anything to a token.
    """

    def __init__(
        self, name: str, choices: Iterable[Choice | None] = (), fingerprint: str = ""
    ) -> None:
        self.__name__ = name
        self.choices = [choice for choice in choices if choice]
        self.fingerprint = fingerprint
        self.is_the_users = False


class HookPoints:
    """A model's hook points, under their names and their aliases."""

    def __init__(self, model: Model) -> None:
        self.points: dict[str, Any] = dict(model.hook_dict)

    def __contains__(self, name: str) -> bool:
        return name in self.points

    def on(self, name: str) -> list[Any]:
        """The hooks at a hook point, in the order in which they run."""
        return list(internals.added_hooks(self.points[name]).values())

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
