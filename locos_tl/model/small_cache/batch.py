"""Sequences that a bridge reads with the small cache, in chunks and then token by token."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from locos_tl.model.observing.rows import Layer, Rows
from locos_tl.model.observing.write_factors import apparent_factors, write_of
from locos_tl.model.running.whole import from_position, whole_pass
from locos_tl.model.small_cache.cache import SmallCache
from locos_tl.model.view import internals
from locos_tl.model.view.hook_points import attention_hook, joined, savers
from locos_tl.model.view.model_view import ModelView
from locos_tl.model.view.protocol import Hook, Tokens


class SmallRow:
    """One sequence with a small cache of its own. `hooks` run from its first step on."""

    def __init__(self, view: ModelView, small: SmallCache) -> None:
        self.view = view
        self.small = small
        self.hooks: Sequence[Hook] = ()
        self.cache = small.new_cache()
        self._tokens: list[int] = []
        self._prompt_length = 0

    def copied(self) -> SmallRow:
        twin = copy.copy(self)
        twin.cache = copy.deepcopy(self.cache)
        return twin

    def read(self, tokens: Tokens, chunk_size: int | None) -> None:
        self._prompt_length = len(tokens)
        if self.view.reads_whole:
            self._tokens = list(tokens)
            return
        size = chunk_size or self.view.batch_tokens // 2
        if self.view.mixers and not self.view.wiring.shortcuts.carry_states:
            size = max(len(tokens), 1)
        for start in range(0, len(tokens), size):
            self._pass(tokens[start : start + size], [])

    def step(self, token: int) -> Float[Tensor, " d_vocab"]:
        view = self.view
        if view.reads_whole:
            self._tokens = [*self._tokens, token]
            with view.hooks.attached(from_position(self._prompt_length, self.hooks)):
                logits = whole_pass(view, self._tokens, [len(self._tokens) - 1])[0]
        else:
            output = self._pass([token], [0])
            assert output is not None
            logits = output[0, 0]
        view.require_finite(logits, "logits")
        return logits

    def _pass(self, tokens: Tokens, columns: list[int]) -> Tensor | None:
        view = self.view
        positions = torch.arange(len(tokens), device=view.device) + len(self._tokens)
        self._tokens = [*self._tokens, *tokens]

        def run() -> Tensor:
            return view.model(
                torch.tensor([tokens], device=view.device),
                position_ids=positions[None],
                use_cache=True,
                output_attentions=False,
                **{internals.cache_argument(view.backend.root): self.cache},
            )

        with view.hooks.attached(self.hooks):
            return view.outputs_of(run, columns, unembed=bool(columns))

    def step_with_write(
        self, token: int, keys: Int[Tensor, " position"], heads: Bool[Tensor, "layer head"]
    ) -> tuple[Float[Tensor, " d_vocab"], Float[Tensor, " d_model"]]:
        """The logits, and what some heads write from some keys, as the final norm gives it out."""
        view = self.view
        layers = [layer for layer in view.attention_layers if heads[layer].any()]
        norms = [norm for norm in (*view.wiring.attention_norms, view.wiring.final_norm) if norm]
        names = [f"{norm.path}.hook_scale" for norm in norms]
        names += [attention_hook(layer, "z") for layer in layers]

        if view.is_gated:
            names += [attention_hook(layer, "q") for layer in layers]
        saved: dict[str, list[Tensor]] = {}
        hooks = savers(names, saved, lambda x: x[0].float())
        with view.hooks.attached(hooks), self.small.watching(layers, keys):
            logits = self.step(token)

        seen = joined(saved)
        factors = view.even_factors[..., None].clone()
        summaries = [self._summary(layer, seen) for layer in layers]
        for number, pattern, v, gate in summaries if view.reads_whole else ():
            z = seen[attention_hook(number, "z")]
            write = write_of(pattern, v, gate, z[-1:], None)
            factors[number] = apparent_factors(view, number, write, z, None)
        scales = {norm: seen[f"{norm.path}.hook_scale"][-1:] for norm in norms}
        rows = Rows(
            view, [len(self._tokens) - 1], torch.empty(0), summaries, {}, scales, factors, factors
        )
        return logits, rows.write_from(torch.tensor([True, False]), heads)[0]

    def _summary(self, layer: int, seen: dict[str, Tensor]) -> Layer:
        """The layer as if it had two keys: all the watched positions, and all the others."""
        attended = self.small.watched[layer]
        assert attended.from_watched is not None
        parts = [attended.from_watched, attended.z - attended.from_watched]
        v = torch.cat(parts)[:, :, -1].float()
        gate = None
        if self.view.is_gated:
            gate = seen[attention_hook(layer, "q")][-1:, 1::2].sigmoid()
        return Layer(layer, v.new_ones(self.view.n_heads, 1, 2), v, gate)


class SmallBatch:
    """A `Batch` for the decoder, in which each row takes a pass of its own."""

    def __init__(self, rows: list[SmallRow]) -> None:
        self.rows = rows

    def step(self, tokens: Sequence[int]) -> Float[Tensor, "row d_vocab"]:
        return self.step_with_writes(tokens, {}, torch.zeros(0))[0]

    def step_with_writes(
        self,
        tokens: Sequence[int],
        heads: Mapping[int, Bool[Tensor, "layer head"]],
        keys: Int[Tensor, " position"],
    ) -> tuple[Float[Tensor, "row d_vocab"], dict[int, Float[Tensor, " d_model"]]]:
        """For the rows that have `heads`, also what those write from the `keys`."""
        small = self.rows[0].small
        logits = []
        writes = {}
        held: Counter[int] = Counter()
        for number, (row, token) in enumerate(zip(self.rows, tokens, strict=True)):
            if number in heads:
                output, writes[number] = row.step_with_write(token, keys, heads[number])
            else:
                output = row.step(token)
            logits.append(output)
            held.update(small.held)
        small.held = dict(held)
        return torch.stack(logits), writes

    def drop_rows(self, dropped: Collection[int]) -> list[int]:
        left = [number for number in range(len(self.rows)) if number not in dropped]
        self.rows = [self.rows[number] for number in left]
        return left
