"""Find each trial's answer steps and capture them, decoding as little as possible.

One forced pass over the expected answer both records its rows and shows whether greedy decoding
would have written it. Only where it would not is the reply decoded, and its steps recorded anew.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import pairwise
from os.path import commonprefix
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import pad

from locos_tl.data.judge import Verdict
from locos_tl.data.prompts import TrialPrompt, question_span
from locos_tl.errors import InputError
from locos_tl.model.intervening.readout import along
from locos_tl.model.intervening.replay import Replay
from locos_tl.model.observing.recording import Recording, recording_of
from locos_tl.model.running.cached_batch import Batching, CachedBatch
from locos_tl.model.running.decode import finish
from locos_tl.model.running.prefill import prefill, shared_length, sharing_order
from locos_tl.model.running.whole import by_pass
from locos_tl.model.text.reply import Limits, Reply
from locos_tl.model.text.tokenizer import Tokenizer
from locos_tl.model.view.protocol import Tokens
from locos_tl.retrieval.scoring.capture import PROMPT_ROWS, Capture, Pass, PerKey, joined_rows

_NO_TOKEN = -1  # as the target of the step that stops a reply


@dataclass(frozen=True)
class StepsToCapture:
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


_RowAt = Callable[[int], _Row]  # from a step to the recording that has it
_Recorder = Callable[[list[int], list[int], list[int]], _RowAt]  # of a reply, its steps and others


class AnswerRecorder:
    """Answers batches of prompts."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        limits: Limits,
        prompts: Sequence[TrialPrompt],
        wanted: StepsToCapture,
    ) -> None:
        self.tokenizer = tokenizer
        self.limits = limits
        self.prompts = prompts
        self.wanted = wanted
        self._successor = dict(pairwise(sharing_order([prompt.tokens for prompt in prompts])))
        self._carried: tuple[Tokens, CachedBatch] | None = None
        self._carried_pin = 1

    def answer(self, indices: Sequence[int], batching: Batching) -> Iterator[tuple[int, Outcome]]:
        view = self.tokenizer.view
        if view.reads_whole:
            yield from ((index, self._alone(self.prompts[index], batching)) for index in indices)
            return
        prompts = [self.prompts[i] for i in indices]
        bodies = [prompt.tokens[:-PROMPT_ROWS] for prompt in prompts]
        fed = [[*prompt.tokens[-PROMPT_ROWS:], *prompt.forced] for prompt in prompts]
        room = max(map(len, fed))
        read = prefill(view, batching, bodies, after=self._take_carried(batching), room=room)
        batch = CachedBatch.stack(read, room=room)
        read.clear()
        columns = range(room)
        first = min(map(_tail, prompts)) - 1  # the first column that predicts any reply
        forced = Recording(batch, fed, columns, logits_at=columns[first:])

        replies = [prompt.reply(self.tokenizer, self.limits) for prompt in prompts]
        if not self.wanted.teacher_force:
            for prompt, reply, row in zip(prompts, replies, forced.logits.argmax(-1), strict=True):
                predicted = row[_tail(prompt) - 1 - first :][: len(prompt.forced) + 1]
                self._begin(prompt, reply, predicted.tolist())
            finish([batch.row(row) for row in range(len(replies))], replies)
        for row, index in enumerate(indices):
            recorder = partial(_in_one_pass, prompts[row], _Row(forced, row))
            yield index, self._outcome(prompts[row], replies[row], recorder)

        if indices[-1] in self._successor:
            following = self.prompts[self._successor[indices[-1]]].tokens[:-PROMPT_ROWS]
            if length := shared_length(view, bodies[-1], following):
                self._carried = bodies[-1][:length], batch.row(len(indices) - 1, length)
                self._carried_pin = view.pin

    def _alone(self, prompt: TrialPrompt, batching: Batching) -> Outcome:
        """Under a hook of the user's, where no pass can serve two steps."""
        reply = prompt.reply(self.tokenizer, self.limits)
        [cached] = prefill(self.tokenizer.view, batching, [prompt.tokens[:-1]])
        if not self.wanted.teacher_force:
            fed = [prompt.tokens[-1], *prompt.forced]
            self._begin(prompt, reply, (int(cached.feed([[x]], [0]).argmax()) for x in fed))
            finish([cached], [reply])
        return self._outcome(prompt, reply, partial(_in_a_pass_a_step, prompt, cached))

    def _begin(self, prompt: TrialPrompt, reply: Reply, predicted: Iterable[int]) -> None:
        """The reply as far as it is the expected one, which may be enough for its verdict."""
        reply.verify(prompt.forced, predicted)
        if not self.wanted.whole_reply and prompt.judge.is_settled(reply.text):
            reply.done = True

    def _take_carried(self, batching: Batching) -> tuple[Tokens, CachedBatch] | None:
        """The prefix that the last batch has in common with the next is all that outlives it."""
        carried = self._carried
        self._carried = None
        return carried if batching.share and self._carried_pin == self.tokenizer.view.pin else None

    def _outcome(self, prompt: TrialPrompt, reply: Reply, recorder: _Recorder) -> Outcome:
        verdict: Verdict = "forced" if self.wanted.teacher_force else prompt.judge.verdict(reply)
        generation = reply.text.strip()
        if verdict == "correct":
            tokens = reply.tokens
            located = self.tokenizer.locate(tokens[reply.start :])
            steps = [reply.start + i for i in located.overlapping(*prompt.judge.find(reply.text))]
            others = self._other_steps(reply, steps)
        elif verdict == "forced" or self.wanted.every_trial:
            tokens = prompt.forced
            steps = prompt.forced_steps
            others = []
        else:
            return Outcome(generation, verdict, None, reply.tokens, [])
        capture = self._capture(prompt, tokens, steps, others, recorder(tokens, steps, others))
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
        self, prompt: TrialPrompt, reply: list[int], steps: list[int], others: list[int], at: _RowAt
    ) -> Capture:
        view = self.tokenizer.view
        tokens = torch.tensor([*prompt.tokens, *reply[: max(steps + others)]], device=view.device)
        keys = torch.arange(len(tokens), device=view.device)
        needle = torch.isin(keys, keys.new_tensor(prompt.needle))

        def targets(steps: list[int]) -> torch.Tensor:
            return tokens.new_tensor([[*reply, _NO_TOKEN][step] for step in steps])

        def keys_at(step: int) -> int:
            return len(prompt.tokens) + step if view.reads_whole else len(tokens)

        def pattern(step: int, columns: Sequence[int]) -> PerKey:
            recording, row = at(step)
            return recording.pattern(row, columns, keys_at(step))

        def one_pass(own: list[int]) -> Pass:
            so_far = [step for step in steps if step <= own[-1]]
            recording, row = at(own[-1])
            rows = recording.rows(row, _columns(prompt, so_far), keys_at(own[-1]))
            measured = slice(len(so_far) - len(own), None)

            def replay() -> Replay:
                first = rows.positions[0]
                fed = tokens[first : rows.positions[-1] + 1].tolist()
                directions = view.unembedding(targets(so_far)) - view.mean_unembedding
                directions[: measured.start] = 0
                columns = [position - first for position in rows.positions]
                return Replay(
                    recording.cached.row(row, first), fed, along(view, columns, directions)
                )

            return Pass(rows, measured, needle[: keys_at(own[-1])], targets(so_far), replay)

        other_rows = [
            pattern(own[-1], _columns(prompt, own)) for own in by_pass(view, others) if own
        ]
        other_pattern = joined_rows(other_rows or [pattern(0, [])], len(tokens))
        return Capture(
            tokens=tokens,
            targets=targets(steps),
            needle=needle,
            visible=keys < len(prompt.tokens) + keys.new_tensor(steps)[:, None],
            prompt_pattern=joined_rows([pattern(0, range(_tail(prompt)))], len(tokens)),
            _others=(other_pattern, targets(others)) if self.wanted.whole_reply else None,
            passes=[one_pass(own) for own in by_pass(view, steps)],
            _ask=partial(self._question_pattern, prompt, at(0), len(tokens)),
        )

    def _question_pattern(
        self, prompt: TrialPrompt, read: _Row, n_keys: int, instead: str | None
    ) -> Float[Tensor, "layer head key"]:
        span = question_span(prompt.trial)
        if span is None:
            raise InputError(
                f"Trial {prompt.label} has no question after its needle: write 'Question: ' before "
                "it, or put its text into meta['question']."
            )
        start, end = span
        question = instead or prompt.text[start:end]
        rest = prompt.text[end:] if self.tokenizer.view.reads_whole else ""
        encoded = self.tokenizer.encode(prompt.text[:start] + question + rest)
        asked = encoded.tokens_in((start, start + len(question)))
        shared = len(commonprefix([encoded.tokens[: asked.start], prompt.tokens]))
        fed = encoded.tokens[shared:]
        columns = range(asked.start - shared, asked.stop - shared)
        recording = recording_of(read.recording.cached.row(read.number, shared), [fed], columns)
        return pad(recording.pattern(0, columns, shared).mean(2), (0, n_keys - shared))


def _tail(prompt: TrialPrompt) -> int:
    """How many of the prompt's last tokens are read in the recorded pass."""
    return min(PROMPT_ROWS, len(prompt.tokens))


def _columns(prompt: TrialPrompt, steps: Sequence[int]) -> list[int]:
    return [_tail(prompt) - 1 + step for step in steps]


def _recorded(prompt: TrialPrompt, cached: CachedBatch, read: list[int], steps: list[int]) -> _Row:
    """The prompt's last tokens and then `read`, from a batch that has the prompt."""
    tail = _tail(prompt)
    kept = sorted({*range(tail), *_columns(prompt, steps)})
    before = cached.row(0, len(prompt.tokens) - tail)
    return _Row(recording_of(before, [[*prompt.tokens[-tail:], *read]], kept), 0)


def _in_one_pass(
    prompt: TrialPrompt, forced: _Row, reply: list[int], steps: list[int], others: list[int]
) -> _RowAt:
    """The forced pass serves, unless the model's reply departed from it."""
    read = reply[: max(steps + others)]
    row = forced
    if read != prompt.forced[: len(read)]:
        row = _recorded(prompt, forced.recording.cached.row(forced.number), read, steps + others)
    return lambda step: row


def _in_a_pass_a_step(
    prompt: TrialPrompt, cached: CachedBatch, reply: list[int], steps: list[int], others: list[int]
) -> _RowAt:
    @cache
    def at(step: int) -> _Row:
        so_far = [earlier for earlier in steps if earlier < step]
        return _recorded(prompt, cached, reply[:step], [*so_far, step])

    return at
