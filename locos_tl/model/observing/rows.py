"""A few attention rows of one pass, and what the heads write there."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from einops import einsum
from jaxtyping import Bool, Float
from torch import Tensor

from locos_tl.maths.contribution import head_output, through_norm
from locos_tl.model.view.model_view import ModelView
from locos_tl.model.view.wiring import Norm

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
        """Through a norm whose scale is frozen."""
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
