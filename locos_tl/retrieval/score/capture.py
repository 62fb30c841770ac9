"""What a detector sees of one trial."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from locos_tl.maths.contribution import phi, weighted_values
from locos_tl.model.capture import Rows
from locos_tl.model.deltanet import delta_layers, layer_phi
from locos_tl.model.replay import Replay

PROMPT_ROWS = 8  # HeadKV's observation window

PerKey = Float[Tensor, "layer head step key"]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Capture:
    """One trial's answer steps. A step is the position that predicts one token of the answer.

    Attributes:
        tokens: The ids at the key positions: the prompt, then the reply so far.
        targets: The answer's token at each step.
        needle: Which keys are the needle's.
        visible: Which keys exist at each step.
        prompt_pattern: Attention from the last 8 prompt tokens.
        other_pattern: Attention at the reply's other steps, and `other_targets` their tokens. They
            are recorded only for a detector that has the attribute `whole_reply = True`.
        rows: The recorded pass, and `replay` a way to run its last tokens again under edits.
    """

    tokens: Int[Tensor, " key"]
    targets: Int[Tensor, " step"]
    needle: Bool[Tensor, " key"]
    visible: Bool[Tensor, "step key"]
    prompt_pattern: Float[Tensor, "layer head row key"]
    other_pattern: Float[Tensor, "layer head other key"]
    other_targets: Int[Tensor, " other"]
    rows: Rows
    _make_replay: Callable[[], Replay]
    _ask: Callable[[str | None], Float[Tensor, "layer head key"]]

    @property
    def pattern(self) -> PerKey:
        """Attention at the steps."""
        return self.rows.pattern

    @property
    def unembedding(self) -> Float[Tensor, "step d_model"]:
        """u: each target's raw row of W_U."""
        return self.rows.net.unembedding(self.targets)

    @cached_property
    def phi(self) -> PerKey:
        """What each head writes from each key along the target's raw unembedding."""
        return self.phi_toward([self.unembedding] * self.rows.net.n_layers)

    @cached_property
    def phi_logit(self) -> PerKey:
        """The same in logit units: through the norms on the way, their scales frozen."""
        return self.phi_toward(self.rows.through_norms(self.unembedding))

    def phi_toward(self, directions: Sequence[Float[Tensor, "step d_model"]]) -> PerKey:
        """φ along directions of your own in the residual stream, one tensor for each layer."""
        parts = []
        for number, pattern, v, gate in self.rows.layers:
            u = directions[number].to(v.device)
            parts.append(phi(pattern, v, self.rows.net.W_O(number), u, gate=gate))
        return self.rows.stacked(parts)

    @cached_property
    def phi_total(self) -> PerKey:
        """Through every later path, to first order, toward the logit less the mean logit."""
        gradients = self.replay.gradients()[:, self.replay.columns]
        parts = []
        for layer in self.rows.layers:
            readout = layer.gated(gradients[layer.number].to(layer.v.device))
            parts.append(weighted_values(layer.pattern, layer.v, readout.transpose(0, 1)))
        return self.rows.stacked(parts)

    def phi_deltanet(self) -> Float[Tensor, "layer delta_head step key"]:
        """φ of the heads of Gated DeltaNet layers, which may be more than attention's."""
        return self._phi_deltanet

    @cached_property
    def _phi_deltanet(self) -> Float[Tensor, "layer delta_head step key"]:
        rows = self.rows
        parts = {
            layer: layer_phi(
                rows.net, layer, rows.mixer_inputs[layer], rows.positions, self.unembedding
            )
            for layer in delta_layers(rows.net)
        }
        nothing = torch.zeros_like(next(iter(parts.values())))
        layers = [parts.get(layer, nothing) for layer in range(rows.net.n_layers)]
        return torch.stack([x.to(rows.net.device) for x in layers])

    def question_pattern(self, instead: str | None = None) -> Float[Tensor, "layer head key"]:
        """The mean attention from the question's tokens to all before it, or from a text that is
        asked `instead`. It takes a short pass."""
        return self._ask(instead)

    @cached_property
    def replay(self) -> Replay:
        return self._make_replay()
