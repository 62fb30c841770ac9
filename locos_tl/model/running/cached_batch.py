"""A batch of sequences that the model has read so far, and can go on reading in chunks."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from locos_tl.errors import ModelError, whole_number
from locos_tl.model.intervening.head_edits import HeadSet, Intervention, score_hooks
from locos_tl.model.running import mixers
from locos_tl.model.running.whole import from_position, whole_pass
from locos_tl.model.view import internals, shortcuts
from locos_tl.model.view.cache_writes import Writing
from locos_tl.model.view.model_view import ModelView
from locos_tl.model.view.protocol import Hook, KeysOrValues, Past, Tokens

Observer = Callable[[range], list[Hook]]  # the columns of a chunk → hooks for that chunk

# Query × key cells in one chunk on a CPU: of the pattern over all heads, or of fused attention's
# mask. An accelerator takes a cell for every so many bytes of its budget.
_BYTES_A_CELL = 4
_PATTERN_CELLS = 2**23
_MASK_CELLS = 2**25
ROOM = 32  # tokens that are decoded before a cache is copied to a larger one, at the least


@dataclass(frozen=True)
class Batching:
    """How work is cut up. It changes time and memory, and no result beyond rounding."""

    batch_size: int | None = None  # trials at a time
    chunk_size: int | None = None  # tokens at a time
    fuse: bool = True  # use fused attention where no pattern is needed
    share: bool = True  # compute once what several rows have in common
    last_resort: bool = False  # memory has run out, and nothing smaller is left to try

    def __post_init__(self) -> None:
        for name in ("batch_size", "chunk_size"):
            if getattr(self, name) is not None:
                whole_number(name, getattr(self, name), 1)

    def suited_to(self, view: ModelView) -> Batching:
        """Under a hook of the user's, nothing is batched or shared."""
        return replace(self, batch_size=1, share=False) if view.reads_whole else self


@dataclass
class CachedBatch:
    """Keys and values so far. What is written is never edited, so batches can share it.

    Under a hook of the user's nothing can be cached. `past` then has a single pair, which is cut,
    padded and shared in the same way: the tokens, and whether each was read under `intervention`.
    """

    view: ModelView
    batching: Batching
    past: Past
    real: Bool[Tensor, "batch pos"]  # False at padding
    intervention: Intervention | None
    ablated: list[Any]  # what the intervention does in each row: as a rule, a set of heads
    residuals: dict[int, Tensor] = field(default_factory=dict)  # inputs of some layers
    room: int = 0  # positions that are allocated after `past`, and that this batch alone may fill
    states: mixers.States = field(default_factory=dict)

    @classmethod
    def empty(
        cls,
        view: ModelView,
        batching: Batching,
        intervention: Intervention | None = None,
        ablated: Sequence[HeadSet] = ((),),
    ) -> CachedBatch:
        """One row for each set of ablated heads."""
        if view.small_cache is not None:
            raise ModelError(
                "This needs the whole KV cache, which is not there inside a compress block: "
                "call it outside the block."
            )
        real = torch.zeros(len(ablated), 0, dtype=torch.bool)
        past = view.empty_past(len(ablated))
        if view.reads_whole:
            nothing = torch.zeros(len(ablated), 1, 0, 1, dtype=torch.long)
            past = [(nothing, nothing)]
        return cls(view, batching.suited_to(view), past, real, intervention, list(ablated))

    @staticmethod
    def stack(rows: Sequence[CachedBatch], room: int = 0) -> CachedBatch:
        """Single rows as one batch, padded on the left, with `room` for more tokens."""
        if len(rows) == 1 and rows[0].room >= room:
            return rows[0].handed_over()
        width = max(row.width for row in rows)
        if not rows[0].view.backend.writes_in_place:
            room = 0

        def join(parts: Sequence[KeysOrValues]) -> KeysOrValues:
            if len(parts) == 1 and not room:
                return parts[0]
            _, n_kv_heads, _, d_head = parts[0].shape
            batch = parts[0].new_empty(len(parts), n_kv_heads, width + room, d_head)[:, :, :width]
            for target, part in zip(batch, parts, strict=True):
                padding = width - part.shape[2]
                target[:, :padding] = 0
                target[:, padding:] = part[0]
            return batch

        layers = zip(*(row.past for row in rows), strict=True)
        return replace(
            rows[0],
            past=[(join([k for k, _ in pairs]), join([v for _, v in pairs])) for pairs in layers],
            real=torch.stack([torch.arange(width) >= width - row.width for row in rows]),
            ablated=[row.ablated[0] for row in rows],
            residuals={},
            room=room,
            states=mixers.stacked([row.states for row in rows]),
        )

    def handed_over(self) -> CachedBatch:
        """The same row as a new batch, which takes the room with it."""
        heir = replace(self.row(0, keep_residuals=False), room=self.room)
        self.room = 0
        return heir

    def drop_rows(self, dropped: Collection[int]) -> list[int]:
        """Move the last rows into the gaps, and return where each row of the result was.

        This does edit the tensors, so it is for a batch from `stack` that has given out no row.
        """
        count = len(self.real) - len(dropped)
        movers = [row for row in range(count, len(self.real)) if row not in dropped]
        order = list(range(count))
        for gap, mover in zip(sorted(dropped), movers, strict=False):
            order[gap] = mover
            for keys, values in self.past:
                keys[gap] = keys[mover]
                values[gap] = values[mover]
        self.past = [(keys[:count], values[:count]) for keys, values in self.past]
        self.real = self.real[order]
        self.states = mixers.of_rows(self.states, order)
        self.ablated = [self.ablated[row] for row in order]
        return order

    def repeat(self, count: int) -> CachedBatch:
        """A single row, `count` times. Nothing is copied, and this batch stays as it is."""
        return replace(
            self,
            past=[(k.expand(count, -1, -1, -1), v.expand(count, -1, -1, -1)) for k, v in self.past],
            real=self.real.expand(count, -1),
            ablated=self.ablated * count,
            residuals={},
            room=0,
            states=mixers.of_rows(self.states, [0] * count),
        )

    @property
    def width(self) -> int:
        return self.real.shape[1]

    def span(self, index: int, length: int | None = None) -> slice:
        """Where a row's first `length` tokens lie among the padded positions."""
        start = int((self.real[index].cumsum(0) == 0).sum())
        if length is None:
            length = int(self.real[index].sum())
        return slice(start, start + length)

    def row(
        self, index: int, length: int | None = None, *, keep_residuals: bool = True
    ) -> CachedBatch:
        """One row, as it stood after `length` tokens. Nothing is copied."""
        one = slice(index, index + 1)
        span = self.span(index, length)
        residuals = self.residuals if keep_residuals else {}
        return replace(
            self,
            past=[(k[one, :, span], v[one, :, span]) for k, v in self.past],
            real=self.real[one, span],
            ablated=self.ablated[one],
            residuals={layer: x[one, span] for layer, x in residuals.items()},
            room=0,
            states=mixers.of_rows(self.states, [index]) if span.stop == self.width else {},
        )

    def step(self, tokens: Sequence[int]) -> Float[Tensor, "batch d_vocab"]:
        """Read one more token in each row, and give the logits of the next."""
        self.make_room()
        return self.feed([[token] for token in tokens], [0])[:, 0]

    def make_room(self) -> None:
        """For some more tokens, if there is none left. Without, each step copies the cache."""
        if self.view.backend.writes_in_place and not self.room:
            rows = [self.row(row) for row in range(len(self.real))]
            vars(self).update(vars(CachedBatch.stack(rows, room=max(ROOM, self.width // 32))))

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
        last: bool = False,
    ) -> Float[Tensor, "batch column d_vocab"]:
        """Read one sequence a row, and return the logits at `columns`, which must ascend.

        Sequences of unequal length are padded on the right; take `row`s before reading on.
        `observe` may hook any part of attention; `edit` may hook what fused attention keeps.
        `start` gives a layer and its input, so that the layers below do not run; their place in
        `past` is then meaningless. `unembed` and `gradients` are those of `ModelView.step`.
        After a `last` feed the batch is of no use, and so its keys and values are not kept.
        """
        if self.view.reads_whole:
            return self._feed_whole(sequences, columns, [edit, observe], unembed, gradients)
        tokens, real = _padded(sequences)
        fuse = self.batching.fuse and self.view.wiring.shortcuts.fuse_attention
        carry_states = self.view.wiring.shortcuts.carry_states and not gradients
        first_layer = start[0] if start else 0
        self.states = {i: x for i, x in self.states.items() if carry_states and i >= first_layer}
        may_write_in_place = not (gradients or start)
        logits = []
        done = 0
        while done < tokens.shape[1]:
            end = min(tokens.shape[1], done + self._chunk_size(fuse and not observe))
            chunk = range(done, end)
            wanted = [column - done for column in columns if column in chunk]
            self.real = torch.cat([self.real, real[:, done:end]], dim=1)
            watching = observe(chunk) if observe else []
            changes, added = self.edits()
            is_fused = fuse and not watching and (len(chunk) == 1 or not added)
            changes += [] if is_fused else score_hooks(added)
            changes += edit(chunk) if edit else []
            with ExitStack() as stack:
                stack.enter_context(self.view.hooks.attached(changes + watching))
                states = self.states if carry_states else None
                stack.enter_context(mixers.reading(self.view, self.real, states))
                if is_fused:
                    stack.enter_context(self._fused(added))
                if start:
                    residual = start[1][:, done:end]
                    stack.enter_context(shortcuts.starting_at(self.view.model, start[0], residual))
                for layer in keep_residuals:
                    block = self.view.model.blocks[layer - 1]
                    stack.enter_context(internals.after_module(block, self._keeper(layer)))
                how = self._writing(len(chunk), may_write_in_place, last and end == tokens.shape[1])
                output = self.view.step(
                    tokens[:, done:end],
                    self.real,
                    self.past,
                    [0] if watching and not wanted else wanted,  # to run on to the final norm
                    unembed=unembed and bool(wanted),
                    gradients=gradients,
                    how=how,
                )
            if wanted and output is not None:
                logits.append(output)
            if start:  # the libraries read the length so far from the first layer's keys
                self.past[: start[0]] = [self.past[-1]] * start[0]
            done = end
        result = torch.cat(logits, dim=1) if logits else torch.zeros(len(sequences), 0, 0)
        self.view.require_finite(result, "logits")
        return result

    def _feed_whole(
        self,
        sequences: Sequence[Tokens],
        columns: Sequence[int],
        observers: Sequence[Observer | None],
        unembed: bool,
        gradients: bool,
    ) -> Float[Tensor, "batch column d_vocab"]:
        """Plain logits take a pass for each column. All else takes one pass, of a single row."""
        counts = self.real.sum(-1).tolist()  # of each row's tokens so far
        tokens, real = _padded(sequences)
        new = tokens[:, None, :, None]
        [(old, was_edited)] = self.past
        is_edited = torch.full_like(new, self.intervention is not None)
        self.past = [(torch.cat([old, new], dim=2), torch.cat([was_edited, is_edited], dim=2))]
        self.real = torch.cat([self.real, real], dim=1)
        self.room = 0

        if any(observers) or not unembed:
            [count] = counts
            hooks = [hook for x in observers if x for hook in x(range(len(sequences[0])))]
            positions = [count + column for column in columns]
            with self._whole_row(0, None, from_position(count, hooks)) as ids:
                result = whole_pass(
                    self.view, ids, positions, unembed=unembed, gradients=gradients
                )[None]
        elif columns:
            rows = []
            for row, (count, sequence) in enumerate(zip(counts, sequences, strict=True)):
                lengths = [count + min(column + 1, len(sequence)) for column in columns]
                rows.append(torch.cat([self._logits_after(row, length) for length in lengths]))
            result = torch.stack(rows)
        else:
            result = torch.zeros(len(sequences), 0, 0)
        self.view.require_finite(result, "logits")
        return result

    def _logits_after(self, row: int, length: int) -> Float[Tensor, "1 d_vocab"]:
        with self._whole_row(row, length, []) as ids:
            return whole_pass(self.view, ids, [length - 1])

    @contextmanager
    def _whole_row(self, row: int, length: int | None, hooks: list[Hook]) -> Iterator[list[int]]:
        """A row's first tokens, with its intervention and those hooks in force."""
        one = self.row(row, length)
        [(tokens, is_edited)] = one.past
        changes, added = one.edits()
        changes += score_hooks(added)
        first_edited = int((is_edited == 0).sum())
        with self.view.hooks.attached(from_position(first_edited, changes) + hooks):
            yield tokens.flatten().tolist()

    def _writing(self, count: int, may_write_in_place: bool, last: bool) -> Writing:
        if may_write_in_place and self.room >= count:
            self.room -= count
            return "in place"
        self.room = 0
        return "discard" if last else "copy"

    def edits(self) -> tuple[list[Hook], dict[int, Float[Tensor, "batch head key"]]]:
        """The intervention's hooks, and what it adds to the attention scores of some layers."""
        if self.intervention is None:
            return [], {}
        emphasis = self.intervention.emphasis(self.ablated)
        added = emphasis.at(self.real.cumsum(-1) - 1) if emphasis else {}
        return self.intervention.hooks(self.ablated), added

    def _fused(self, added: dict[int, Tensor]) -> AbstractContextManager[None]:
        view = self.view
        layers = {view.model.blocks[i].attn: added.get(i) for i in view.attention_layers}
        split = view.wiring.shortcuts.split_attention
        return shortcuts.fused_attention(layers, view.backend.config, split)

    def _chunk_size(self, fused: bool) -> int:
        """The most new tokens q for which q × (width + q) cells stay within the budget."""
        cells = _MASK_CELLS if fused else _PATTERN_CELLS
        if self.view.device.type != "cpu":
            cells = self.view.budget // _BYTES_A_CELL
        cells //= len(self.real) * (1 if fused else self.view.n_heads)
        fits = (math.isqrt(self.width**2 + 4 * cells) - self.width) // 2
        return self.batching.chunk_size or min(max(fits, 64), self.view.batch_tokens // 2)

    def _keeper(self, layer: int) -> Callable[..., None]:
        def keep(module: Any, inputs: Any, output: Tensor) -> None:
            before = self.residuals.get(layer, output[:, :0])
            self.residuals[layer] = torch.cat([before, output], dim=1)

        return keep


def _padded(
    sequences: Sequence[Tokens],
) -> tuple[Int[Tensor, "batch pos"], Bool[Tensor, "batch pos"]]:
    """The tokens, padded on the right, and which of them are real."""
    lengths = [len(sequence) for sequence in sequences]
    width = max(lengths)
    rows = [[*sequence, *[0] * (width - len(sequence))] for sequence in sequences]
    real = torch.arange(width) < torch.tensor(lengths)[:, None]
    return torch.tensor(rows, dtype=torch.long), real
