"""Reading under a hook of the user's.

Such a hook may pick positions or rows, as `x[:, -1]` and `z[0]` do, and no probe could tell. So it
is never shown a piece or a batch. Each prediction comes from one plain pass over that sequence so
far, as with `model.run_with_hooks`.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from locos_tl.heads import Marks
from locos_tl.model import Hook, Tokens
from locos_tl.model.intervening.head_edits import Intervention, score_hooks
from locos_tl.model.intervening.places import reading
from locos_tl.model.running.batch import Batch, ChunkHooks
from locos_tl.model.view import internals
from locos_tl.model.view.model_view import ModelView


@dataclass
class WholeBatch(Batch):
    """A batch that keeps only its tokens, and runs the model on all of a row's in each pass."""

    sequences: list[list[int]]
    unedited: list[int]  # how many first tokens of each row came before the intervention

    @property
    def lengths(self) -> list[int]:
        return [len(tokens) for tokens in self.sequences]

    def _of_rows(self, rows: Sequence[int]) -> "WholeBatch":
        return replace(
            self,
            per_row=[self.per_row[row] for row in rows],
            marks=[self.marks[row] for row in rows],
            sequences=[self.sequences[row] for row in rows],
            unedited=[self.unedited[row] for row in rows],
        )

    def row(self, index: int, length: int | None = None) -> "WholeBatch":
        tokens = self.sequences[index][:length]
        unedited = min(self.unedited[index], len(tokens))
        return replace(self._of_rows([index]), sequences=[tokens], unedited=[unedited])

    def repeat(self, count: int) -> "WholeBatch":
        return self._of_rows(list(range(len(self.sequences))) * count)

    def beside(self, others: Sequence["WholeBatch"], room: int) -> "WholeBatch":
        rows = [self, *others]
        return replace(
            self,
            per_row=[row.per_row[0] for row in rows],
            marks=[row.marks[0] for row in rows],
            sequences=[row.sequences[0] for row in rows],
            unedited=[row.unedited[0] for row in rows],
        )

    def drop_rows(self, dropped: Collection[int]) -> list[int]:
        left = [row for row in range(len(self.sequences)) if row not in dropped]
        vars(self).update(vars(self._of_rows(left)))
        return left

    def under(self, intervention: Intervention, per_row: list[Any]) -> "WholeBatch":
        return replace(self, intervention=intervention, per_row=per_row, unedited=self.lengths)

    def feed(
        self,
        sequences: Sequence[Tokens],
        columns: Sequence[int] = (),
        *,
        observe: ChunkHooks | None = None,
        edit: ChunkHooks | None = None,
        unembed: bool = True,
        gradients: bool = False,
        **options: Any,
    ) -> Float[Tensor, "batch column d_out"]:
        """Read on. Plain logits take a pass for each column; all else one pass of one row."""
        before = self.lengths
        self.sequences = [[*old, *new] for old, new in zip(self.sequences, sequences, strict=True)]
        if edit or observe or not unembed:
            [count] = before
            new = range(len(sequences[0]))
            hooks = (edit(new) if edit else []) + (observe(new) if observe else [])
            positions = [count + column for column in columns]
            how = {"unembed": unembed, "gradients": gradients}
            result = self.one_pass(positions, from_position(count, hooks), **how)[None]
        elif columns:
            rows = []
            for row, count in enumerate(before):
                so_far = [self.row(row, count + column + 1) for column in columns]
                rows.append(torch.cat([x.one_pass([x.width - 1], []) for x in so_far]))
            result = torch.stack(rows)
        else:
            result = torch.zeros(len(sequences), 0, 0)
        self.view.require_finite(result, "logits")
        return result

    def one_pass(
        self, positions: list[int], hooks: list[Hook], **options: bool
    ) -> Float[Tensor, "position d_out"]:
        """One pass over a single row, under its intervention and those hooks."""
        [tokens] = self.sequences
        intervening, added = self.edits(torch.arange(len(tokens))[None])
        intervening = from_position(self.unedited[0], intervening + score_hooks(added))
        with self.view.hooks.attached(intervening + hooks):
            return whole_pass(self.view, tokens, self.marks[0], positions, **options)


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
    marks: Marks,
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
        stack.enter_context(reading(torch.ones(1, len(tokens), dtype=torch.bool), [marks]))
        stack.enter_context(view.pinned(len(tokens)))
        stack.enter_context(view.inference(gradients))
        stack.enter_context(view.fast_products(gradients))
        if gradients:
            stack.enter_context(_with_copies_to_edit(view))
        logits = view.model(ids, attention_mask=torch.ones_like(ids), **options)
    output = logits if unembed else normed[0]
    return (output[0, positions] if needs_every_logit else output[0]).float()


def _with_copies_to_edit(view: ModelView) -> AbstractContextManager[None]:
    """A block in which hooks get copies, as the backward pass needs the originals."""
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
