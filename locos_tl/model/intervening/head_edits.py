"""The one edit of an activation, and the interventions that a batch can be read under."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, NamedTuple, Protocol

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from locos_tl.heads import Head, head_mask
from locos_tl.model import Hook
from locos_tl.model.view.devices import Sent
from locos_tl.model.view.hook_points import attention_hook
from locos_tl.model.view.model_view import ModelView

SITES = {"query": "q", "output": "z"}
HeadSet = Collection[tuple[int, int]]


def without_gates(
    x: Float[Tensor, "batch pos slot d_head"], n_heads: int
) -> Float[Tensor, "batch pos head d_head"]:
    """A view of the queries alone. In a gated model, `hook_q` also holds each head's gate."""
    return x[:, :, :: x.shape[2] // n_heads]


def overwritten(
    x: Float[Tensor, "batch pos *rest"],
    value: Float[Tensor, "#batch #pos *rest"],
    tokens: Bool[Tensor, "#batch #pos"] | None = None,
    heads: Bool[Tensor, "#batch head"] | None = None,
) -> Float[Tensor, "batch pos *rest"]:
    """A copy of an activation, with `value` at the chosen tokens and heads; by default at all.

    Ablating, restoring and swapping are all this, with different values.
    """
    edited = x.clone()
    own = edited if heads is None else without_gates(edited, heads.shape[1])
    if tokens is not None:
        chosen = tokens.to(x.device).reshape(*tokens.shape, *[1] * (x.ndim - 2))
        value = torch.where(chosen, value.to(x), own)
    if heads is not None:
        value = torch.where(heads.to(x.device)[:, None, :, None], value.to(x), own)
    own[:] = value
    return edited


class Emphasis(NamedTuple):
    """What is added to some heads' attention scores, at the positions of a context."""

    amounts: dict[int, Float[Tensor, "batch head"]]  # for the layers that have such heads
    context: Int[Tensor, " position"]

    def at(self, positions: Int[Tensor, "batch key"]) -> dict[int, Float[Tensor, "batch head key"]]:
        """For each of those layers, what is added for keys at these positions."""
        in_context = self.holds(positions)[:, None]
        return {layer: x[:, :, None] * in_context for layer, x in self.amounts.items()}

    def holds(self, positions: Int[Tensor, "*key"]) -> Bool[Tensor, "*key"]:
        positions = positions.to(self.context)
        nearest = torch.searchsorted(self.context, positions).clamp(max=len(self.context) - 1)
        return self.context[nearest] == positions


def score_hooks(added: Mapping[int, Float[Tensor, "batch head key"]]) -> list[Hook]:
    def adder(layer: int) -> Hook:
        def add(scores: Float[Tensor, "batch head query key"], hook: Any) -> Tensor:
            return scores + added[layer][:, :, None].to(scores)

        return attention_hook(layer, "attn_scores"), add

    return [adder(layer) for layer in added]


@dataclass(frozen=True, eq=False)
class Replacement:
    """What an ablated head's query or output is replaced by, at every position.

    Attributes:
        mlps: The same for the MLPs that may be ablated: by layer, a value for each of its hooks.
    """

    site: str
    values: Float[Tensor, "layer head d_head"] = field(repr=False)
    origin: str = ""  # stands for the values where results are saved
    mlps: Mapping[int, Mapping[str, Tensor]] = field(default_factory=dict, repr=False)

    def emphasis(self, rows: Sequence[HeadSet]) -> None:
        """No score is changed."""

    def hooks(self, rows: Sequence[HeadSet]) -> list[Hook]:
        """Hooks that ablate `rows[i]` in row i of a batch. A single row serves any batch."""
        key = tuple(map(tuple, rows))
        if key not in self._latest:
            self._latest.clear()
            self._latest[key] = self._new_hooks(rows)
        return list(self._latest[key])

    @cached_property
    def _latest(self) -> dict[Any, list[Hook]]:
        """A batch asks for the same hooks at every step."""
        return {}

    @cached_property
    def _sent_values(self) -> Sent:
        return Sent(self.values)

    def _new_hooks(self, rows: Sequence[HeadSet]) -> list[Hook]:
        n_layers, n_heads, _ = self.values.shape
        is_chosen = torch.zeros(n_layers, len(rows), n_heads + 1, dtype=torch.bool)  # then the MLP
        for row, heads in enumerate(rows):
            is_chosen[[layer for layer, _ in heads], row, [head for _, head in heads]] = True
        chosen = Sent(is_chosen)
        values = self._sent_values

        def overwriter(layer: int) -> Hook:
            def ablate_heads(x: Float[Tensor, "batch pos head d_head"], hook: Any) -> Tensor:
                return overwritten(
                    x, values.beside(x)[layer], heads=chosen.beside(x)[layer, :, :-1]
                )

            return attention_hook(layer, SITES[self.site]), ablate_heads

        def mlp_overwriter(layer: int, name: str) -> Hook:
            value = Sent(self.mlps[layer][name])
            return name, lambda x, hook: overwritten(
                x, value.beside(x), chosen.beside(x)[layer, :, -1:]
            )

        hooks = [overwriter(layer) for layer in range(n_layers) if is_chosen[layer, :, :-1].any()]
        mlps = [layer for layer in self.mlps if is_chosen[layer, :, -1].any()]
        return hooks + [mlp_overwriter(layer, name) for layer in mlps for name in self.mlps[layer]]


class Nudge(NamedTuple):
    """What steering does to one row."""

    attending: tuple[Head, ...] = ()  # these heads attend more to the context,
    amount: float = 0.0  # as this is added to their scores there
    silenced: tuple[Head, ...] = ()  # these have their queries zeroed


class Nudges:
    """An intervention that has a `Nudge` for each row."""

    def __init__(self, view: ModelView, context: Sequence[int]) -> None:
        """`context` holds positions."""
        zeros = torch.zeros(*view.shape, view.d_head, device=view.device)
        self._silencing = Replacement("query", zeros)
        self._shape = view.shape
        self._context = torch.tensor(context, dtype=torch.long, device=view.device)
        self._amounts = cache(self._amounts_by_layer)

    def hooks(self, rows: Sequence[Nudge]) -> list[Hook]:
        return self._silencing.hooks([row.silenced for row in rows])

    def emphasis(self, rows: Sequence[Nudge]) -> Emphasis | None:
        amounts = self._amounts(tuple(rows))
        return Emphasis(amounts, self._context) if amounts else None

    def _amounts_by_layer(self, rows: tuple[Nudge, ...]) -> dict[int, Float[Tensor, "batch head"]]:
        by_row = [row.amount * head_mask(list(row.attending), self._shape) for row in rows]
        amounts = torch.stack(by_row, dim=1)
        layers = amounts.flatten(1).any(1).nonzero().flatten().tolist()
        return dict(zip(layers, amounts[layers].to(self._context.device), strict=True))


class Intervention(Protocol):
    """The edits of a batch. Each row says what is done to it, such as which heads are ablated."""

    def hooks(self, rows: Sequence[Any]) -> list[Hook]: ...

    def emphasis(self, rows: Sequence[Any]) -> Emphasis | None: ...
