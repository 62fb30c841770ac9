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
from locos_tl.model.capture import Rows
from locos_tl.model.network import Network
from locos_tl.model.recording import recording_of
from locos_tl.model.replay import Replay
from locos_tl.model.stream import Stream
from locos_tl.model.text import Encoded
from locos_tl.model.whole import by_pass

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

    def direct(self, stream: Stream, steps: range) -> Float[Tensor, "step key"]:
        """φ in logits, toward each token less the mean token.

        `stream` must have read all before the first step's position, and reads on to the last's.
        """
        return self._traced(stream, steps, None)

    def along_the_gradient(self, stream: Stream, steps: range) -> Float[Tensor, " key"]:
        """φ along the gradient of those tokens' log-probability, through all later layers."""
        net = stream.net
        fed = self._fed(steps)
        chances = stream.repeat(1).feed([fed], range(len(fed)), last=True)[0].softmax(-1)
        W_U = net.model.unembed.W_U.detach()
        expected = (chances.to(W_U) @ W_U.T).float()
        directions = net.unembedding(self._targets(steps)) - expected
        total = torch.zeros(len(self.prompt))
        for own in by_pass(net, range(len(steps))):
            count = own[-1] + 1
            gradients = Replay(stream, fed[:count], own, directions[own]).gradients()
            total += self._traced(stream.repeat(1), steps[:count], gradients).sum(0)
        return total

    def _fed(self, steps: range) -> list[int]:
        return [self.prompt[-1], *self.reply][steps.start : steps.stop]

    def _targets(self, steps: range) -> Tensor:
        return torch.tensor(self.reply[steps.start : steps.stop])

    def _traced(
        self, stream: Stream, steps: range, gradients: Gradients | None
    ) -> Float[Tensor, "step key"]:
        net = stream.net
        layers = [layer for layer in net.attention_layers if self.heads[layer].any()]
        n_keys = len(self.prompt) + steps.stop
        size = max(1, _PATTERN_CELLS // (net.n_layers * net.n_heads * n_keys))
        if net.reads_whole:  # a pass for each step; gradients come with their pass
            size = 1 if gradients is None else len(steps)
        parts = []
        for first in range(0, len(steps), size):
            some = steps[first : first + size]
            columns = range(len(some))
            recording = recording_of(stream, [self._fed(some)], columns, layers=layers)
            rows = recording.rows(0, columns, stream.width)
            if gradients is None:
                by_layer = self._toward_the_tokens(net, rows, some)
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
        net.require_finite(result, "attention or values")
        result[:, 0] = 0  # the attention sink, whose write says nothing about its text
        return result

    def _toward_the_tokens(
        self, net: Network, rows: Rows, steps: range
    ) -> Iterator[Float[Tensor, "head step key"]]:
        directions = rows.through_norms(
            net.unembedding(self._targets(steps)) - net.mean_unembedding
        )
        for number, pattern, v, gate in rows.layers:
            yield phi(pattern, v, net.W_O(number), directions[number].to(v.device), gate=gate)


def _toward(rows: Rows, gradients: Gradients) -> Iterator[Float[Tensor, "head step key"]]:
    for layer in rows.layers:
        readout = layer.gated(gradients[layer.number].to(layer.v.device))
        yield weighted_values(layer.pattern, layer.v, readout.transpose(0, 1))
