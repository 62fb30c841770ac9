"""What a detector sees of one trial."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import pad

from locos_tl.errors import InputError
from locos_tl.maths.contribution import phi, weighted_values
from locos_tl.model.intervening.replay import Replay
from locos_tl.model.observing.recording import Rows, delta_layers, layer_phi
from locos_tl.model.view.model_view import ModelView

PROMPT_ROWS = 8  # HeadKV's observation window

PerKey = Float[Tensor, "layer head step key"]


@dataclass(frozen=True, eq=False)
class Pass:
    """One pass of the model, recorded at the answer's steps so far.

    A trial has one, which stands for all of its steps. Under a hook of the user's each step has a
    pass of its own, as the hook may do something else to a longer sequence.

    Attributes:
        steps: Those that it stands for. They are its last.
        replay: Runs its last tokens again, under edits.
    """

    rows: Rows
    steps: slice
    needle: Bool[Tensor, " key"]
    targets: Int[Tensor, " step"]
    make_replay: Callable[[], Replay]

    @cached_property
    def replay(self) -> Replay:
        return self.make_replay()

    @property
    def unembedding(self) -> Float[Tensor, "step d_model"]:
        return self.rows.view.unembedding(self.targets)

    def phi_toward(self, directions: Sequence[Float[Tensor, "step d_model"]]) -> PerKey:
        parts = []
        for number, pattern, v, gate in self.rows.layers:
            u = directions[number][: len(self.targets)].to(v.device)
            parts.append(phi(pattern, v, self.rows.view.W_O(number), u, gate=gate))
        return self.rows.stacked(parts)

    def phi_total(self) -> PerKey:
        gradients = self.replay.gradients()[:, self.replay.columns]
        parts = []
        for layer in self.rows.layers:
            readout = layer.gated(gradients[layer.number].to(layer.v.device))
            parts.append(weighted_values(layer.pattern, layer.v, readout.transpose(0, 1)))
        return self.rows.stacked(parts, at_z=True)

    def phi_deltanet(self) -> Float[Tensor, "layer delta_head step key"]:
        rows = self.rows
        parts = {
            layer: layer_phi(
                rows.view, layer, rows.mixer_inputs[layer], rows.positions, self.unembedding
            )
            for layer in delta_layers(rows.view)
        }
        nothing = torch.zeros_like(next(iter(parts.values())))
        layers = [parts.get(layer, nothing) for layer in range(rows.view.n_layers)]
        return torch.stack([x.to(rows.view.device) for x in layers])


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Capture:
    """One trial's answer steps. A step is the position that predicts one token of the answer.

    Attributes:
        tokens: The ids at the key positions: the prompt, then the reply so far.
        targets: The answer's token at each step.
        needle: Which keys are the needle's.
        visible: Which keys exist at each step.
        prompt_pattern: Attention from the last 8 prompt tokens.

    """

    tokens: Int[Tensor, " key"]
    targets: Int[Tensor, " step"]
    needle: Bool[Tensor, " key"]
    visible: Bool[Tensor, "step key"]
    prompt_pattern: Float[Tensor, "layer head row key"]
    passes: list[Pass]
    _others: tuple[PerKey, Int[Tensor, " other"]] | None
    _ask: Callable[[str | None], Float[Tensor, "layer head key"]]

    @property
    def view(self) -> ModelView:
        return self.passes[0].rows.view

    def _joined(self, of_a_pass: Callable[[Pass], PerKey]) -> PerKey:
        parts = [of_a_pass(one)[:, :, one.steps] for one in self.passes]
        return joined_rows(parts, len(self.tokens))

    def by_step(self, of_a_pass: Callable[[Pass], Float[Tensor, "*shape step"]]) -> Tensor:
        """Each step's value, from the pass that stands for it."""
        return torch.cat([of_a_pass(one)[..., one.steps] for one in self.passes], dim=-1)

    @cached_property
    def pattern(self) -> PerKey:
        """The attention weights at the answer's steps."""
        return self._joined(lambda one: one.rows.pattern)

    @property
    def other_pattern(self) -> Float[Tensor, "layer head other key"]:
        """Attention at the reply's steps outside the answer."""
        return self._recorded_others()[0]

    @property
    def other_targets(self) -> Int[Tensor, " other"]:
        """The reply's token at each step of `other_pattern`."""
        return self._recorded_others()[1]

    def _recorded_others(self) -> tuple[PerKey, Int[Tensor, " other"]]:
        if self._others is None:
            raise InputError(
                "The reply's other steps were not recorded: pass your function as "
                "Detector(function, whole_reply=True)."
            )
        return self._others

    @property
    def unembedding(self) -> Float[Tensor, "step d_model"]:
        """The direction u of each target token: its raw row of W_U."""
        return self.view.unembedding(self.targets)

    @cached_property
    def phi(self) -> PerKey:
        """What each head writes from each key along the target's raw unembedding."""
        return self.phi_toward([self.unembedding] * self.view.n_layers)

    @cached_property
    def phi_logit(self) -> PerKey:
        """φ in logit units: taken through the norms on the way, with their scales frozen."""
        return self._joined(lambda one: one.phi_toward(one.rows.through_norms(one.unembedding)))

    def phi_toward(self, directions: Sequence[Float[Tensor, "step d_model"]]) -> PerKey:
        """φ along directions of your own in the residual stream, one tensor for each layer."""
        return self._joined(lambda one: one.phi_toward(directions))

    @cached_property
    def phi_total(self) -> PerKey:
        """φ through every later path, to first order, toward the logit less the mean logit."""
        total = torch.zeros_like(self.pattern)
        for one in self.passes:  # a step's write also reaches the later steps
            part = one.phi_total()
            total[:, :, : part.shape[2], : part.shape[3]] += part
        return total

    def phi_deltanet(self) -> Float[Tensor, "layer delta_head step key"]:
        """φ of the heads of Gated DeltaNet layers, which may be more than attention's."""
        return self._phi_deltanet

    @cached_property
    def _phi_deltanet(self) -> Float[Tensor, "layer delta_head step key"]:
        return self._joined(Pass.phi_deltanet)

    def question_pattern(self, instead: str | None = None) -> Float[Tensor, "layer head key"]:
        """The mean attention from the question's tokens to all before it, or from a text that is
        asked `instead`. It takes a short pass."""
        return self._ask(instead)


def joined_rows(parts: Sequence[PerKey], n_keys: int) -> PerKey:
    """Rows from several passes, with 0 at the keys that a pass did not have yet."""
    if len(parts) == 1 and parts[0].shape[-1] == n_keys:
        return parts[0]
    return torch.cat([pad(part, (0, n_keys - part.shape[-1])) for part in parts], dim=2)
