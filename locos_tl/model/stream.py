"""A batch of sequences that the model has read so far, and can go on reading in chunks."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from locos_tl.errors import ModelError, whole_number
from locos_tl.model.intervene import HeadSet, Intervention, Window
from locos_tl.model.network import Hook, Network, Past
from locos_tl.model.shortcuts import fusable, fused_attention, starting_at

Tokens = Sequence[int]
Observer = Callable[[range], list[Hook]]  # the columns of a chunk → hooks for that chunk

# Query × key cells in one chunk: of the pattern over all heads, or of fused attention's mask.
_PATTERN_CELLS = 2**23
_MASK_CELLS = 2**25


@dataclass(frozen=True)
class Plan:
    """How work is cut up. It changes time and memory, and no result beyond rounding."""

    batch_size: int | None = None
    chunk_size: int | None = None
    fuse: bool = True
    share: bool = True

    def __post_init__(self) -> None:
        for name in ("batch_size", "chunk_size"):
            if getattr(self, name) is not None:
                whole_number(name, getattr(self, name), 1)


@dataclass
class Stream:
    """Keys and values so far. Tensors are never edited, so streams can share them."""

    net: Network
    plan: Plan
    past: Past
    real: Bool[Tensor, "batch pos"]  # False at padding
    intervention: Intervention | None
    ablated: list[HeadSet]  # for each row
    residuals: dict[int, Tensor] = field(default_factory=dict)  # inputs of some layers

    @classmethod
    def empty(
        cls,
        net: Network,
        plan: Plan,
        intervention: Intervention | None = None,
        ablated: Sequence[HeadSet] = ((),),
    ) -> Stream:
        """One row for each set of ablated heads."""
        shape = (len(ablated), net.n_kv_heads, 0, net.d_head)
        nothing = [net.W_O(layer).new_zeros(shape) for layer in range(net.n_layers)]
        real = torch.zeros(len(ablated), 0, dtype=torch.bool)
        return cls(net, plan, [(x, x) for x in nothing], real, intervention, list(ablated))

    @staticmethod
    def stack(rows: Sequence[Stream]) -> Stream:
        """Single rows as one batch, padded on the left."""
        width = max(row.width for row in rows)

        def join(parts: Sequence[Tensor]) -> Tensor:
            if len(parts) == 1:
                return parts[0]
            batch = parts[0].new_zeros(len(parts), parts[0].shape[1], width, parts[0].shape[3])
            for target, part in zip(batch, parts, strict=True):
                target[:, width - part.shape[2] :] = part[0]
            return batch

        layers = zip(*(row.past for row in rows), strict=True)
        return replace(
            rows[0],
            past=[(join([k for k, _ in pairs]), join([v for _, v in pairs])) for pairs in layers],
            real=torch.stack([torch.arange(width) >= width - row.width for row in rows]),
            ablated=[row.ablated[0] for row in rows],
            residuals={},
        )

    def repeat(self, count: int) -> Stream:
        """A single row, `count` times. Nothing is copied, and this stream stays as it is."""
        return replace(
            self,
            past=[(k.expand(count, -1, -1, -1), v.expand(count, -1, -1, -1)) for k, v in self.past],
            real=self.real.expand(count, -1),
            ablated=self.ablated * count,
            residuals={},
        )

    @property
    def width(self) -> int:
        return self.real.shape[1]

    def span(self, index: int, length: int | None = None) -> slice:
        """Where a row's first `length` tokens lie among the padded positions."""
        start = int((self.real[index].cumsum(0) == 0).sum())
        return slice(start, start + (int(self.real[index].sum()) if length is None else length))

    def row(self, index: int, length: int | None = None) -> Stream:
        """One row, as it stood after `length` tokens. Nothing is copied."""
        one, span = slice(index, index + 1), self.span(index, length)
        return replace(
            self,
            past=[(k[one, :, span], v[one, :, span]) for k, v in self.past],
            real=self.real[one, span],
            ablated=self.ablated[one],
            residuals={layer: x[one, span] for layer, x in self.residuals.items()},
        )

    def feed(
        self,
        sequences: Sequence[Tokens],
        columns: Sequence[int] = (),
        *,
        observe: Observer | None = None,
        edit: Observer | None = None,
        unembed: bool = True,
        gradients: bool = False,
        keep_residuals: Collection[int] = (),
        start: tuple[int, Float[Tensor, "batch new d_model"]] | None = None,
    ) -> Float[Tensor, "batch column d_vocab"]:
        """Read one sequence a row, and return the logits at `columns`, which must ascend.

        Sequences of unequal length are padded on the right; take `row`s before reading on.
        `observe` may hook any part of attention; `edit` may hook what fused attention keeps.
        `start` gives a layer and its input, so that the layers below do not run; their place in
        `past` is then meaningless. `unembed` and `gradients` are those of `Network.step`.
        """
        total = max(map(len, sequences))
        tokens = torch.tensor([[*s, *[0] * (total - len(s))] for s in sequences], dtype=torch.long)
        real = torch.arange(total) < torch.tensor([len(s) for s in sequences])[:, None]
        fuse = self.plan.fuse and fusable(self.net)
        if isinstance(self.intervention, Window) and any(self.ablated):
            fuse = False
        logits, done = [], 0
        while done < total:
            end = min(total, done + self._chunk_size(fuse and not observe))
            wanted = [column - done for column in columns if done <= column < end]
            watching = observe(range(done, end)) if observe else []
            self.real = torch.cat([self.real, real[:, done:end]], dim=1)
            changes = self.intervention.hooks(self.ablated, self.real) if self.intervention else []
            changes += edit(range(done, end)) if edit else []
            with ExitStack() as stack:
                stack.enter_context(self.net.hooks(changes + watching))
                if fuse and not watching:
                    stack.enter_context(fused_attention(self.net))
                if start:
                    stack.enter_context(starting_at(self.net, start[0], start[1][:, done:end]))
                for layer in keep_residuals:
                    block = self.net.model.blocks[layer - 1]
                    stack.enter_context(block.register_forward_hook(self._keeper(layer)))
                output = self.net.step(
                    tokens[:, done:end],
                    self.real,
                    self.past,
                    wanted or [0] * bool(watching),  # an observer sees the final norm too
                    unembed=unembed and bool(wanted),
                    gradients=gradients,
                )
            logits += [output] if wanted and output is not None else []
            if start:  # the libraries read the length so far from the first layer's keys
                self.past[: start[0]] = [self.past[-1]] * start[0]
            done = end
        result = torch.cat(logits, dim=1) if logits else torch.zeros(len(sequences), 0, 0)
        require_finite(self.net, result, "logits")
        return result

    def _chunk_size(self, fused: bool) -> int:
        """The most new tokens q for which q × (width + q) cells stay within the budget."""
        cells = (_MASK_CELLS if fused else _PATTERN_CELLS // self.net.n_heads) // len(self.real)
        fits = (math.isqrt(self.width**2 + 4 * cells) - self.width) // 2
        return self.plan.chunk_size or max(fits, 64)

    def _keeper(self, layer: int) -> Callable[..., None]:
        def keep(module: Any, inputs: Any, output: Tensor) -> None:
            before = self.residuals.get(layer, output[:, :0])
            self.residuals[layer] = torch.cat([before, output], dim=1)

        return keep


def require_finite(net: Network, x: Tensor, what: str) -> None:
    """Refuse to go on from NaN or overflow."""
    if not x.sum().isfinite():
        raise ModelError(
            f"{net.name} ({net.architecture}, {net.dtype}) gave NaN or overflow in its {what}: "
            "check its weights and your hooks, or load it in float32."
        )
