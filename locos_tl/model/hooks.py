"""Hook points by name, and hooks that stay exactly as long as they should."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

from locos_tl.model import internals
from locos_tl.model.protocol import Hook, Model

_HookSet = TypeVar("_HookSet", bound="HookSet")


def attention_hook(layer: int, name: str) -> str:
    """The full name of `hook_q`, `hook_v`, `hook_pattern` or `hook_z`."""
    return f"blocks.{layer}.attn.hook_{name}"


def block_hook(layer: int, name: str) -> str:
    """The full name of `hook_resid_pre`, `hook_attn_out`, `hook_mlp_out` or `hook_resid_post`."""
    return f"blocks.{layer}.hook_{name}"


class HookPoints:
    """A model's hook points, under their names and their aliases."""

    def __init__(self, model: Model) -> None:
        self.points: dict[str, Any] = dict(model.hook_dict)

    def __contains__(self, name: str) -> bool:
        return name in self.points

    def with_temporary_hooks(self) -> list[str]:
        """One name for each point with a hook that is not permanent, and so is not ours."""
        names = {}
        for name, point in self.points.items():
            if point.fwd_hooks and not all(hook.is_permanent for hook in point.fwd_hooks):
                names[id(point)] = name
        return list(names.values())

    @contextmanager
    def attached(self, hooks: Iterable[Hook], *, first: bool = False) -> Iterator[None]:
        """Add hooks for the length of a block, then remove those and no others.

        They run after the user's own, or else `first`. They are marked permanent, so that a
        `reset_hooks()` inside the block cannot end an ablation without a word.
        """
        with ExitStack() as stack:
            for name, function in hooks:
                point = self.points[name]
                point.add_hook(function, is_permanent=True, prepend=first)
                stack.callback(_remove, point, point.fwd_hooks[0 if first else -1])
            yield

    @contextmanager
    def set_aside(self, only: str | None = None) -> Iterator[None]:
        """Silence the user's hooks for the length of a block: all, or `only` those at one point."""
        points = [self.points[only]] if only else self.points.values()
        hooked = {id(point): point for point in points if point.fwd_hooks}
        with ExitStack() as stack:
            for point in hooked.values():
                stack.enter_context(internals.hooks_set_aside(point))
            yield


class HookSet:
    """Hooks for a user: enter it, or pass its `fwd_hooks` to TransformerLens."""

    def __init__(self, model: Model, hooks: list[Hook]) -> None:
        self.fwd_hooks = hooks
        self._model = model
        self._entered: list[ExitStack] = []

    def __enter__(self: _HookSet) -> _HookSet:
        stack = ExitStack()
        stack.enter_context(HookPoints(self._model).attached(self.fwd_hooks))
        self._entered.append(stack)
        return self

    def __exit__(self, *error: object) -> None:
        self._entered.pop().close()


def _remove(point: Any, handle: Any) -> None:
    handle.hook.remove()
    point.fwd_hooks[:] = [other for other in point.fwd_hooks if other is not handle]
