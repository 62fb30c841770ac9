"""A prompt as one model's tokens, and the one rule for how an answer follows it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import regex

from locos_tl.errors import located
from locos_tl.heads import Marks
from locos_tl.io.files import digest
from locos_tl.model.text.tokenizer import Encoded, Tokenizer

# Scripts that are written without spaces between words.
UNSPACED = "".join(
    rf"\p{{scx={script}}}"
    for script in ("Han", "Hiragana", "Katakana", "Thai", "Lao", "Khmer", "Myanmar")
)
_TAKES_NO_SPACE = regex.compile(
    rf"""(?:
      \s
    | [\p{{Ps}}\p{{Pi}}¿¡]                      # an opening bracket or curly quote
    | (?<![^\s\p{{Ps}}]) (?:["'`]+ | \*\*)      # a straight quote at the start of a word
    | (?<!\d\s?) \p{{Sc}}                       # a currency sign before its amount
    | (?<=\s) [@\#]
    | (?<=\S) [/\\]
    | (?<=\w) [\p{{Pd}}=_@]                     # inside a word, as in "twenty-"
    | < \w+ >                                   # an opening tag
    | [{UNSPACED}\uff00-\uffef] \p{{Pf}}?
    ) \Z""",
    regex.VERBOSE,
)
_QUOTE_AFTER_A_KEY = regex.compile(r"""[:=,](["'`])\Z""")  # as in {"name":"
_SIGN = regex.compile(r"\S +[-−]\Z")
_CLINGS = regex.compile(r"[.,;:!?\p{Pe}]+(?!\w)|['’]s\b|\s")


def space_between(text: str, answer: str) -> str:
    """A space if one belongs between the text and what follows it, and else nothing."""
    line = text[-200:].rpartition("\n")[2]
    if not line or _TAKES_NO_SPACE.search(line) or _CLINGS.match(answer):
        return ""
    if (quote := _QUOTE_AFTER_A_KEY.search(line)) and line.count(quote[1]) % 2:
        return ""
    if _SIGN.search(line) and answer[:1].isdigit():
        return ""
    return " "


def lacks_a_space(text: str, answer: str) -> bool:
    """Whether an answer as written runs into the text before it. Digits may go on with a number."""
    is_one_number = text[-1:].isdigit() and answer[:1].isdigit()
    return bool(space_between(text, answer)) and not is_one_number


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
    named: Mapping[str, list[int]] = field(default_factory=dict, kw_only=True)  # positions

    @property
    def marks(self) -> Marks:
        return Marks(len(self.tokens), self.named)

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
        """Everything about the prompt that a result can depend on."""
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
    """Tokenise a prompt. An answer that is `as_written` follows it with nothing between."""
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
