"""Sequences that a bridge reads with the small cache, for our own decoder."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from locos_tl.heads import Marks
from locos_tl.model import Hook, Tokens
from locos_tl.model.intervening.head_edits import Nudge, Nudges
from locos_tl.model.intervening.places import reading
from locos_tl.model.running.whole import from_position, whole_pass
from locos_tl.model.small_cache.group import Rule
from locos_tl.model.small_cache.row import CacheRow, Conversations
from locos_tl.model.view import internals
from locos_tl.model.view.devices import return_freed_memory
from locos_tl.model.view.model_view import ModelView


class SmallBatch:
    """Sequences of one length, each under a rule of its own. It starts as one, with no tokens."""

    def __init__(self, view: ModelView, rule: Rule, marks: Marks) -> None:
        self.view = view
        self._marks = marks
        row = CacheRow(rule, view.small_cache.shapes)
        self._conversations = Conversations(view.small_cache.decoder, [row], rereads=False)
        self._cache = view.small_cache.new_cache(self._conversations)
        self._tokens: list[list[int]] = [[]]
        self._hooks: list[Hook] = []
        self._hooked_from = 0

    @property
    def rows(self) -> list[CacheRow]:
        return self._conversations.rows

    def nudge(self, nudges: Nudges, nudge: Nudge, start: int) -> None:
        """Steer a single row from that position on."""
        [row] = self.rows
        row.emphasis = nudges.emphasis([nudge])
        row.emphasis_from = start if row.emphasis else 0
        self._hooks = nudges.hooks([nudge])
        self._hooked_from = start

    def under(self, rules: Sequence[Rule]) -> SmallBatch:
        """A single row that has kept everything, as each of those rules would hold it."""
        twin = self.copied()
        twin.take([0] * len(rules))
        for row, rule in zip(twin.rows, rules, strict=True):
            row.adopt(rule)
        return twin

    def copied(self) -> SmallBatch:
        return copy.deepcopy(self, {id(self.view): self.view})

    def feed(self, tokens: Tokens, columns: list[int]) -> Float[Tensor, "row column d_vocab"]:
        """Read the same tokens in every row, and give the logits after some of them."""
        view = self.view
        is_begun = bool(self._tokens[0])
        if is_begun and view.mixers and not view.wiring.shortcuts.carry_states:
            steps = [self.step([token] * len(self.rows)) for token in tokens]
            return torch.stack(steps, dim=1)[:, columns]
        return self._read([tokens] * len(self.rows), columns)

    def step(self, tokens: Sequence[int]) -> Float[Tensor, "row d_vocab"]:
        return self._read([[token] for token in tokens], [0])[:, 0]

    def drop_rows(self, dropped: Collection[int]) -> list[int]:
        left = [number for number in range(len(self.rows)) if number not in dropped]
        if dropped and left:
            self.take(left)
        return left

    def take(self, rows: list[int]) -> None:
        self._tokens = [self._tokens[row] for row in rows]
        self._take_rows(rows)

    def _take_rows(self, rows: list[int]) -> None:
        self._cache.reorder_cache(torch.tensor(rows))

    def _read(self, new: Sequence[Tokens], columns: list[int]) -> Tensor:
        view = self.view
        start = len(self._tokens[0])
        self._tokens = [[*old, *own] for old, own in zip(self._tokens, new, strict=True)]
        logits = self._logits(new, start, columns)
        view.require_finite(logits, "logits")
        return logits

    def _logits(self, new: Sequence[Tokens], start: int, columns: list[int]) -> Tensor:
        view = self.view

        def run() -> Tensor:
            tokens = torch.tensor(new, device=view.device)
            positions = torch.arange(start, start + tokens.shape[1], device=view.device)
            options = self._options(self._cache)
            real = torch.ones(len(new), start + tokens.shape[1], dtype=torch.bool)
            with reading(real, [self._marks] * len(new)), _in_pieces(view, tokens.shape[1]):
                return view.model(tokens, position_ids=positions.expand_as(tokens), **options)

        with view.hooks.attached(from_position(max(0, self._hooked_from - start), self._hooks)):
            logits = view.outputs_of(run, columns)
        assert logits is not None
        return logits

    def _options(self, cache: object) -> dict[str, Any]:
        name = internals.cache_argument(self.view.backend.root)
        return {"use_cache": True, "output_attentions": False, name: cache}


class WholeSmallBatch(SmallBatch):
    """A `SmallBatch` under a user's hook: each prediction is a pass over a whole sequence.

    In that pass, a row repeats the drops that it made before, each at its position.
    """

    def __init__(self, view: ModelView, rule: Rule, marks: Marks) -> None:
        super().__init__(view, rule, marks)
        self.rows[0].drops = {}

    def _take_rows(self, rows: list[int]) -> None:
        self._conversations.rows = [self.rows[row].copied() for row in rows]

    def _logits(self, new: Sequence[Tokens], start: int, columns: list[int]) -> Tensor:
        positions = [start + column for column in columns]
        return torch.stack([self._whole(row, positions) for row in range(len(new))])

    def _whole(self, number: int, positions: list[int]) -> Float[Tensor, "column d_vocab"]:
        """A pass for each position. The row goes on from the last."""
        view = self.view
        logits = []
        for position in positions:
            row = self.rows[number].rewound()
            cache = view.small_cache.new_cache(Conversations(view.small_cache.decoder, [row]))
            tokens = self._tokens[number][: position + 1]
            with view.hooks.attached(from_position(self._hooked_from, self._hooks)):
                logits.append(
                    whole_pass(view, tokens, self._marks, [position], **self._options(cache))
                )
        self.rows[number] = row
        return torch.cat(logits)


def small_batch(view: ModelView, rule: Rule, marks: Marks) -> SmallBatch:
    """An empty batch with the small cache, of the kind that the model's hooks allow."""
    return (WholeSmallBatch if view.reads_whole else SmallBatch)(view, rule, marks)


@contextmanager
def _in_pieces(view: ModelView, n_tokens: int) -> Iterator[None]:
    """Run MLPs and norms on some tokens at a time, as a whole prompt is read in one pass."""

    def by_piece(forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        output = torch.empty_like(x)
        for first in range(0, n_tokens, size):
            piece = slice(first, first + size)
            output[:, piece] = forward(x[:, piece])
        if x.is_cpu:
            return_freed_memory()
        return output

    size = view.batch_tokens // 2
    with ExitStack() as stack:
        # An edit of chosen tokens takes those that it sees for the last of the pass.
        for block in view.model.blocks if n_tokens > size and not view.choices else []:
            parts = [getattr(block, name, None) for name in ("ln1", "ln2")]
            mlp = getattr(block, "mlp", None)
            if mlp is not None and "out" in mlp.submodules:  # a plain one, with no experts
                parts.append(mlp)
            for part in filter(None, parts):
                forward = partial(by_piece, part.forward)
                stack.enter_context(internals.swapped(part, "forward", forward))
        yield


class SteeredRows:
    """Prompts of any lengths, each in a pass of its own, and nudged from its last token on.

    The first step brings that token, and reads the whole prompt with it.
    """

    def __init__(
        self,
        view: ModelView,
        prompts: Sequence[Tokens],
        marks: Sequence[Marks],
        nudges: Nudges,
        each: Sequence[Nudge],
    ) -> None:
        self._small = view.small_cache
        self._unread = [list(prompt[:-1]) for prompt in prompts]
        self._batches = [small_batch(view, self._small.rule, own) for own in marks]
        for batch, nudge, unread in zip(self._batches, each, self._unread, strict=True):
            batch.nudge(nudges, nudge, len(unread))

    def step(self, tokens: Sequence[int]) -> Float[Tensor, "row d_vocab"]:
        logits = []
        for batch, unread, token in zip(self._batches, self._unread, tokens, strict=True):
            logits.append(batch.feed([*unread, token], [len(unread)])[0])
            unread.clear()
        self._small.note([batch.rows[0] for batch in self._batches])
        return torch.cat(logits)

    def drop_rows(self, dropped: Collection[int]) -> list[int]:
        left = [number for number in range(len(self._batches)) if number not in dropped]
        self._batches = [self._batches[number] for number in left]
        self._unread = [[] for _ in left]
        return left
