"""What each part of a prompt writes toward each part of a reply. Citations rest on it, and so does
the needle of a trial that marks none.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from einops import einsum
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.functional import pad

from locos_tl.data.prompts import tokenise
from locos_tl.data.trial import Trial, marked
from locos_tl.data.trials import Trials
from locos_tl.errors import InputError
from locos_tl.heads import head_mask
from locos_tl.io.text import Span, sentence_spans
from locos_tl.maths.contribution import phi, weighted_values
from locos_tl.model.intervening.replay import Replay, along
from locos_tl.model.observing.recording import Rows, recording_of
from locos_tl.model.running.batch import Batch, Batching
from locos_tl.model.running.decode import prefill
from locos_tl.model.running.whole import by_pass
from locos_tl.model.text.tokenizer import Encoded
from locos_tl.model.view.model_view import ModelView
from locos_tl.runs.runner import Runner

_PATTERN_CELLS = 2**25  # of all heads' attention rows that are held at a time

Gradients = Float[Tensor, "layer step head d_head"]

NEEDLES = ("marked", "cited")


class ReplyWrites(NamedTuple):
    """How a model reads a prompt at each step of a reply. φ is in logits, toward the step's token
    less the mean token."""

    written: Float[Tensor, "step key"]  # φ, summed over the chosen heads
    from_sources: Float[Tensor, "step layer head"]  # φ, summed over the sources
    lookback: Float[Tensor, "step layer head"]  # attention on a source's token against the reply's
    logprob: Float[Tensor, " step"]
    lead: Float[Tensor, " step"]  # of the best token's logit over the mean token's


def sum_by_span(
    values: Float[Tensor, "*rows token"], encoded: Encoded, spans: Sequence[Span]
) -> Float[Tensor, "*rows span"]:
    """The sum over the tokens that overlap each span, as a difference of running sums."""
    ranges = [encoded.tokens_in(span) for span in spans]
    so_far = pad(values.cpu().double().cumsum(-1), (1, 0))
    return (so_far[..., [x.stop for x in ranges]] - so_far[..., [x.start for x in ranges]]).float()


@dataclass(frozen=True)
class Tracer:
    """Traces a reply back to the prompt. Each step predicts one token of the reply."""

    prompt: list[int]
    reply: list[int]
    heads: Bool[Tensor, "layer head"]  # whose writes count

    def direct(self, cached: Batch, sources: Sequence[int] = ()) -> ReplyWrites:
        """φ along the direct path. `cached` has read the prompt but for its last token, and reads
        on.

        `sources` are positions. The first never counts: it is the attention sink, whose write
        says nothing about its text.
        """
        view = cached.view
        inside = torch.zeros(len(self.prompt))
        inside[[position for position in sources if position]] = 1
        inside = inside.to(view.device)
        heads = self.heads.float().to(view.device)
        parts = []
        for some, rows, logits in self._passes(
            cached, range(len(self.reply)), view.attention_layers
        ):
            written = torch.zeros(len(some), len(self.prompt), device=view.device)
            from_sources = []
            for layer, values in zip(
                rows.layers, self._toward_the_tokens(view, rows, some), strict=True
            ):
                values = values[..., : len(self.prompt)].to(view.device)
                values *= rows.factors[layer.number, ..., None]
                written += einsum(heads[layer.number], values, "head, head step key -> step key")
                from_sources.append(values @ inside)
            logprobs = logits.log_softmax(-1)[range(len(some)), self._targets(some)]
            per_step = [
                written,
                view.by_layer(from_sources).permute(2, 0, 1),
                self._lookback(rows, inside, some).permute(2, 0, 1),
                logprobs,
                logits.amax(-1) - logits.mean(-1),
            ]
            parts.append([x.cpu() for x in per_step])
        reading = ReplyWrites(*map(torch.cat, zip(*parts, strict=True)))
        view.require_finite(reading.written, "attention or values")
        reading.written[:, 0] = 0
        return reading

    def _lookback(
        self, rows: Rows, inside: Float[Tensor, " key"], steps: range
    ) -> Float[Tensor, "layer head step"]:
        """The reply begins with the prompt's last token, which predicts its first."""
        on_sources = rows.pattern[..., : len(inside)] @ inside / inside.sum().clamp(min=1)
        n_written = torch.arange(steps.start + 1, steps.stop + 1, device=inside.device)
        on_reply = rows.pattern[..., len(inside) - 1 :].sum(-1) / n_written
        return on_sources / (on_sources + on_reply).clamp(min=1e-30)

    def along_the_gradient(self, cached: Batch, steps: range) -> Float[Tensor, " key"]:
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
            readout = along(view, own, directions[own])
            gradients = Replay(cached, [fed[:count]], [readout]).gradients()
            total += self._traced(cached.repeat(1), steps[:count], gradients).sum(0)
        return total

    def _fed(self, steps: range) -> list[int]:
        return [self.prompt[-1], *self.reply][steps.start : steps.stop]

    def _targets(self, steps: range) -> Tensor:
        return torch.tensor(self.reply[steps.start : steps.stop])

    def _passes(
        self, cached: Batch, steps: range, layers: list[int], at_once: bool = False
    ) -> Iterator[tuple[range, Rows, Float[Tensor, "step d_vocab"]]]:
        """The recorded passes, some steps at a time. Under a user's hook one step, unless
        `at_once`.
        """
        view = cached.view
        n_keys = len(self.prompt) + steps.stop
        size = max(1, _PATTERN_CELLS // max(view.n_layers * view.n_heads * n_keys, view.d_vocab))
        if view.reads_whole:
            size = len(steps) if at_once else 1
        for first in range(0, len(steps), size):
            some = steps[first : first + size]
            columns = range(len(some))
            recording = recording_of(cached, [self._fed(some)], columns, columns, layers=layers)
            yield some, recording.rows(0, columns, cached.width), recording.logits[0]

    def _traced(
        self, cached: Batch, steps: range, gradients: Gradients
    ) -> Float[Tensor, "step key"]:
        view = cached.view
        layers = [layer for layer in view.attention_layers if self.heads[layer].any()]
        parts = []
        for some, rows, _ in self._passes(cached, steps, layers, at_once=True):
            own = gradients[:, some.start - steps.start : some.stop - steps.start]
            total = torch.zeros(len(some), len(self.prompt), device=view.device)
            for layer, values in zip(layers, _toward(rows, own), strict=True):
                weights = self.heads[layer, :, None].to(total) * rows.z_factors[layer]
                from_prompt = values[..., : len(self.prompt)].to(total)
                total += einsum(weights, from_prompt, "head step, head step key -> step key")
            parts.append(total.cpu())
        result = torch.cat(parts)
        view.require_finite(result, "attention or values")
        result[:, 0] = 0  # the sink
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


def with_cited_needles(runner: Runner, trials: Trials) -> Trials:
    """The trials, each with a needle. A trial that has one already keeps it."""
    view = runner.view
    lacking = [index for index, trial in enumerate(trials) if not trial.spans]
    if not lacking:
        return trials
    every_prompt = tokenise(runner.tokenizer, trials)
    prompts = [every_prompt[index] for index in lacking]
    sentences = [_sentences(trials[index], every_prompt[index].label) for index in lacking]

    def best_sentence(index: int, batching: Batching) -> int:
        prompt = prompts[index]
        tracer = Tracer(prompt.tokens, prompt.forced, head_mask(view.heads, view.shape))
        [cached] = prefill(
            view, batching, [prompt.tokens[:-1]], [prompt.marks], room=len(prompt.forced)
        )
        written = tracer.direct(cached).written[prompt.forced_steps]
        return int(sum_by_span(written.sum(0), prompt, sentences[index]).argmax())

    chosen = runner.map("citing", prompts, best_sentence, sentences.__getitem__, needs_all=True)
    found = list(trials)
    for place, index in enumerate(lacking):
        span = sentences[place][chosen[place]]
        found[index] = replace(trials[index], needle=marked(trials[index].prompt, span))
    runner.notes.append(
        f"In {len(lacking)} of {len(trials)} trials the needle is the cited sentence. φ chose it, "
        "which favours LOCOS over the methods that do not use φ."
    )
    return Trials(found)


def _sentences(trial: Trial, label: str) -> Sequence[Span]:
    if trial.context_span is None:
        raise InputError(
            f"Trial {label} has neither a needle nor a context to cite one from: give it "
            "context=, the part of its prompt that is evidence."
        )
    return sentence_spans(trial.prompt, trial.context_span)
