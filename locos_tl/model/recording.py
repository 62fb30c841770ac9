"""Record a few attention rows of a pass: all that φ needs."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from locos_tl.errors import warn
from locos_tl.maths.statistics import seeded
from locos_tl.model.capture import Layer, Rows
from locos_tl.model.hooks import attention_hook, block_hook, savers
from locos_tl.model.network import Network
from locos_tl.model.protocol import Hook
from locos_tl.model.stream import Stream, Tokens
from locos_tl.model.whole import saving_outputs
from locos_tl.model.write_factors import Write, is_edited, measured_factors, write_of


class Recording:
    """Feeds a stream, keeping the attention rows at `columns` and the logits at `logits_at`.

    `layers` are those whose heads are of interest, if not all. `unembed` is that of `Stream.feed`.
    """

    def __init__(
        self,
        stream: Stream,
        sequences: Sequence[Tokens],
        columns: Sequence[int],
        logits_at: Sequence[int] = (),
        *,
        layers: Sequence[int] | None = None,
        unembed: bool = True,
    ) -> None:
        self.net = stream.net
        self.stream = stream
        self._sequences = sequences
        self._read_before = stream.real.sum(-1).tolist()
        self._layers = self.net.attention_layers if layers is None else layers
        self._index = {column: i for i, column in enumerate(columns)}
        wiring = self.net.wiring
        self._norms = [norm for norm in (*wiring.attention_norms, wiring.final_norm) if norm]
        self._parts: dict[str, list[Tensor]] = defaultdict(list)
        n_keys = stream.width + max(map(len, sequences))
        shape = (len(sequences), *self.net.shape, len(columns), n_keys)
        self._patterns = torch.zeros(shape, device=self.net.device)
        self.logits = self._feed(logits_at, unembed=unembed, partly_fused=layers is not None)

    def _feed(self, logits_at: Sequence[int], **options: Any) -> Tensor:
        return self.stream.feed(self._sequences, logits_at, observe=self._hooks, **options)

    def _hooks(self, chunk: range) -> list[Hook]:
        columns = [column - chunk.start for column in self._index if column in chunk]
        if not columns:
            return []

        def saver(name: str) -> Hook:
            def save(x: Tensor, hook: Any) -> None:
                self._parts[name].append(x[:, columns].to(self.net.device))

            return name, save

        def pattern_saver(layer: int) -> Hook:
            first = self._index[chunk.start + columns[0]]
            target = self._patterns[:, layer, :, first : first + len(columns)]

            def save(pattern: Tensor, hook: Any) -> None:
                target[..., : pattern.shape[-1]] = pattern[:, :, columns]

            return attention_hook(layer, "pattern"), save

        hooks = [pattern_saver(layer) for layer in self._layers]
        hooks += [saver(f"{norm.path}.hook_scale") for norm in self._norms]
        if self.net.is_gated:
            hooks += [saver(attention_hook(layer, "q_gate")) for layer in self._layers]
        return hooks

    def _saved(self, name: str, index: int, columns: Sequence[int]) -> Float[Tensor, "row *rest"]:
        whole = torch.cat([part[index] for part in self._parts[name]])
        return whole[[self._index[column] for column in columns]].float()

    def pattern(
        self, index: int, columns: Sequence[int], n_keys: int
    ) -> Float[Tensor, "layer head row key"]:
        """One sequence's attention from `columns` to its first `n_keys` tokens."""
        every = self._patterns[index, ..., self.stream.span(index, n_keys)]
        at = [self._index[column] for column in columns]
        if at and at[-1] - at[0] + 1 == len(at):  # a view, which takes no memory
            return every[:, :, at[0] : at[-1] + 1]
        return every[:, :, at]

    def rows(self, index: int, columns: Sequence[int], n_keys: int) -> Rows:
        pattern = self.pattern(index, columns, n_keys)
        values = self.values(index, n_keys)
        layers = self.read_by_layer(index, columns, pattern, values)
        scales = {x: self._saved(f"{x.path}.hook_scale", index, columns) for x in self._norms}
        mixer_inputs = {number: values[number] for number in self.net.mixers}
        positions = [self._read_before[index] + column for column in columns]
        factors = self._factors(layers, columns)
        return Rows(self.net, positions, pattern, layers, mixer_inputs, scales, *factors)

    def read_by_layer(
        self, index: int, columns: Sequence[int], pattern: Tensor, values: dict[int, Tensor]
    ) -> list[Layer]:
        layers = []
        for number in self._layers:
            v = values[number]
            gate = None
            if self.net.is_gated:
                logits = self._saved(attention_hook(number, "q_gate"), index, columns)
                gate = logits.sigmoid().unflatten(-1, (self.net.n_heads, -1)).to(v.device)
            layers.append(Layer(number, pattern[number].to(v.device), v, gate))
        return layers

    def values(self, index: int, n_keys: int) -> dict[int, Tensor]:
        """Each layer's values, or a mixer's inputs. The cache has them, also of a shared prefix."""
        past = self.stream.row(index, n_keys).past
        values = {number: past[number][1][0].transpose(0, 1) for number in self._layers}
        return values | {number: past[number][0][0, 0] for number in self.net.mixers}

    def _factors(
        self, layers: list[Layer], columns: Sequence[int]
    ) -> Float[Tensor, "2 layer head row"]:
        return self.net.even_factors[..., None].expand(2, -1, -1, len(columns))


class WholeRecording(Recording):
    """One sequence under a hook of the user's. If a hook edits a write, a second pass with nudged
    attention shows what it does to it."""

    def _feed(self, logits_at: Sequence[int], **options: Any) -> Tensor:
        net = self.net
        self._before_the_pass = self.stream.repeat(1)
        self._at = [self._read_before[0] + column for column in self._index]
        self._path = _hooked_on_the_direct_path(net)
        self._seen: dict[str, Tensor] = {}  # after the user's hooks, at every position
        self._unedited: dict[str, Tensor] = {}  # before them
        outputs = [attention_hook(layer, "v") for layer in self._layers]
        outputs += [block_hook(layer, "attn_out") for layer in self._layers]
        others = [attention_hook(layer, "z") for layer in self._layers]
        others += [f"{path}.hook_in" for path in net.mixers.values()]
        with (
            net.hooks.attached(savers(self._path, self._unedited, _first_row), first=True),
            net.hooks.attached(savers(others + self._path, self._seen, _first_row)),
            saving_outputs(net, outputs, self._seen),
        ):
            return super()._feed(logits_at, **options)

    def values(self, index: int, n_keys: int) -> dict[int, Tensor]:
        net = self.net
        values = {}
        for layer in self._layers:
            v = self._seen[attention_hook(layer, "v")][:n_keys]
            values[layer] = v.reshape(n_keys, -1, net.d_head)
        for layer, path in net.mixers.items():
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
        net = self.net
        factors = torch.ones(2, *net.shape, len(columns), device=net.device)
        writes = self.writes(layers, columns)
        edited = [layer for layer, write in writes.items() if is_edited(net, layer, write)]
        if edited:
            nudged = self._nudged
            n_keys = len(layers[0].v)
            pattern = nudged.pattern(0, columns, n_keys)
            read = nudged.read_by_layer(0, columns, pattern, nudged.values(0, n_keys))
            nudged_writes = nudged.writes(read, columns)
            for layer in edited:
                factors[:, layer] = measured_factors(
                    net, layer, writes[layer], nudged_writes[layer]
                )
        self._warn_of_the_direct_path()
        return factors

    @cached_property
    def _nudged(self) -> "WholeRecording":
        nudge = _nudge(self._at)
        nudges = [(attention_hook(layer, "pattern"), nudge) for layer in self._layers]
        with self.net.hooks.attached(nudges):
            stream = self._before_the_pass.repeat(1)
            return WholeRecording(stream, self._sequences, list(self._index), layers=self._layers)

    def edit_at(self, name: str) -> Float[Tensor, "row d"]:
        return (self._seen[name] - self._unedited[name])[self._at].float()

    def _warn_of_the_direct_path(self) -> None:
        """A hook that adds a vector, as steering does, leaves the earlier writes as they are."""
        for name in self._path:
            if not self.edit_at(name).any():
                continue
            uneven = (self.edit_at(name) - self._nudged.edit_at(name)).norm()
            if uneven > self.net.tolerance * self._seen[name][self._at].float().norm():
                warn(
                    f"A hook edits {name}, between the heads and the logits. φ is what the heads "
                    "wrote before that edit, so it no longer adds up to the logit."
                )


def recording_of(stream: Stream, *arguments: Any, **options: Any) -> Recording:
    """A `Recording` of the kind that the stream needs."""
    kind = WholeRecording if stream.net.reads_whole else Recording
    return kind(stream, *arguments, **options)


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


def _hooked_on_the_direct_path(net: Network) -> list[str]:
    path = [
        block_hook(layer, name)
        for layer in range(net.n_layers)
        for name in ("resid_pre", "resid_mid", "resid_post")
    ]
    path += [name for name in net.hooks.points if name.startswith(("ln_final.", "unembed."))]
    # Nothing is written before the first block, and φ follows an edited scale.
    path = [name for name in path[1:] if name in net.hooks and not name.endswith("hook_scale")]
    return [name for name in path if net.hooks.points[name].fwd_hooks]
