"""Recording the few attention rows of a pass that φ needs, and what the heads write there.

Gated DeltaNet layers have no attention pattern, and yet read from positions: they get a φ too.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, cast

import torch
from einops import einsum
from jaxtyping import Bool, Float
from torch import Tensor

from locos_tl.errors import ModelError, warn
from locos_tl.maths.contribution import delta_pattern, head_output, phi, through_norm
from locos_tl.maths.statistics import seeded
from locos_tl.model import Hook, Tokens
from locos_tl.model.intervening.places import Places
from locos_tl.model.observing.write_factors import (
    Write,
    factors_of_edits,
    is_edited,
    measured_factors,
    write_of,
)
from locos_tl.model.running.batch import Batch
from locos_tl.model.running.cached_batch import CachedBatch
from locos_tl.model.running.whole import saving_outputs
from locos_tl.model.view import internals
from locos_tl.model.view.devices import as_index
from locos_tl.model.view.hook_points import attention_hook, block_hook, savers
from locos_tl.model.view.model_view import ModelView
from locos_tl.model.view.wiring import Norm

Directions = Float[Tensor, "row d_model"]

_PARTS = ("q", "k", "v", "beta", "log_decay", "gate_input", "recurrence_out")
_L2_EPSILON = 1e-6  # of the kernels, which normalise q and k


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
    """What all layers read at some query positions of one sequence."""

    view: ModelView
    positions: list[int]
    pattern: Float[Tensor, "layer head row key"]
    layers: list[Layer]  # those that were recorded: by default, all that have heads
    mixer_inputs: dict[int, Float[Tensor, "key d_model"]]  # of the layers that have none
    scales: dict[Norm, Float[Tensor, "row 1"]]
    z_factors: Float[Tensor, "layer head row"]  # on each head's z, from hooks
    factors: Float[Tensor, "layer head row"]  # on its write, also from the hooks after z

    def stacked(
        self, parts: Sequence[Tensor], *, at_z: bool = False
    ) -> Float[Tensor, "layer head row last"]:
        """Something that splits by position, from each of `layers`, as one tensor."""
        result = self.view.by_layer(parts)
        result *= (self.z_factors if at_z else self.factors)[..., None]
        self.view.require_finite(result, "attention or values")
        return result

    def through_norms(self, u: Directions) -> list[Directions]:
        """For each layer, the directions that read there what `u` reads as a logit."""
        wiring = self.view.wiring
        in_residual = self._before(wiring.final_norm, u) * wiring.logit_scale * wiring.write_scale
        return [self._before(norm, in_residual) for norm in wiring.attention_norms]

    def _before(self, norm: Norm | None, u: Directions) -> Directions:
        if norm is None:
            return u
        return through_norm(u, self.view.gain(norm).to(u), self.scales[norm].to(u), norm.centres)

    def write_from(
        self, keys: Bool[Tensor, " key"], heads: Bool[Tensor, "layer head"]
    ) -> Float[Tensor, "row d_model"]:
        """What some heads write from some keys, as it comes out of the final norm."""
        view = self.view
        weights = self.factors * heads[..., None].to(self.factors)
        total = torch.zeros(len(self.positions), view.model.cfg.d_model, device=view.device)
        for layer in self.layers:
            if heads[layer.number].any():
                z = layer.gated(head_output(layer.pattern * keys.to(layer.pattern), layer.v))
                chosen = z * weights[layer.number].T[..., None].to(z)
                write = einsum(chosen, view.W_O(layer.number).float(), "row h d, h d m -> row m")
                total += self._after(view.wiring.attention_norms[layer.number], write).to(total)
        return self._after(view.wiring.final_norm, total * view.wiring.write_scale)

    def _after(self, norm: Norm | None, x: Directions) -> Directions:
        """The vectors after a norm whose scale is frozen."""
        if norm is None:
            return x
        if norm.centres:
            x = x - x.mean(-1, keepdim=True)
        return x * self.view.gain(norm).to(x) / self.scales[norm].to(x)

    def output_from(self, keys: Bool[Tensor, " key"]) -> Float[Tensor, "layer row head d_head"]:
        """The part of each head's z that comes from some keys."""
        parts = []
        for layer in self.layers:
            z = head_output(layer.pattern * keys.to(layer.pattern), layer.v)
            parts.append(layer.gated(z).transpose(0, 1))
        return self.stacked(parts, at_z=True).transpose(1, 2)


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
        factors = self._factors(index, layers, columns)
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
        self, index: int, layers: list[Layer], columns: Sequence[int]
    ) -> Float[Tensor, "2 layer head row"]:
        """What the edits in force multiply each head's z by, and its write."""
        view = self.view
        factors = torch.ones(2, *view.shape, len(columns), device=view.device)
        if view.token_hooks and columns:
            positions = self._read_before[index] + torch.tensor([list(columns)])
            places = Places(positions, [self.cached.marks[index]])
            for number, pattern, v, gate in layers:
                if (found := factors_of_edits(view, number, places, pattern, v, gate)) is not None:
                    factors[:, number] = found
            for name in _hooked_on_the_direct_path(view):
                if any(x.changes(places) and not x.adds_a_constant for x in view.hooks.on(name)):
                    _warn_of_the_direct_path(name)
        return factors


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
        self, index: int, layers: list[Layer], columns: Sequence[int]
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
        self._check_the_direct_path()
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

    def _check_the_direct_path(self) -> None:
        """A hook that adds a vector, as steering does, leaves the earlier writes as they are."""
        for name in self._path:
            if not self.edit_at(name).any():
                continue
            uneven = (self.edit_at(name) - self._nudged.edit_at(name)).norm()
            if uneven > self.view.tolerance * self._seen[name][self._at].float().norm():
                _warn_of_the_direct_path(name)


def _warn_of_the_direct_path(name: str) -> None:
    warn(
        f"A hook edits {name}, between the heads and the logits. φ is what the heads wrote before "
        "that edit, so it no longer adds up to the logit."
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


def delta_layers(view: ModelView) -> list[int]:
    layers = [i for i, path in view.mixers.items() if f"{path}.hook_log_decay" in view.hooks]
    if not layers:
        raise ModelError(f"{view.architecture} ({view.name}) has no Gated DeltaNet layer to score.")
    return layers


def layer_phi(
    view: ModelView,
    layer: int,
    inputs: Float[Tensor, "key d_model"],
    positions: list[int],
    u: Float[Tensor, "step d_model"],
) -> Float[Tensor, "head step key"]:
    """φ in one DeltaNet layer, from its inputs. The norm and gate after its read-out are frozen."""
    seen = _record(view, layer, inputs)
    mixer = view.module(view.mixers[layer]).original_component
    n_heads, d_value = seen["v"].shape[1:]
    group = n_heads // seen["k"].shape[1]
    q = _unit(seen["q"][positions]).repeat_interleave(group, dim=1)
    k = _unit(seen["k"]).repeat_interleave(group, dim=1)
    pattern = delta_pattern(q / k.shape[-1] ** 0.5, k, seen["beta"], seen["log_decay"], positions)

    read_out = seen["recurrence_out"][positions]
    scale = (read_out.square().mean(-1, keepdim=True) + mixer.norm.variance_epsilon).sqrt()
    opened = torch.nn.functional.silu(seen["gate_input"][positions])
    gate = mixer.norm.weight.detach().float() * opened / scale
    W_O = mixer.out_proj.weight.detach().T.reshape(n_heads, d_value, -1)

    z = torch.einsum("hsk,khd->shd", pattern, seen["v"]) * gate
    rebuilt = z.flatten(1) @ W_O.flatten(0, 1).float()
    output = seen["out"][positions]
    if (rebuilt - output).norm() > 10 * view.tolerance * output.norm():
        raise ModelError(
            f"{view.architecture} ({view.name}): the delta rule does not rebuild the output of "
            f"layer {layer}, so it has no φ. Remove any hooks on that layer."
        )
    return phi(pattern, seen["v"], W_O, u.to(W_O.device), gate=gate)


def _record(view: ModelView, layer: int, inputs: Float[Tensor, "key d_model"]) -> dict[str, Tensor]:
    """The parts of a mixer's pass. The bridge shows them at its hooks only if given no cache."""
    path = view.mixers[layer]
    names = {part: f"{path}.hook_{part}" for part in (*_PARTS, "out")}
    seen: dict[str, list[Tensor]] = {}
    with (
        internals.hooks_set_aside([view.hooks.points[f"{path}.hook_in"]]),  # the inputs have them
        view.hooks.attached(savers(names.values(), seen, lambda x: x[0].float())),
        view.inference(),
    ):
        view.module(path)(hidden_states=inputs[None])
    return {part: seen[name][-1] for part, name in names.items()}


def _unit(x: Float[Tensor, "*pos d"]) -> Float[Tensor, "*pos d"]:
    return x * (x.square().sum(-1, keepdim=True) + _L2_EPSILON).rsqrt()
