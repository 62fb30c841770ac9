"""Record a few attention rows of a pass: all that φ needs."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from einops import einsum
from jaxtyping import Bool, Float
from torch import Tensor

from locos_tl.maths.contribution import head_output, through_norm
from locos_tl.model import edits
from locos_tl.model.hooks import attention_hook, block_hook
from locos_tl.model.network import Network
from locos_tl.model.protocol import Hook
from locos_tl.model.stream import Stream, Tokens
from locos_tl.model.wiring import Norm

Directions = Float[Tensor, "row d_model"]


class Layer(NamedTuple):
    """What one attention layer read at some query positions, on that layer's device."""

    number: int
    pattern: Float[Tensor, "head row key"]
    v: Float[Tensor, "key kv_head d_head"]
    gate: Float[Tensor, "row head d_head"] | None  # what multiplies pattern · v, if anything

    def gated(self, x: Float[Tensor, "row head d_head"]) -> Float[Tensor, "row head d_head"]:
        return x if self.gate is None else x * self.gate


@dataclass(frozen=True)
class Rows:
    """Some query positions of one sequence."""

    net: Network
    positions: list[int]
    pattern: Float[Tensor, "layer head row key"]
    layers: list[Layer]  # those that were recorded: by default, all that have heads
    mixer_inputs: dict[int, Float[Tensor, "key d_model"]]  # of the layers that have none
    scales: dict[Norm, Float[Tensor, "row 1"]]
    factors: Float[Tensor, "layer head"]  # on each head's write, from the user's hooks

    def stacked(self, parts: Sequence[Tensor]) -> Float[Tensor, "layer head *rest"]:
        """Something that splits by position, from each of `layers`, as one tensor."""
        result = self.net.by_layer(parts)
        result *= self.factors.reshape(*self.factors.shape, *[1] * (result.ndim - 2))
        self.net.require_finite(result, "attention or values")
        return result

    def through_norms(self, u: Directions) -> list[Directions]:
        """For each layer, the directions that read there what `u` reads as a logit."""
        wiring = self.net.wiring
        in_residual = self._before(wiring.final_norm, u) * wiring.logit_scale * wiring.write_scale
        return [self._before(norm, in_residual) for norm in wiring.attention_norms]

    def _before(self, norm: Norm | None, u: Directions) -> Directions:
        if norm is None:
            return u
        return through_norm(u, self.net.gain(norm).to(u), self.scales[norm].to(u), norm.centres)

    def write_from(
        self, keys: Bool[Tensor, " key"], heads: Bool[Tensor, "layer head"]
    ) -> Float[Tensor, "row d_model"]:
        """What some heads write from some keys, as it comes out of the final norm."""
        net = self.net
        weights = self.factors * heads.to(self.factors)
        total = torch.zeros(len(self.positions), net.model.cfg.d_model, device=net.device)
        for layer in self.layers:
            if heads[layer.number].any():
                z = layer.gated(head_output(layer.pattern * keys.to(layer.pattern), layer.v))
                chosen = z * weights[layer.number, :, None].to(z)
                write = einsum(chosen, net.W_O(layer.number).float(), "row h d, h d m -> row m")
                total += self._after(net.wiring.attention_norms[layer.number], write).to(total)
        return self._after(net.wiring.final_norm, total * net.wiring.write_scale)

    def _after(self, norm: Norm | None, x: Directions) -> Directions:
        """Through a norm whose scale is frozen."""
        if norm is None:
            return x
        if norm.centres:
            x = x - x.mean(-1, keepdim=True)
        return x * self.net.gain(norm).to(x) / self.scales[norm].to(x)

    def output_from(self, keys: Bool[Tensor, " key"]) -> Float[Tensor, "layer row head d_head"]:
        """The part of each head's z that comes from some keys."""
        parts = []
        for layer in self.layers:
            z = head_output(layer.pattern * keys.to(layer.pattern), layer.v)
            parts.append(layer.gated(z).transpose(0, 1))
        return self.stacked(parts).transpose(1, 2)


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
        self._read_before = stream.real.sum(-1).tolist()
        self._layers = self.net.attention_layers if layers is None else layers
        self._index = {column: i for i, column in enumerate(columns)}
        wiring = self.net.wiring
        self._norms = [norm for norm in (*wiring.attention_norms, wiring.final_norm) if norm]
        self._may_be_edited = edits.has_hooks(self.net)
        self._parts: dict[str, list[Tensor]] = defaultdict(list)
        n_keys = stream.width + max(map(len, sequences))
        shape = (len(sequences), *self.net.shape, len(columns), n_keys)
        self._patterns = torch.zeros(shape, device=self.net.device)
        with edits.watching_the_direct_path(self.net):
            self.logits = stream.feed(
                sequences,
                logits_at,
                observe=self._hooks,
                unembed=unembed,
                partly_fused=layers is not None,
            )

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

        layers = self._layers
        hooks = [pattern_saver(layer) for layer in layers]
        hooks += [saver(f"{norm.path}.hook_scale") for norm in self._norms]
        if self.net.is_gated:
            hooks += [saver(attention_hook(layer, "q_gate")) for layer in layers]
        if self._may_be_edited:
            hooks += [saver(attention_hook(layer, "z")) for layer in layers]
            hooks += [saver(block_hook(layer, "attn_out")) for layer in layers]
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
        net = self.net
        pattern = self.pattern(index, columns, n_keys)
        # The cache holds what `hook_v` gave, for shared prefixes too, so it is not kept twice.
        past = self.stream.row(index, n_keys).past
        layers = []
        factors = torch.ones(net.shape, device=pattern.device)
        for number in self._layers:
            v = past[number][1][0].transpose(0, 1)
            gate = None
            if net.is_gated:
                logits = self._saved(attention_hook(number, "q_gate"), index, columns)
                gate = logits.sigmoid().unflatten(-1, (net.n_heads, -1)).to(v.device)
            layers.append(Layer(number, pattern[number].to(v.device), v, gate))
            if self._may_be_edited:
                factors[number] = self._factors(layers[-1], index, columns)
        scales = {x: self._saved(f"{x.path}.hook_scale", index, columns) for x in self._norms}
        mixer_inputs = {number: past[number][0][0, 0] for number in net.mixers}
        positions = [self._read_before[index] + column for column in columns]
        return Rows(net, positions, pattern, layers, mixer_inputs, scales, factors)

    def _factors(self, layer: Layer, index: int, columns: Sequence[int]) -> Float[Tensor, " head"]:
        so_far = [column for column in self._index if column <= max(columns)]
        at = [so_far.index(column) for column in columns]
        z = self._saved(attention_hook(layer.number, "z"), index, so_far).to(layer.v.device)
        output = self._saved(block_hook(layer.number, "attn_out"), index, so_far).to(z)
        seen = edits.Observed(layer.pattern, layer.v, at, z, output, layer.gate)
        return edits.write_factors(self.net, layer.number, seen)
