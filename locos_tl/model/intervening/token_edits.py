"""Edits of chosen tokens: a function of their activations, or the loss of some keys to attend to.

Each treats every token on its own. So under them, a prompt can still be read in pieces, in batches
and with a KV cache, which a plain hook rules out.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import lru_cache
from typing import Any, TypeVar

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from locos_tl.heads import Choice, head_mask
from locos_tl.model import Hook, Model
from locos_tl.model.intervening.head_edits import HeadSet
from locos_tl.model.intervening.places import Places, PlainPasses, our_places
from locos_tl.model.view.hook_points import HookPoints, TokenHook, attention_hook
from locos_tl.model.view.undo import UserBlock

Activations = Float[Tensor, "token *rest"]
Function = Callable[[Activations], Activations]
_Edits = TypeVar("_Edits", bound="Edits")


class TokenEdit(TokenHook):
    """A hook that applies a function to an activation's chosen tokens; with no choice, to all.

    Attributes:
        adds_a_constant: Whether that is all it does, which leaves earlier writes as they are.
    """

    def __init__(
        self,
        name: str,
        function: Function,
        passes: PlainPasses,
        choice: Choice | None = None,
        fingerprint: str = "",
    ) -> None:
        super().__init__(name, [choice], fingerprint)
        self.function = function
        self.choice = choice
        self.adds_a_constant = False
        self._passes = passes

    def __call__(self, x: Float[Tensor, "batch pos *rest"], hook: Any) -> Tensor:
        return self.applied(x, self._passes.places() if self.choices else None)

    def changes(self, places: Places) -> bool:
        """Whether it chooses any of those tokens."""
        return self.choice is None or bool(
            places.chosen(self.choice, places.positions.shape[1]).any()
        )

    def applied(self, x: Float[Tensor, "batch pos *rest"], places: Places | None) -> Tensor:
        """The edited activation. Its tokens are the last of `places`."""
        if self.choice is None or places is None:
            return self.function(x.flatten(0, 1)).reshape(x.shape)
        rows, columns = places.chosen(self.choice, x.shape[1]).nonzero().T
        if not len(rows):
            return x
        at = rows.to(x.device), columns.to(x.device)
        positions = places.positions[rows, columns - x.shape[1]]
        return x.index_put(at, self._edited(x[at], places, rows, positions))

    def _edited(
        self, x: Activations, places: Places, rows: Int[Tensor, " token"], positions: Tensor
    ) -> Activations:
        return self.function(x)


class KnockOut(TokenHook):
    """A hook on one layer's attention scores: from the chosen queries, some heads cannot attend to
    the chosen keys. A query that would have no key left keeps them all.

    Args:
        heads: Those of each row, or of all rows.
    """

    def __init__(
        self,
        name: str,
        heads: Bool[Tensor, "#batch head"],
        keys: Choice,
        queries: Choice,
        places: Callable[[], Places] = our_places,
    ) -> None:
        super().__init__(name, [keys, queries])
        self.heads = heads
        self._keys = keys
        self._queries = queries
        self._places = places

    def left_open(
        self, visible: Bool[Tensor, "*#rows query key"], heads: Sequence[int]
    ) -> Bool[Tensor, "batch head query key"]:
        """The visible keys that those heads can still attend to."""
        places = self._places()
        n_queries, n_keys = visible.shape[-2:]
        rows = self.heads[:, heads, None] & places.chosen(self._queries, n_queries)[:, None]
        keys = places.chosen(self._keys, n_keys)[:, None, None]
        left = visible & ~(rows.to(visible.device)[..., None] & keys.to(visible.device))
        return torch.where(left.any(-1, keepdim=True), left, visible)

    def __call__(self, scores: Float[Tensor, "batch head query key"], hook: Any) -> Tensor:
        lowest = torch.finfo(scores.dtype).min
        visible = scores > lowest / 2  # the causal mask is in the scores
        lost = visible & ~self.left_open(visible, range(scores.shape[1]))
        return scores.masked_fill(lost, lowest)


class NeedleKnockOut:
    """An intervention in which each row's heads cannot attend to its needle."""

    choices: tuple[Choice, ...] = (("needle",),)

    def __init__(self, shape: tuple[int, int]) -> None:
        self._shape = shape
        self._hooks = lru_cache(1)(self._new_hooks)  # a batch asks for the same at every step

    def __repr__(self) -> str:
        return "NeedleKnockOut()"

    def emphasis(self, rows: Sequence[HeadSet]) -> None:
        """Nothing is added to any score."""

    def hooks(self, rows: Sequence[HeadSet]) -> list[Hook]:
        return list(self._hooks(tuple(map(tuple, rows))))

    def _new_hooks(self, rows: tuple[HeadSet, ...]) -> list[Hook]:
        by_layer = torch.stack([head_mask(list(heads), self._shape) for heads in rows], dim=1)
        return [
            (attention_hook(layer, "attn_scores"), KnockOut("", heads, ("needle",), ("all",)))
            for layer, heads in enumerate(by_layer)
            if heads.any()
        ]


class Edits:
    """Some edits for a user: enter it, or pass its `fwd_hooks` to TransformerLens."""

    def __init__(self, model: Model, hooks: list[Hook], passes: PlainPasses) -> None:
        needs_places = any(getattr(hook, "choices", None) for _, hook in hooks)
        self.fwd_hooks = [*passes.hooks, *hooks] if needs_places else hooks
        self._model = model
        self._passes = passes if needs_places else None
        self._entered: list[UserBlock] = []

    def __repr__(self) -> str:
        names = (f"{hook.__name__} at {name}" for name, hook in self.fwd_hooks if hook.__name__)
        return f"Edits({', '.join(names)})"

    @contextmanager
    def _in_force(self) -> Iterator[None]:
        following = self._passes.following_generate() if self._passes else nullcontext()
        with HookPoints(self._model).attached(self.fwd_hooks), following:
            yield

    def __enter__(self: _Edits) -> _Edits:
        self._entered.append(UserBlock(self._model, self._in_force()))
        return self

    def __exit__(self, *error: object) -> None:
        self._entered.pop().close()
