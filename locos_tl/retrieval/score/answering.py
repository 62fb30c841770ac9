"""Find each trial's answer steps and capture them, decoding as little as possible.

One forced pass over the expected answer both records its rows and shows whether greedy decoding
would have written it. Only where it would not is the reply decoded, and its steps recorded anew.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from os.path import commonprefix
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import pad

from locos_tl.errors import InputError
from locos_tl.model.capture import Recording
from locos_tl.model.decode import Limits, Reply, finish
from locos_tl.model.prefill import prefill, shared_length, sharing_order
from locos_tl.model.replay import Replay
from locos_tl.model.stream import Batching, Stream, Tokens
from locos_tl.model.text import Codec
from locos_tl.retrieval.data.judge import Verdict
from locos_tl.retrieval.data.prompts import Prompt, question_span
from locos_tl.retrieval.score.capture import PROMPT_ROWS, Capture

_NO_TOKEN = -1  # as the target of the step that stops a reply


@dataclass(frozen=True)
class Wanted:
    """What is to be captured."""

    teacher_force: bool = False  # the expected answer, without asking the model
    every_trial: bool = False  # the expected answer too, where the model does not give it
    whole_reply: bool = False  # the steps outside the answer too


@dataclass(frozen=True)
class Outcome:
    """What the model said, and the answer's steps if there are any."""

    generation: str
    verdict: Verdict
    capture: Capture | None
    reply: list[int]  # the tokens that the steps belong to: the model's own, or the forced ones
    steps: list[int]  # step t predicts `reply[t]`, from the position before it


class _Row(NamedTuple):
    """One sequence of a recording."""

    recording: Recording
    number: int


class Answerer:
    """Answers batches of prompts."""

    def __init__(
        self, codec: Codec, limits: Limits, prompts: Sequence[Prompt], wanted: Wanted
    ) -> None:
        self.codec = codec
        self.limits = limits
        self.prompts = prompts
        self.wanted = wanted
        self._successor = dict(pairwise(sharing_order([prompt.tokens for prompt in prompts])))
        self._carried: tuple[Tokens, Stream] | None = None
        self._carried_pin = 1

    def answer(self, indices: Sequence[int], batching: Batching) -> Iterator[tuple[int, Outcome]]:
        prompts = [self.prompts[i] for i in indices]
        bodies = [prompt.tokens[:-PROMPT_ROWS] for prompt in prompts]
        net = self.codec.net
        fed = [[*prompt.tokens[-PROMPT_ROWS:], *prompt.forced] for prompt in prompts]
        room = max(map(len, fed))
        read = prefill(net, batching, bodies, after=self._take_carried(batching), room=room)
        batch = Stream.stack(read, room=room)
        read.clear()
        columns = range(room)
        first = min(map(_tail, prompts)) - 1  # the first column that predicts any reply
        forced = Recording(batch, fed, columns, logits_at=columns[first:])

        replies = [prompt.reply(self.codec, self.limits) for prompt in prompts]
        if not self.wanted.teacher_force:
            for prompt, reply, row in zip(prompts, replies, forced.logits.argmax(-1), strict=True):
                predicted = row[_tail(prompt) - 1 - first :][: len(prompt.forced) + 1]
                reply.verify(prompt.forced, predicted.tolist())
                if not self.wanted.whole_reply and prompt.judge.is_settled(reply.text):
                    reply.done = True
            finish(batch, replies)
        for row, index in enumerate(indices):
            yield index, self._outcome(prompts[row], replies[row], _Row(forced, row))

        if indices[-1] in self._successor:
            following = self.prompts[self._successor[indices[-1]]].tokens[:-PROMPT_ROWS]
            if length := shared_length(net, bodies[-1], following):
                self._carried = bodies[-1][:length], batch.row(len(indices) - 1, length)
                self._carried_pin = net.pin

    def _take_carried(self, batching: Batching) -> tuple[Tokens, Stream] | None:
        """The prefix that the last batch has in common with the next is all that outlives it."""
        carried = self._carried
        self._carried = None
        return carried if batching.share and self._carried_pin == self.codec.net.pin else None

    def _outcome(self, prompt: Prompt, reply: Reply, forced: _Row) -> Outcome:
        verdict: Verdict = "forced" if self.wanted.teacher_force else prompt.judge.verdict(reply)
        generation = reply.text.strip()
        if verdict == "correct":
            tokens = reply.tokens
            located = self.codec.locate(tokens[reply.start :])
            steps = [reply.start + i for i in located.overlapping(*prompt.judge.find(reply.text))]
            others = self._other_steps(reply, steps)
        elif verdict == "forced" or self.wanted.every_trial:
            tokens = prompt.forced
            steps = prompt.forced_steps(self.codec)
            others = []
        else:
            return Outcome(generation, verdict, None, reply.tokens, [])
        capture = self._capture(prompt, tokens, steps, others, forced)
        return Outcome(generation, verdict, capture, tokens, steps)

    def _other_steps(self, reply: Reply, steps: list[int]) -> list[int]:
        """The reply's steps outside the answer; the one that stops it, if there are no others."""
        if not self.wanted.whole_reply:
            return []
        others = [step for step in range(reply.start, len(reply.tokens)) if step not in steps]
        if not others and reply.stopped:
            return [len(reply.tokens)]
        return others

    def _capture(
        self, prompt: Prompt, reply: list[int], steps: list[int], others: list[int], forced: _Row
    ) -> Capture:
        net = self.codec.net
        tail = _tail(prompt)
        read = reply[: max(steps + others)]

        def columns(steps: list[int]) -> list[int]:
            return [tail - 1 + step for step in steps]

        def targets(steps: list[int]) -> torch.Tensor:
            tokens = [[*reply, _NO_TOKEN][step] for step in steps]
            return torch.tensor(tokens, dtype=torch.long, device=net.device)

        recording, row = forced
        if read != prompt.forced[: len(read)]:
            stream = recording.stream.row(row, len(prompt.tokens) - tail)
            kept = sorted({*range(tail), *columns(steps + others)})
            recording = Recording(stream, [[*prompt.tokens[-tail:], *read]], kept)
            row = 0
        tokens = torch.tensor([*prompt.tokens, *read], device=net.device)
        keys = torch.arange(len(tokens), device=net.device)

        def replay() -> Replay:
            first = len(prompt.tokens) - 1 + steps[0]
            fed = tokens[first : len(prompt.tokens) + steps[-1]].tolist()
            directions = net.unembedding(targets(steps)) - net.mean_unembedding
            at = [step - steps[0] for step in steps]
            return Replay(recording.stream.row(row, first), fed, at, directions)

        return Capture(
            tokens=tokens,
            targets=targets(steps),
            needle=torch.isin(keys, keys.new_tensor(prompt.needle)),
            visible=keys < len(prompt.tokens) + keys.new_tensor(steps)[:, None],
            prompt_pattern=recording.pattern(row, range(tail), len(tokens)),
            other_pattern=recording.pattern(row, columns(others), len(tokens)),
            other_targets=targets(others),
            rows=recording.rows(row, columns(steps), len(tokens)),
            _make_replay=replay,
            _ask=partial(self._question_pattern, prompt, _Row(recording, row), len(tokens)),
        )

    def _question_pattern(
        self, prompt: Prompt, read: _Row, n_keys: int, instead: str | None
    ) -> Float[Tensor, "layer head key"]:
        span = question_span(prompt.trial)
        if span is None:
            raise InputError(
                f"Trial {prompt.label} has no question after its needle: write 'Question: ' before "
                "it, or put its text into meta['question']."
            )
        start, end = span
        question = instead or prompt.text[start:end]
        encoded = self.codec.encode(prompt.text[:start] + question)
        first = encoded.overlapping((start, start + len(question)))[0]
        shared = len(commonprefix([encoded.tokens[:first], list(prompt.tokens)]))
        fed = encoded.tokens[shared:]
        columns = range(first - shared, len(fed))
        recording = Recording(read.recording.stream.row(read.number, shared), [fed], columns)
        return pad(recording.pattern(0, columns, shared).mean(2), (0, n_keys - shared))


def _tail(prompt: Prompt) -> int:
    """How many of the prompt's last tokens are read in the recorded pass."""
    return min(PROMPT_ROWS, len(prompt.tokens))
