"""A prompt as one model's tokens, and the one rule for how an answer follows it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from locos_tl.errors import located
from locos_tl.io.files import digest
from locos_tl.model.text.spacing import space_between
from locos_tl.model.text.tokenizer import Encoded, Tokenizer


@dataclass(frozen=True, eq=False)
class Prompt(Encoded):
    """Tokens that fit the model's context, with their offsets, and any answer that is to be forced.

    Attributes:
        label: Names it in messages.
        lead: What the template puts before an answer, such as an empty thinking block.
        answer: With the space before it, if the model would write one.
    """

    label: str
    lead: Encoded
    answer: Encoded

    @property
    def forced(self) -> list[int]:
        """What the model writes if it gives that answer at once."""
        return [*self.lead.tokens, *self.answer.tokens]

    @property
    def answer_start(self) -> int:
        return len(self.lead.tokens)

    @property
    def length(self) -> int:
        return len(self.tokens) + len(self.forced)

    @property
    def content(self) -> list[Any]:
        """All of it that a result can depend on."""
        return [self.text, self.forced]

    @cached_property
    def digest(self) -> str:
        """A short name for that content."""
        return digest(repr(self.content))

    @property
    def forced_steps(self) -> list[int]:
        """The indices in `forced` of the answer's own tokens: not the lead, nor a lone space."""
        text = self.answer.text
        own = self.answer.tokens_in((len(text) - len(text.lstrip()), len(text)))
        return [self.answer_start + index for index in own]


def joint(
    tokenizer: Tokenizer, prompt: str, answer: str, thinking: bool = False
) -> tuple[str, str]:
    """What comes between a prompt and an answer: the template's lead, and then any space."""
    lead = tokenizer.template.lead(prompt, thinking)
    if lead is None:
        return "", space_between(prompt, answer)
    if lead.endswith(" "):  # a space belongs to the token after it
        return lead[:-1], "" if answer[:1].isspace() else " "
    return lead, ""


def encode_prompt(
    tokenizer: Tokenizer,
    label: str,
    text: str,
    answer: str = "",
    *,
    thinking: bool = False,
    as_written: bool = False,
) -> Prompt:
    """An answer that is `as_written` follows the prompt with nothing between them."""
    lead, space = (
        joint(tokenizer, text, answer, thinking) if answer and not as_written else ("", "")
    )
    with located(label):
        encoded = tokenizer.encode(text)
        encoded_lead = tokenizer.encode_reply(text, lead)
        encoded_answer = tokenizer.encode_reply(text + lead, space + answer)
    prompt = Prompt(text, encoded.tokens, encoded.offsets, label, encoded_lead, encoded_answer)
    tokenizer.require_fit(label, len(prompt.tokens), len(prompt.forced))
    return prompt
