"""Record a few attention rows of a pass: all that φ needs."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, cast

import torch
from jaxtyping import Float
from torch import Tensor

from locos_tl.errors import warn
from locos_tl.maths.statistics import seeded
from locos_tl.model.observing.rows import Layer, Rows
from locos_tl.model.observing.write_factors import Write, is_edited, measured_factors, write_of
from locos_tl.model.running.batch import Batch
from locos_tl.model.running.cached_batch import CachedBatch
from locos_tl.model.running.whole import saving_outputs
from locos_tl.model.view.hook_points import attention_hook, block_hook, savers
from locos_tl.model.view.model_view import ModelView
from locos_tl.model.view.protocol import Hook, Tokens
from locos_tl.model.view.transfers import as_index


class Recording:
    """Feeds a batch, keeping the attention rows at `columns` and the logits at `logits_at`.

    `layers` are those whose heads are of interest, if not all. `unembed` is that of `feed`.
    """

    def __init__(
        self,
        cached: Batch,
        sequences: Sequence[Tokens],
        columns: Sequence[int],
        logits_at: Sequence[int] = (),
        *,
        layers: Sequence[int] | None = None,
        unembed: bool = True,
    ) -> None:
        self.view = cached.view
        self.cached = cached
        self._sequences = sequences
        self._read_before = cached.lengths
        self._layers = self.view.attention_layers if layers is None else layers
        self._index = {column: i for i, column in enumerate(columns)}
        wiring = self.view.wiring
        self._norms = [norm for norm in (*wiring.attention_norms, wiring.final_norm) if norm]
        self._parts: dict[str, list[Tensor]] = {}
        n_keys = cached.width + max(map(len, sequences))
        shape = (len(sequences), *self.view.shape, len(columns), n_keys)
        self._patterns = torch.zeros(shape, device=self.view.device)
        self.logits = self._feed(logits_at, unembed=unembed)

    def _feed(self, logits_at: Sequence[int], **options: Any) -> Tensor:
        return self.cached.feed(self._sequences, logits_at, observe=self._hooks, **options)

    def _hooks(self, chunk: range) -> list[Hook]:
        columns = [column - chunk.start for column in self._index if column in chunk]
        if not columns:
            return []

        def pattern_saver(layer: int) -> Hook:
            first = self._index[chunk.start + columns[0]]
            target = self._patterns[:, layer, :, first : first + len(columns)]

            def save(pattern: Tensor, hook: Any) -> None:
                target[..., : pattern.shape[-1]] = pattern[:, :, as_index(columns)]

            return attention_hook(layer, "pattern"), save

        names = [f"{norm.path}.hook_scale" for norm in self._norms]
        if self.view.is_gated:
            names += [attention_hook(layer, "q_gate") for layer in self._layers]
        hooks = savers(names, self._parts, lambda x: x[:, columns].to(self.view.device))
        return hooks + [pattern_saver(layer) for layer in self._layers]

    def _saved(self, name: str, index: int, columns: Sequence[int]) -> Float[Tensor, "row *rest"]:
        whole = torch.cat([part[index] for part in self._parts[name]])
        return whole[[self._index[column] for column in columns]].float()

    def pattern(
        self, index: int, columns: Sequence[int], n_keys: int
    ) -> Float[Tensor, "layer head row key"]:
        """One sequence's attention from `columns` to its first `n_keys` tokens."""
        every = self._patterns[index, ..., self.cached.span(index, n_keys)]
        return every[:, :, as_index([self._index[column] for column in columns])]

    def rows(self, index: int, columns: Sequence[int], n_keys: int) -> Rows:
        pattern = self.pattern(index, columns, n_keys)
        values = self.values(index, n_keys)
        layers = self.read_by_layer(index, columns, pattern, values)
        scales = {x: self._saved(f"{x.path}.hook_scale", index, columns) for x in self._norms}
        mixer_inputs = {number: values[number] for number in self.view.mixers}
        positions = [self._read_before[index] + column for column in columns]
        factors = self._factors(layers, columns)
        return Rows(self.view, positions, pattern, layers, mixer_inputs, scales, *factors)

    def read_by_layer(
        self, index: int, columns: Sequence[int], pattern: Tensor, values: dict[int, Tensor]
    ) -> list[Layer]:
        layers = []
        for number in self._layers:
            v = values[number]
            gate = None
            if self.view.is_gated:
                logits = self._saved(attention_hook(number, "q_gate"), index, columns)
                gate = logits.sigmoid().unflatten(-1, (self.view.n_heads, -1)).to(v.device)
            layers.append(Layer(number, pattern[number].to(v.device), v, gate))
        return layers

    def values(self, index: int, n_keys: int) -> dict[int, Tensor]:
        """Each layer's values, or a mixer's inputs. The cache has them, also of a shared prefix."""
        past = cast(CachedBatch, self.cached).row(index, n_keys).past
        values = {number: past[number][1][0].transpose(0, 1) for number in self._layers}
        return values | {number: past[number][0][0, 0] for number in self.view.mixers}

    def _factors(
        self, layers: list[Layer], columns: Sequence[int]
    ) -> Float[Tensor, "2 layer head row"]:
        return self.view.even_factors[..., None].expand(2, -1, -1, len(columns))


class WholeRecording(Recording):
    """One sequence under a hook of the user's. If a hook edits a write, a second pass with nudged
    attention shows what it does to it."""

    def _feed(self, logits_at: Sequence[int], **options: Any) -> Tensor:
        view = self.view
        self._before_the_pass = self.cached.repeat(1)
        self._at = [self._read_before[0] + column for column in self._index]
        self._path = _hooked_on_the_direct_path(view)
        before: dict[str, list[Tensor]] = {}  # the user's hooks
        after: dict[str, list[Tensor]] = {}
        outputs = [attention_hook(layer, "v") for layer in self._layers]
        outputs += [block_hook(layer, "attn_out") for layer in self._layers]
        others = [attention_hook(layer, "z") for layer in self._layers]
        others += [f"{path}.hook_in" for path in view.mixers.values()]
        with (
            view.hooks.attached(savers(self._path, before, _first_row), first=True),
            view.hooks.attached(savers(others + self._path, after, _first_row)),
            saving_outputs(view, outputs, after),
        ):
            logits = super()._feed(logits_at, **options)
        self._unedited = {name: passes[-1] for name, passes in before.items()}
        self._seen = {name: passes[-1] for name, passes in after.items()}
        return logits

    def values(self, index: int, n_keys: int) -> dict[int, Tensor]:
        view = self.view
        values = {}
        for layer in self._layers:
            v = self._seen[attention_hook(layer, "v")][:n_keys]
            values[layer] = v.reshape(n_keys, -1, view.d_head)
        for layer, path in view.mixers.items():
            values[layer] = self._seen[f"{path}.hook_in"][:n_keys]
        return values

    def writes(self, layers: list[Layer], columns: Sequence[int]) -> dict[int, Write]:
        at = [self._read_before[0] + column for column in columns]
        writes = {}
        for number, pattern, v, gate in layers:
            z = self._seen[attention_hook(number, "z")][at]
            output = self._seen[block_hook(number, "attn_out")][at]
            writes[number] = write_of(pattern, v, gate, z, output)
        return writes

    def _factors(
        self, layers: list[Layer], columns: Sequence[int]
    ) -> Float[Tensor, "2 layer head row"]:
        view = self.view
        factors = torch.ones(2, *view.shape, len(columns), device=view.device)
        writes = self.writes(layers, columns)
        edited = [layer for layer, write in writes.items() if is_edited(view, layer, write)]
        if edited:
            nudged = self._nudged
            n_keys = len(layers[0].v)
            pattern = nudged.pattern(0, columns, n_keys)
            read = nudged.read_by_layer(0, columns, pattern, nudged.values(0, n_keys))
            nudged_writes = nudged.writes(read, columns)
            for layer in edited:
                factors[:, layer] = measured_factors(
                    view, layer, writes[layer], nudged_writes[layer]
                )
        self._warn_of_the_direct_path()
        return factors

    @cached_property
    def _nudged(self) -> "WholeRecording":
        nudge = _nudge(self._at)
        nudges = [(attention_hook(layer, "pattern"), nudge) for layer in self._layers]
        with self.view.hooks.attached(nudges):
            cached = self._before_the_pass.repeat(1)
            return WholeRecording(cached, self._sequences, list(self._index), layers=self._layers)

    def edit_at(self, name: str) -> Float[Tensor, "row d"]:
        return (self._seen[name] - self._unedited[name])[self._at].float()

    def _warn_of_the_direct_path(self) -> None:
        """A hook that adds a vector, as steering does, leaves the earlier writes as they are."""
        for name in self._path:
            if not self.edit_at(name).any():
                continue
            uneven = (self.edit_at(name) - self._nudged.edit_at(name)).norm()
            if uneven > self.view.tolerance * self._seen[name][self._at].float().norm():
                warn(
                    f"A hook edits {name}, between the heads and the logits. φ is what the heads "
                    "wrote before that edit, so it no longer adds up to the logit."
                )


def recording_of(cached: Batch, *arguments: Any, **options: Any) -> Recording:
    """A `Recording` of the kind that the batch needs."""
    kind = WholeRecording if cached.view.reads_whole else Recording
    return kind(cached, *arguments, **options)


def _first_row(x: Tensor) -> Tensor:
    return x[0].clone()


def _nudge(positions: list[int]) -> Callable[..., Tensor]:
    def nudge(pattern: Float[Tensor, "1 head query key"], hook: Any) -> Tensor:
        rows = pattern[:, :, positions]
        pattern = pattern.clone()
        pattern[:, :, positions] = rows * (1.5 + torch.rand(rows.shape, generator=seeded(0))).to(
            rows
        )
        return pattern

    return nudge


def _hooked_on_the_direct_path(view: ModelView) -> list[str]:
    path = [
        block_hook(layer, name)
        for layer in range(view.n_layers)
        for name in ("resid_pre", "resid_mid", "resid_post")
    ]
    path += [name for name in view.hooks.points if name.startswith(("ln_final.", "unembed."))]
    # Nothing is written before the first block, and φ follows an edited scale.
    path = [name for name in path[1:] if name in view.hooks and not name.endswith("hook_scale")]
    return [name for name in path if view.hooks.points[name].fwd_hooks]
