"""`CachedBatch`: a batch that keeps its keys and values, and reads on in chunks.

A key or value that has been written is never changed. So a `row`, a prefix of it and a `repeat`
are all views of the same tensors, and cost no memory. A batch may also own some `room`: spare
columns after its last, into which it alone writes new tokens without copying the old ones.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from locos_tl.heads import Marks
from locos_tl.model import Hook, KeysOrValues, Past, Tokens
from locos_tl.model.intervening.head_edits import Intervention, score_hooks
from locos_tl.model.intervening.places import reading
from locos_tl.model.intervening.token_edits import KnockOut
from locos_tl.model.running import mixers
from locos_tl.model.running.batch import Batch, Batching, ChunkHooks
from locos_tl.model.view import internals
from locos_tl.model.view.backends import Writing
from locos_tl.model.view.model_view import ModelView
from locos_tl.model.view.wiring import ScoreEdits, fused_attention, starting_at

# Query × key cells in one chunk on a CPU: of the pattern over all heads, or of fused attention's
# mask. An accelerator takes a cell for every so many bytes of its budget.
_BYTES_A_CELL = 4
_PATTERN_CELLS = 2**23
_MASK_CELLS = 2**25
ROOM = 32  # tokens that are decoded before a cache is copied to a larger one, at the least

LayerInput = tuple[int, Float[Tensor, "batch new d_model"]]  # a layer, and what goes into it


@dataclass
class CachedBatch(Batch):
    """The keys and values of each row so far."""

    past: Past
    real: Bool[Tensor, "batch pos"]  # False at padding
    residuals: dict[int, Tensor] = field(default_factory=dict)  # the inputs of some layers
    room: int = 0
    states: mixers.States = field(default_factory=dict)  # of a hybrid model's recurrent layers

    @classmethod
    def empty(
        cls,
        view: ModelView,
        batching: Batching,
        marks: Sequence[Marks],
        intervention: Intervention | None = None,
        per_row: Sequence[Any] = (),
    ) -> CachedBatch:
        """A batch that has read nothing, with a row for each item of `marks`."""
        real = torch.zeros(len(marks), 0, dtype=torch.bool)
        rows = list(per_row or [()] * len(marks)), list(marks)
        return cls(view, batching, intervention, *rows, view.empty_past(len(marks)), real)

    @property
    def lengths(self) -> list[int]:
        return self.real.sum(-1).tolist()

    @property
    def width(self) -> int:
        return self.real.shape[1]

    # Cutting and joining rows

    def span(self, index: int, length: int | None = None) -> slice:
        start = int((self.real[index].cumsum(0) == 0).sum())
        return slice(start, start + (self.lengths[index] if length is None else length))

    def row(self, index: int, length: int | None = None) -> CachedBatch:
        one = slice(index, index + 1)
        span = self.span(index, length)
        return replace(
            self,
            past=[(k[one, :, span], v[one, :, span]) for k, v in self.past],
            real=self.real[one, span],
            per_row=self.per_row[one],
            marks=self.marks[one],
            residuals={layer: x[one, span] for layer, x in self.residuals.items()},
            room=0,
            states=mixers.of_rows(self.states, [index]) if span.stop == self.width else {},
        )

    def repeat(self, count: int) -> CachedBatch:
        rows = list(range(len(self.real))) * count
        shape = (len(rows), -1, -1, -1)
        return replace(
            self,
            past=[(k.expand(shape), v.expand(shape)) for k, v in self.past],
            real=self.real.expand(len(rows), -1),
            per_row=self.per_row * count,
            marks=self.marks * count,
            residuals={},
            room=0,
            states=mixers.of_rows(self.states, rows),
        )

    def beside(self, others: Sequence[CachedBatch], room: int) -> CachedBatch:
        """These single rows as one batch. Shorter rows are padded on the left."""
        if not others and self.room >= room:  # no copy is needed, and the room changes its owner
            heir = replace(self.row(0), residuals={}, room=self.room)
            self.room = 0
            return heir
        rows = [self, *others]
        width = max(row.width for row in rows)
        if not self.view.backend.writes_in_place:
            room = 0
        past = []
        for pairs in zip(*(row.past for row in rows), strict=True):
            keys, values = zip(*pairs, strict=True)
            past.append((_left_padded(keys, width, room), _left_padded(values, width, room)))
        return replace(
            self,
            past=past,
            real=torch.stack([torch.arange(width) >= width - row.width for row in rows]),
            per_row=[row.per_row[0] for row in rows],
            marks=[row.marks[0] for row in rows],
            residuals={},
            room=room,
            states=mixers.stacked_states([row.states for row in rows]),
        )

    def drop_rows(self, dropped: Collection[int]) -> list[int]:
        """Remove some rows. The last rows move into the gaps.

        This alone does change tensors, so it is for a `stacked` batch that has given out no row.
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
        self.per_row = [self.per_row[row] for row in order]
        self.marks = [self.marks[row] for row in order]
        return order

    def take_layers_below(self, layer: int, donor: CachedBatch) -> None:
        """Fill in the layers that this row skipped, from a row that has computed them."""
        self.past[:layer] = donor.past[:layer]
        self.states |= {i: state for i, state in donor.states.items() if i < layer}
        self.residuals |= {i: x for i, x in donor.residuals.items() if i <= layer}

    # Reading

    def step(self, tokens: Sequence[int]) -> Float[Tensor, "batch d_vocab"]:
        if self.view.backend.writes_in_place and not self.room:  # or each step copies the cache
            first, *others = (self.row(row) for row in range(len(self.real)))
            larger = first.beside(others, room=max(ROOM, self.width // 32))
            self.past, self.real, self.room = larger.past, larger.real, larger.room
            self.states = larger.states
        return super().step(tokens)

    def feed(  # type: ignore[override]
        self,
        sequences: Sequence[Tokens],
        columns: Sequence[int] = (),
        *,
        observe: ChunkHooks | None = None,
        edit: ChunkHooks | None = None,
        unembed: bool = True,
        gradients: bool = False,
        keep_residuals: Collection[int] = (),
        start: LayerInput | None = None,
        last: bool = False,
    ) -> Float[Tensor, "batch column d_out"]:
        """Read the sequences a chunk at a time. See `Batch.feed`.

        Args:
            keep_residuals: The layers whose inputs are added to `residuals`.
            start: Skip the layers below this one. Their keys and values are then meaningless,
                until `take_layers_below` is called.
            last: The batch will not be used again, so the new keys and values are not kept.
        """
        tokens, real = _right_padded(sequences)
        carries_states = self.view.wiring.shortcuts.carry_states and not gradients
        first_layer = start[0] if start else 0
        self.states = {i: x for i, x in self.states.items() if carries_states and i >= first_layer}
        if gradients or start:  # neither can write in place
            self.room = 0

        outputs = []
        for chunk in self._chunks(tokens.shape[1], needs_patterns=observe is not None):
            new = slice(chunk.start, chunk.stop)
            self.real = torch.cat([self.real, real[:, new]], dim=1)
            wanted = [column - chunk.start for column in columns if column in chunk]
            watching = observe(chunk) if observe else []
            with (
                reading(self.real, self.marks),
                self._hooked(len(chunk), edit(chunk) if edit else [], watching),
                mixers.reading(self.view, self.real, self.states if carries_states else None),
                self._with_residuals(start and (start[0], start[1][:, new]), keep_residuals),
            ):
                output = self.view.step(
                    tokens[:, new],
                    self.real,
                    self.past,
                    [0] if watching and not wanted else wanted,  # to run on to the final norm
                    unembed=unembed and bool(wanted),
                    gradients=gradients,
                    how=self._writing(len(chunk), last and chunk.stop == tokens.shape[1]),
                )
            if wanted and output is not None:
                outputs.append(output)
            # The libraries read the length so far from the first layer's keys.
            self.past[:first_layer] = [self.past[-1]] * first_layer
        result = torch.cat(outputs, dim=1) if outputs else torch.zeros(len(sequences), 0, 0)
        self.view.require_finite(result, "logits")
        return result

    @property
    def _may_fuse(self) -> bool:
        return self.batching.fuse and self.view.wiring.shortcuts.fuse_attention

    def _chunks(self, count: int, needs_patterns: bool) -> Iterator[range]:
        """Pieces of `count` new tokens. Each is sized once the one before it has been read."""
        done = 0
        while done < count:
            end = min(count, done + self._chunk_size(self._may_fuse and not needs_patterns))
            yield range(done, end)
            done = end

    def _chunk_size(self, fused: bool) -> int:
        """The most new tokens q for which q × (width + q) cells stay within the budget."""
        cells = _MASK_CELLS if fused else _PATTERN_CELLS
        if self.view.device.type != "cpu":
            cells = self.view.budget // _BYTES_A_CELL
        cells //= len(self.real) * (1 if fused else self.view.n_heads)
        fits = (math.isqrt(self.width**2 + 4 * cells) - self.width) // 2
        return self.batching.chunk_size or min(max(fits, 64), self.view.batch_tokens // 2)

    @contextmanager
    def _hooked(self, n_new: int, editing: list[Hook], watching: list[Hook]) -> Iterator[None]:
        """Put the intervention and those hooks in force, with fused attention if they allow it."""
        view = self.view
        intervening, added = self.edits(self.real.cumsum(-1) - 1)
        knock_outs: dict[int, list[KnockOut]] = {layer: [] for layer in view.attention_layers}
        for name, hook in [*view.token_hooks, *intervening]:
            if isinstance(hook, KnockOut):
                knock_outs[int(name.split(".")[1])].append(hook)
        can_add = n_new == 1 and not any(knock_outs.values())
        if self._may_fuse and not watching and (can_add or not added):
            layers = {
                view.model.blocks[layer].attn: ScoreEdits(added.get(layer), own)
                for layer, own in knock_outs.items()
            }
            with (
                view.hooks.attached(intervening + editing),
                fused_attention(layers, view.backend.config),
            ):
                yield
        else:
            with view.hooks.attached(intervening + score_hooks(added) + editing + watching):
                yield

    @contextmanager
    def _with_residuals(self, start: LayerInput | None, keep: Collection[int]) -> Iterator[None]:
        """Give one layer its input, and save the inputs of others."""

        def save(layer: int, module: Any, inputs: Any, output: Tensor) -> None:
            before = self.residuals.get(layer, output[:, :0])
            self.residuals[layer] = torch.cat([before, output], dim=1)

        with ExitStack() as stack:
            if start:
                stack.enter_context(starting_at(self.view.model, *start))
            for layer in keep:
                block = self.view.model.blocks[layer - 1]
                stack.enter_context(internals.after_module(block, partial(save, layer)))
            yield

    def _writing(self, count: int, is_last: bool) -> Writing:
        """How the keys and values of `count` new tokens join the cache."""
        if self.room >= count:
            self.room -= count
            return "in place"
        self.room = 0
        return "discard" if is_last else "copy"


def _left_padded(rows: Sequence[KeysOrValues], width: int, room: int) -> KeysOrValues:
    """Single rows as one tensor, which is a view with `room` spare columns after its end."""
    if len(rows) == 1 and not room:
        return rows[0]
    _, n_kv_heads, _, d_head = rows[0].shape
    batch = rows[0].new_empty(len(rows), n_kv_heads, width + room, d_head)[:, :, :width]
    for target, row in zip(batch, rows, strict=True):
        padding = width - row.shape[2]
        target[:, :padding] = 0
        target[:, padding:] = row[0]
    return batch


def _right_padded(
    sequences: Sequence[Tokens],
) -> tuple[Int[Tensor, "batch pos"], Bool[Tensor, "batch pos"]]:
    """The tokens, padded on the right, and which of them are real."""
    lengths = [len(sequence) for sequence in sequences]
    width = max(lengths)
    rows = [[*sequence, *[0] * (width - len(sequence))] for sequence in sequences]
    real = torch.arange(width) < torch.tensor(lengths)[:, None]
    return torch.tensor(rows, dtype=torch.long), real
