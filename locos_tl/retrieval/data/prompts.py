"""Trials as one model's tokens."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass

from locos_tl.errors import InputError, excerpt
from locos_tl.model.decode import Limits, Reply
from locos_tl.model.stream import Tokens
from locos_tl.model.text import Codec
from locos_tl.retrieval.data.matching import Span, find_answer, is_settled, normalised
from locos_tl.retrieval.data.trials import Trial, without_needles


@dataclass(frozen=True)
class Prompt:
    """A tokenised trial."""

    label: str
    text: str
    answers: tuple[str, ...]
    tokens: Tokens
    needle: list[int]  # positions
    forced: list[int]  # the first answer, as teacher forcing appends it
    other_labels: Sequence[str]  # of a closed set of answers, as in BABILong
    lenient: bool  # accuracy ignores articles and punctuation, as in MuSiQue

    def find(self, reply: str) -> Span | None:
        """Where a reply gives the answer. With a closed set of answers, the first sentence must
        name it and no other."""
        if not self.other_labels:
            return find_answer(self.answers, reply)
        first = reply.partition(".")[0]
        return None if find_answer(self.other_labels, first) else find_answer(self.answers, first)

    def is_right(self, reply: str) -> bool:
        if self.find(reply) is not None:
            return True
        bare = [text for answer in self.answers if self.lenient and (text := normalised(answer))]
        return find_answer(bare, normalised(reply)) is not None

    def settled(self, reply: str) -> bool:
        return not self.other_labels and is_settled(self.answers, reply)

    def reply(self, codec: Codec, limits: Limits) -> Reply:
        return Reply(codec, limits, self.text, len(self.tokens))


def tokenise(codec: Codec, trials: Sequence[Trial], *, needles: bool = True) -> list[Prompt]:
    """Check and tokenise every trial before any is run. Without `needles`, they are cut out."""
    prompts = []
    for index, trial in enumerate(trials):
        label, text = trial.id or str(index), trial.prompt if needles else without_needles(trial)
        encoded = codec.encode(text)
        forced = codec.continuation(text, " " * (not text[-1].isspace()) + trial.answers[0].strip())
        codec.require_fit(f"Trial {label}", len(encoded.tokens), len(forced))
        needle = encoded.overlapping(*trial.spans) if needles else []
        if needles and trial.spans and not 0 < len(needle) < len(encoded.tokens):
            raise InputError(
                f"Trial {label}: the needle covers {len(needle)} of the {len(encoded.tokens)} "
                f"tokens of {excerpt(text)}. It must cover some of them, and not the whole prompt."
            )
        tokens, others = array("i", encoded.tokens), trial.meta.get("other_labels", ())
        lenient = trial.meta.get("metric") == "normalised match"
        prompts.append(Prompt(label, text, trial.answers, tokens, needle, forced, others, lenient))
    return prompts
