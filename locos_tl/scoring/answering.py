"""Find each trial's answer steps and capture them, decoding as little as possible.

One forced pass over the expected answer both records its rows and shows whether greedy decoding
would have written it. Only where it would not is the reply decoded, and its steps recorded anew.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from os.path import commonprefix
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import pad

from locos_tl.data.prompts import TrialPrompt, question_span
from locos_tl.data.trial import Verdict
from locos_tl.errors import InputError
from locos_tl.model import Tokens
from locos_tl.model.intervening.replay import Replay, along
from locos_tl.model.observing.recording import Recording, recording_of
from locos_tl.model.running.batch import Batch, Batching, stacked
from locos_tl.model.running.decode import finish, prefill, shared_length, sharing_order
from locos_tl.model.running.whole import by_pass
from locos_tl.model.text.reply import Limits, Reply
from locos_tl.model.text.tokenizer import Tokenizer
from locos_tl.scoring.capture import PROMPT_ROWS, Capture, Pass, PerKey, joined_rows

_NO_TOKEN = -1  # as the target of the step that stops a reply


@dataclass(frozen=True)
class StepsToCapture:
    """The settings that decide which steps of a reply are captured."""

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


class _Recorded(NamedTuple):
    """One sequence of a recording."""

    recording: Recording
    row: int


class AnswerRecorder:
    """A reader of prompts in batches, which judges each reply and captures its answer steps."""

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
        self._carried: tuple[Tokens, Batch] | None = None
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
        marks = [prompt.marks for prompt in prompts]
        read = prefill(view, batching, bodies, marks, after=self._take_carried(batching), room=room)
        batch = stacked(read, room=room)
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
            yield index, self._outcome(prompts[row], replies[row], _Recorded(forced, row))

        if indices[-1] in self._successor:
            following = self.prompts[self._successor[indices[-1]]].tokens[:-PROMPT_ROWS]
            if length := shared_length(view, bodies[-1], following):
                self._carried = bodies[-1][:length], batch.row(len(indices) - 1, length)
                self._carried_pin = view.pin

    def _alone(self, prompt: TrialPrompt, batching: Batching) -> Outcome:
        """Answer one prompt under a user's hook, where no pass can serve two steps."""
        reply = prompt.reply(self.tokenizer, self.limits)
        [cached] = prefill(self.tokenizer.view, batching, [prompt.tokens[:-1]], [prompt.marks])
        if not self.wanted.teacher_force:
            fed = [prompt.tokens[-1], *prompt.forced]
            self._begin(prompt, reply, (int(cached.feed([[x]], [0]).argmax()) for x in fed))
            finish([cached], [reply])
        return self._outcome(prompt, reply, cached)

    def _begin(self, prompt: TrialPrompt, reply: Reply, predicted: Iterable[int]) -> None:
        """The reply as far as it is the expected one, which may be enough for its verdict."""
        reply.verify(prompt.forced, predicted)
        if not self.wanted.whole_reply and prompt.judge.is_settled(reply.text):
            reply.done = True

    def _take_carried(self, batching: Batching) -> tuple[Tokens, Batch] | None:
        """The prefix that the last batch has in common with the next is all that outlives it."""
        carried = self._carried
        self._carried = None
        return carried if batching.share and self._carried_pin == self.tokenizer.view.pin else None

    def _outcome(self, prompt: TrialPrompt, reply: Reply, read: _Recorded | Batch) -> Outcome:
        """The verdict, and the capture of any steps that are to be scored."""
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
        answer = _Answer(self.tokenizer, prompt, tokens, steps, others, read)
        capture = answer.capture(self.wanted.whole_reply)
        return Outcome(generation, verdict, capture, tokens, steps)

    def _other_steps(self, reply: Reply, steps: list[int]) -> list[int]:
        """The reply's steps outside the answer; the one that stops it, if there are no others."""
        if not self.wanted.whole_reply:
            return []
        others = [step for step in range(reply.start, len(reply.tokens)) if step not in steps]
        if not others and reply.stopped:
            return [len(reply.tokens)]
        return others


class _Answer:
    """The recorded passes over one reply, from which its `Capture` is put together.

    Usually one pass has all steps. Under a hook of the user's, each step has a pass of its own.

    Args:
        steps: The steps of the answer. Step t predicts `reply[t]`.
        others: Steps outside the answer, whose attention is wanted too.
        read: The forced pass over the expected answer; or under a user's hook, the prompt's batch.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: TrialPrompt,
        reply: list[int],
        steps: list[int],
        others: list[int],
        read: _Recorded | Batch,
    ) -> None:
        self._tokenizer = tokenizer
        self._view = tokenizer.view
        self._prompt = prompt
        self._reply = reply
        self._steps = steps
        self._others = others
        fed = reply[: max(steps + others)]
        self._tokens = torch.tensor([*prompt.tokens, *fed], device=self._view.device)
        self._keys = torch.arange(len(self._tokens), device=self._view.device)
        self._needle = torch.isin(self._keys, self._keys.new_tensor(prompt.needle))

        self._recorded: dict[int, _Recorded] = {}  # by step
        if isinstance(read, Batch):
            for step in {0, *steps, *others}:
                so_far = [earlier for earlier in steps if earlier < step]
                self._recorded[step] = _record(prompt, read, reply[:step], [*so_far, step])
            return
        if fed != prompt.forced[: len(fed)]:  # the model's reply departed from the forced one
            read = _record(prompt, read.recording.cached.row(read.row), fed, steps + others)
        self._recorded = dict.fromkeys([0, *steps, *others], read)

    def capture(self, whole_reply: bool) -> Capture:
        prompt = self._prompt
        n_keys = len(self._tokens)
        groups = [own for own in by_pass(self._view, self._others) if own]
        other_rows = [self._pattern(own[-1], _columns(prompt, own)) for own in groups]
        other_pattern = joined_rows(other_rows or [self._pattern(0, [])], n_keys)
        return Capture(
            tokens=self._tokens,
            targets=self._targets(self._steps),
            needle=self._needle,
            visible=self._keys < len(prompt.tokens) + self._keys.new_tensor(self._steps)[:, None],
            prompt_pattern=joined_rows([self._pattern(0, range(_tail(prompt)))], n_keys),
            _others=(other_pattern, self._targets(self._others)) if whole_reply else None,
            passes=[self._pass(own) for own in by_pass(self._view, self._steps)],
            _ask=self._question_pattern,
        )

    def _targets(self, steps: list[int]) -> Int[Tensor, " step"]:
        return self._tokens.new_tensor([[*self._reply, _NO_TOKEN][step] for step in steps])

    def _n_keys(self, step: int) -> int:
        """How many tokens the pass of that step has read."""
        return len(self._prompt.tokens) + step if self._view.reads_whole else len(self._tokens)

    def _pattern(self, step: int, columns: Sequence[int]) -> PerKey:
        recording, row = self._recorded[step]
        return recording.pattern(row, columns, self._n_keys(step))

    def _pass(self, own: list[int]) -> Pass:
        """The pass that stands for the steps `own`. It also has the answer's earlier steps."""
        last = own[-1]
        so_far = [step for step in self._steps if step <= last]
        recording, row = self._recorded[last]
        rows = recording.rows(row, _columns(self._prompt, so_far), self._n_keys(last))
        targets = self._targets(so_far)
        n_earlier = len(so_far) - len(own)

        def replay() -> Replay:
            first = rows.positions[0]
            fed = self._tokens[first : rows.positions[-1] + 1].tolist()
            directions = self._view.unembedding(targets) - self._view.mean_unembedding
            directions[:n_earlier] = 0
            readout = along(self._view, rows.positions, directions).after(first)
            return Replay(recording.cached.row(row, first), [fed], [readout])

        needle = self._needle[: self._n_keys(last)]
        return Pass(rows, slice(n_earlier, None), needle, targets, replay)

    def _question_pattern(self, instead: str | None) -> Float[Tensor, "layer head key"]:
        prompt = self._prompt
        read = self._recorded[0]
        span = question_span(prompt.trial)
        if span is None:
            raise InputError(
                f"Trial {prompt.label} has no question after its needle: write 'Question: ' before "
                "it, or put its text into meta['question']."
            )
        start, end = span
        question = instead or prompt.text[start:end]
        rest = prompt.text[end:] if self._view.reads_whole else ""
        encoded = self._tokenizer.encode(prompt.text[:start] + question + rest)
        asked = encoded.tokens_in((start, start + len(question)))
        shared = len(commonprefix([encoded.tokens[: asked.start], prompt.tokens]))
        fed = encoded.tokens[shared:]
        columns = range(asked.start - shared, asked.stop - shared)
        recording = recording_of(read.recording.cached.row(read.row, shared), [fed], columns)
        return pad(recording.pattern(0, columns, shared).mean(2), (0, len(self._tokens) - shared))


def _tail(prompt: TrialPrompt) -> int:
    """How many of the prompt's last tokens are read in the recorded pass."""
    return min(PROMPT_ROWS, len(prompt.tokens))


def _columns(prompt: TrialPrompt, steps: Sequence[int]) -> list[int]:
    return [_tail(prompt) - 1 + step for step in steps]


def _record(prompt: TrialPrompt, cached: Batch, read: list[int], steps: list[int]) -> _Recorded:
    """Record a pass over the prompt's last tokens and `read`. `cached` has read the prompt."""
    tail = _tail(prompt)
    kept = sorted({*range(tail), *_columns(prompt, steps)})
    before = cached.row(0, len(prompt.tokens) - tail)
    return _Recorded(recording_of(before, [[*prompt.tokens[-tail:], *read]], kept), 0)
