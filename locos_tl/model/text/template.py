"""A checkpoint's chat template: where a message goes, and what form a reply has.

We learn both by rendering made-up turns, so no template is known here by its name.
"""

import re
from collections.abc import Collection, Sequence
from datetime import date
from functools import cached_property
from typing import Any, NamedTuple

from jinja2 import TemplateError

from locos_tl.errors import InputError, first_line
from locos_tl.io.text import Span
from locos_tl.model.view import internals

_MESSAGE = "Lorem ipsum"
_ANSWER = "Dolor sit"
_MARK = re.compile("\ue000(\\d+)\ue001")  # a number between characters that no text has
_TODAY = date(2024, 7, 26)  # for templates that state the date, so that a seed fixes the prompts
_DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


Message = dict[str, Any]  # with a role and a content


class Tags(NamedTuple):
    """What a model writes before its answer, such as its thinking."""

    opening: str
    closing: str
    gap: str = ""  # between the block and the answer


THINKING = Tags("<think>", "</think>", "\n\n")
_CHANNELS = Tags("<|channel|>", "<|channel|>final<|message|>")
_OTHER_BLOCKS = (_CHANNELS, Tags("[THINK]", "[/THINK]"), Tags("<seed:think>", "</seed:think>"))


class Chat(NamedTuple):
    """A message in a rendered conversation, whose `text` goes up to where the assistant starts."""

    text: str
    message: Span  # where it now is, less any white space at its ends that the template trimmed
    shift: int  # by which its characters have moved

    def moved(self, span: Span) -> Span:
        start, end = self.message
        return max(span[0] + self.shift, start), min(span[1] + self.shift, end)


class _Turn(NamedTuple):
    before: str  # the user's message
    after: str  # it, up to where the assistant starts
    lead: str  # that the template puts before the assistant's answer
    end: str  # that follows an answer


class Template:
    """A tokenizer's chat template, if it has one. `adds_bos` says that every prompt gets a BOS."""

    def __init__(self, tokenizer: Any, name: str, adds_bos: bool) -> None:
        self._tokenizer = tokenizer
        self._name = name
        self._adds_bos = adds_bos
        self._source = str(tokenizer.chat_template or "")

    def _render(self, message: str, answer: str | None, thinking: bool) -> str:
        messages = [{"role": "user", "content": message}]
        if answer is not None:
            messages.append({"role": "assistant", "content": answer})
        return self._render_all(messages, answer is None, thinking)

    def _render_all(self, messages: Sequence[Message], is_asking: bool, thinking: bool) -> str:
        tokenizer = self._tokenizer
        options = {} if internals.has_own_bos(tokenizer) else {"bos_token": ""}
        text = tokenizer.apply_chat_template(
            list(messages),
            tokenize=False,
            add_generation_prompt=is_asking,
            enable_thinking=thinking,
            chat_template=_DATE_CALL.sub(_fixed_date, tokenizer.get_chat_template()),
            **options,
        )
        # `model.generate(text)` adds the BOS too, and would not notice that it is there already.
        return text.removeprefix(tokenizer.bos_token) if self._adds_bos else text

    @cached_property
    def _turns(self) -> dict[bool, _Turn]:
        """With and without thinking; none if the template cannot show a plain message."""
        turns = {}
        for thinking in (False, True) if self._source else ():
            try:
                asked = self._render(_MESSAGE, None, thinking)
            except (TemplateError, ValueError):
                continue
            before, found, after = asked.partition(_MESSAGE)
            if found:
                turns[thinking] = _Turn(before, after, *self._around_an_answer(asked, thinking))
        return turns

    def _around_an_answer(self, asked: str, thinking: bool) -> tuple[str, str]:
        try:
            before, found, end = self._render(_MESSAGE, _ANSWER, thinking).partition(_ANSWER)
        except TemplateError:
            found = ""
        if not found:  # it shows only the user's turn, so an answer is taken to end as that does
            return "", asked.partition(_MESSAGE)[2]
        return before[len(asked) :] if before.startswith(asked) else "", end

    # The user's turn

    @property
    def exists(self) -> bool:
        return bool(self._source)

    def chat(self, message: str, thinking: bool = False) -> Chat:
        return self.conversation([{"role": "user", "content": message}], [0], thinking)[0]

    def conversation(
        self, messages: Sequence[Message], wanted: Collection[int], thinking: bool = False
    ) -> dict[int, Chat]:
        """The messages in the template, and where each of the `wanted` ones is."""
        if not self._source:
            raise InputError(f"{self._name} has no chat template: use plain prompts with it.")
        for message in messages:
            self.require_plain_text(message["content"])
        try:
            text = self._render_all(messages, True, thinking)
        except TemplateError as error:
            raise InputError(
                f"The chat template of {self._name} refuses these messages: {first_line(error)}"
            ) from None
        # A message is where a mark would be in its place.
        marked = [
            message | {"content": f"\ue000{index}\ue001"} if index in wanted else message
            for index, message in enumerate(messages)
        ]
        *parts, ending = _MARK.split(self._render_all(marked, True, thinking))
        last_end = len(text) - len(ending.lstrip())
        chats: dict[int, Chat] = {}
        end = 0
        for before, number in zip(parts[::2], parts[1::2], strict=True):
            content = messages[int(number)]["content"]
            body = content.strip()
            start = text.find(body, end + len(before.strip()), last_end)
            if start < 0:
                break
            end = start + len(body)
            shift = start - content.index(body)
            is_whole = shift >= 0 and text.startswith(content, shift)
            span = (shift, shift + len(content)) if is_whole else (start, end)
            chats.setdefault(int(number), Chat(text, span, shift))
        if lost := [index for index in sorted(wanted) if index not in chats]:
            raise InputError(
                f"The chat template of {self._name} rewrites or leaves out this "
                f"{messages[lost[0]]['role']} message: apply it yourself, and pass the result as a "
                "plain prompt."
            )
        return chats

    def require_plain_text(self, text: str) -> None:
        """Refuse special tokens in a message: they would end the turn or speak for the model."""
        for token in self._control_tokens:
            if token in text:
                raise InputError(
                    f"The text holds {token!r}, which {self._name} would read as a control token "
                    "and not as text. Remove it; or, if the text is in a chat template already, "
                    "use it as a plain prompt."
                )

    @cached_property
    def _control_tokens(self) -> list[str]:
        added = self._tokenizer.added_tokens_decoder.values()
        marks = "".join(block.opening + block.closing for block in self.blocks) + self._source
        return [
            token.content
            for token in added
            if token.special or (token.content.startswith(("<", "[")) and token.content in marks)
        ]

    # The assistant's turn

    def _knows(self, block: Tags) -> bool:
        return block.opening in self._source or block.opening in self._added

    @cached_property
    def _added(self) -> dict[str, int]:
        return self._tokenizer.get_added_vocab()

    @cached_property
    def blocks(self) -> list[Tags]:
        """The blocks, such as thinking, that a reply may start with. They are not its text."""
        blocks = [*filter(self._knows, _OTHER_BLOCKS), THINKING]
        for turn in self._turns.values():
            lead = turn.lead.strip()
            if lead and not any(block.closing in lead for block in blocks):
                blocks.append(Tags(lead, lead))
        return blocks

    def open_block(self, prompt: str) -> Tags | None:
        """The block that a reply starts inside, where the prompt has opened one."""
        ending = prompt[-200:].rstrip()
        opened = (block for block in self.blocks if block.opening != block.closing)
        return next((block for block in opened if ending.endswith(block.opening)), None)

    def lead(self, prompt: str, thinking: bool = False) -> str | None:
        """What stands between a prompt and an answer that is given at once, with no thinking.

        None where the prompt ends in running text, of which the template says nothing.
        """
        if block := self.open_block(prompt):
            return block.closing + block.gap
        turns = [self._turns[mode] for mode in (thinking, not thinking) if mode in self._turns]
        turn = next((x for x in turns if x.after.strip() and prompt.endswith(x.after)), None)
        if turn is None:
            return "" if prompt.endswith(tuple(self._control_tokens)) else None
        if turn.lead.strip():
            return turn.lead
        if _CHANNELS in self.blocks and not prompt.endswith(_CHANNELS.closing):
            return _CHANNELS.closing
        if thinking and self._knows(THINKING):
            return f"{THINKING.opening}\n\n{THINKING.closing}{THINKING.gap}"
        return turn.lead

    @cached_property
    def end_of_turn(self) -> int | None:
        """The token that the template puts after an answer."""
        for turn in self._turns.values():
            for token in sorted(self._control_tokens, key=len, reverse=True):
                if turn.end.lstrip().startswith(token):
                    return self._added[token]
        return None


def _fixed_date(call: re.Match[str]) -> str:
    return repr(_TODAY.strftime(call[2]))
