"""φ in Gated DeltaNet layers, which have no attention pattern and yet read from positions."""

import torch
from jaxtyping import Float
from torch import Tensor

from locos_tl.errors import ModelError
from locos_tl.maths.contribution import phi
from locos_tl.maths.delta_rule import delta_pattern
from locos_tl.model.view import internals
from locos_tl.model.view.hook_points import savers
from locos_tl.model.view.model_view import ModelView

_PARTS = ("q", "k", "v", "beta", "log_decay", "gate_input", "recurrence_out")
_L2_EPSILON = 1e-6  # of the kernels, which normalise q and k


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
    """From the mixer's inputs. The norm and the gate after its read-out are frozen."""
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
    """Given no cache, the bridge shows the mixer's parts at its hook points."""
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
