"""What each part of a prompt writes toward each part of a reply: the numbers of a citation."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from einops import einsum
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.functional import pad

from locos_tl.io.spans import Span
from locos_tl.maths.contribution import phi, weighted_values
from locos_tl.model.intervening.readout import along
from locos_tl.model.intervening.replay import Replay
from locos_tl.model.observing.recording import recording_of
from locos_tl.model.observing.rows import Rows
from locos_tl.model.running.cached_batch import CachedBatch
from locos_tl.model.running.whole import by_pass
from locos_tl.model.text.tokenizer import Encoded
from locos_tl.model.view.model_view import ModelView

_PATTERN_CELLS = 2**25  # of all heads' attention rows that are held at a time

Gradients = Float[Tensor, "layer step head d_head"]


def sum_by_span(
    values: Float[Tensor, "*rows token"], encoded: Encoded, spans: Sequence[Span]
) -> Float[Tensor, "*rows span"]:
    """Over the tokens that overlap each span, as a difference of running sums."""
    ranges = [encoded.tokens_in(span) for span in spans]
    so_far = pad(values.cpu().double().cumsum(-1), (1, 0))
    return (so_far[..., [x.stop for x in ranges]] - so_far[..., [x.start for x in ranges]]).float()


@dataclass(frozen=True)
class Tracer:
    """Traces a reply back to the prompt. Each step predicts one token of the reply."""

    prompt: list[int]
    reply: list[int]
    heads: Bool[Tensor, "layer head"]  # whose writes count

    def direct(self, cached: CachedBatch, steps: range) -> Float[Tensor, "step key"]:
        """φ in logits, toward each token less the mean token.

        `cached` must have read all before the first step's position, and reads on to the last's.
        """
        return self._traced(cached, steps, None)

    def along_the_gradient(self, cached: CachedBatch, steps: range) -> Float[Tensor, " key"]:
        """φ along the gradient of those tokens' log-probability, through all later layers."""
        view = cached.view
        fed = self._fed(steps)
        chances = cached.repeat(1).feed([fed], range(len(fed)), last=True)[0].softmax(-1)
        W_U = view.model.unembed.W_U.detach()
        expected = (chances.to(W_U) @ W_U.T).float()
        directions = view.unembedding(self._targets(steps)) - expected
        total = torch.zeros(len(self.prompt))
        for own in by_pass(view, range(len(steps))):
            count = own[-1] + 1
            gradients = Replay(
                cached, fed[:count], along(cached.view, own, directions[own])
            ).gradients()
            total += self._traced(cached.repeat(1), steps[:count], gradients).sum(0)
        return total

    def _fed(self, steps: range) -> list[int]:
        return [self.prompt[-1], *self.reply][steps.start : steps.stop]

    def _targets(self, steps: range) -> Tensor:
        return torch.tensor(self.reply[steps.start : steps.stop])

    def _traced(
        self, cached: CachedBatch, steps: range, gradients: Gradients | None
    ) -> Float[Tensor, "step key"]:
        view = cached.view
        layers = [layer for layer in view.attention_layers if self.heads[layer].any()]
        n_keys = len(self.prompt) + steps.stop
        size = max(1, _PATTERN_CELLS // (view.n_layers * view.n_heads * n_keys))
        if view.reads_whole:  # a pass for each step; gradients come with their pass
            size = 1 if gradients is None else len(steps)
        parts = []
        for first in range(0, len(steps), size):
            some = steps[first : first + size]
            columns = range(len(some))
            recording = recording_of(cached, [self._fed(some)], columns, layers=layers)
            rows = recording.rows(0, columns, cached.width)
            if gradients is None:
                by_layer = self._toward_the_tokens(view, rows, some)
            else:
                by_layer = _toward(rows, gradients[:, first : first + size])
            total = torch.zeros(len(some), len(self.prompt))
            factors = rows.factors if gradients is None else rows.z_factors
            for layer, values in zip(layers, by_layer, strict=True):
                weights = (self.heads[layer, :, None] * factors[layer].cpu()).to(values)
                from_prompt = values[..., : len(self.prompt)]
                total += einsum(weights, from_prompt, "head step, head step key -> step key").cpu()
            parts.append(total)
        result = torch.cat(parts)
        view.require_finite(result, "attention or values")
        result[:, 0] = 0  # the attention sink, whose write says nothing about its text
        return result

    def _toward_the_tokens(
        self, view: ModelView, rows: Rows, steps: range
    ) -> Iterator[Float[Tensor, "head step key"]]:
        directions = rows.through_norms(
            view.unembedding(self._targets(steps)) - view.mean_unembedding
        )
        for number, pattern, v, gate in rows.layers:
            yield phi(pattern, v, view.W_O(number), directions[number].to(v.device), gate=gate)


def _toward(rows: Rows, gradients: Gradients) -> Iterator[Float[Tensor, "head step key"]]:
    for layer in rows.layers:
        readout = layer.gated(gradients[layer.number].to(layer.v.device))
        yield weighted_values(layer.pattern, layer.v, readout.transpose(0, 1))
