"""Find each trial's answer steps and capture them, decoding as little as possible.

One forced pass over the expected answer both records its rows and shows whether greedy decoding
would have written it. Only where it would not is the reply decoded, and its steps recorded anew.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch

from locos_tl.model.capture import Recording
from locos_tl.model.decode import Limits, Reply, finish
from locos_tl.model.prefill import prefill, shared_length, sharing_order
from locos_tl.model.replay import Replay
from locos_tl.model.stream import Plan, Stream, Tokens
from locos_tl.model.text import Codec
from locos_tl.retrieval.data.prompts import Prompt
from locos_tl.retrieval.score.detectors import PROMPT_ROWS, Capture


@dataclass(frozen=True)
class Outcome:
    """What the model said, and its answer steps if the answer is in it."""

    generation: str
    verdict: str
    capture: Capture | None


class Answerer:
    """Answers batches of prompts. `whole_reply` also records the steps outside the answer."""

    def __init__(
        self,
        codec: Codec,
        limits: Limits,
        prompts: Sequence[Prompt],
        *,
        teacher_force: bool,
        whole_reply: bool = False,
    ) -> None:
        self.codec, self.limits, self.prompts = codec, limits, prompts
        self.teacher_force, self.whole_reply = teacher_force, whole_reply
        order = sharing_order([prompt.tokens for prompt in prompts])
        self._successor = dict(pairwise(order))
        self._carried: tuple[Tokens, Stream] | None = None

    def answer(self, indices: Sequence[int], plan: Plan) -> Iterator[tuple[int, Outcome]]:
        prompts = [self.prompts[i] for i in indices]
        heads = [p.tokens[:-PROMPT_ROWS] for p in prompts]
        batch = Stream.stack(prefill(self.codec.net, plan, heads, after=self._take_carried(plan)))
        fed = [[*p.tokens[-PROMPT_ROWS:], *p.forced] for p in prompts]
        columns = range(max(map(len, fed)))
        first = min(_tail(p) for p in prompts) - 1
        forced = Recording(batch, fed, columns, logits_at=columns[first:])

        replies = [prompt.reply(self.codec, self.limits) for prompt in prompts]
        if self.teacher_force:
            for prompt, reply in zip(prompts, replies, strict=True):
                reply.tokens = prompt.forced
        else:
            for prompt, reply, row in zip(prompts, replies, forced.logits.argmax(-1), strict=True):
                predicted = row[_tail(prompt) - 1 - first :][: len(prompt.forced) + 1]
                reply.verify(prompt.forced, predicted.tolist())
                reply.done |= not self.whole_reply and prompt.settled(reply.text)
            finish(batch, replies)
        for row, index in enumerate(indices):
            yield index, self._outcome(prompts[row], replies[row], forced, row)

        following = self.prompts[self._successor.get(indices[-1], indices[-1])]
        if following is not prompts[-1] and (
            length := shared_length(self.codec.net, heads[-1], following.tokens[:-PROMPT_ROWS])
        ):
            self._carried = heads[-1][:length], batch.row(len(indices) - 1, length)

    def _take_carried(self, plan: Plan) -> tuple[Tokens, Stream] | None:
        """The prefix that the last batch has in common with the next is all that outlives it."""
        carried, self._carried = self._carried, None
        return carried if plan.share else None

    def _outcome(self, prompt: Prompt, reply: Reply, forced: Recording, row: int) -> Outcome:
        located = self.codec.locate(reply.tokens[reply.start :])
        text = self.codec.decode(reply.tokens) if self.teacher_force else reply.text
        whole = (len(text) - len(text.lstrip()), len(text) + 1)
        span = whole if self.teacher_force else prompt.find(text)
        if span is None:
            return Outcome(text.strip(), "still thinking" if reply.thinking else "wrong", None)
        steps = [reply.start + index for index in located.overlapping(span)]
        others = None
        if self.whole_reply:
            others = [step for step in range(reply.start, len(reply.tokens)) if step not in steps]
            others = others or [len(reply.tokens)] * reply.stopped
        capture = self._capture(prompt, reply.tokens, steps, others, forced, row)
        return Outcome(text.strip(), "forced" if self.teacher_force else "correct", capture)

    def _capture(
        self,
        prompt: Prompt,
        reply: list[int],
        steps: list[int],
        others: list[int] | None,
        recording: Recording,
        row: int,
    ) -> Capture:
        """Step t predicts `reply[t]`, from the position before it."""
        tail, wanted = _tail(prompt), steps + (others or [])
        read = reply[: max(wanted)]

        def columns(steps: list[int]) -> list[int]:
            return [tail - 1 + step for step in steps]

        if read != prompt.forced[: len(read)]:
            stream = recording.stream.row(row, len(prompt.tokens) - tail)
            fed = [*prompt.tokens[-tail:], *read]
            recording, row = Recording(stream, [fed], sorted({*range(tail), *columns(wanted)})), 0
        device = self.codec.net.device
        tokens = torch.tensor([*prompt.tokens, *read], device=device)
        keys = torch.arange(len(tokens), device=device)
        targets = torch.tensor([reply[step] for step in steps], device=device)

        def replay() -> Replay:
            net, first = self.codec.net, len(prompt.tokens) - 1 + steps[0]
            fed = tokens[first : len(prompt.tokens) + steps[-1]].tolist()
            directions = net.unembedding(targets) - net.mean_unembedding
            at = [step - steps[0] for step in steps]
            return Replay(recording.stream.row(row, first), fed, at, directions)

        return Capture(
            recording.rows(row, columns(steps), len(tokens)),
            tokens,
            targets=targets,
            replay=replay,
            needle=torch.isin(keys, keys.new_tensor(prompt.needle)),
            visible=keys < len(prompt.tokens) + keys.new_tensor(steps)[:, None],
            prompt_pattern=recording.pattern(row, range(tail), len(tokens)),
            other_pattern=None
            if others is None
            else recording.pattern(row, columns(others), len(tokens)),
        )


def _tail(prompt: Prompt) -> int:
    return min(PROMPT_ROWS, len(prompt.tokens))
