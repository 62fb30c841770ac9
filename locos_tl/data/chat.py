"""A trial in a model's chat template."""

from dataclasses import replace

from locos_tl.data.matching import find_needle
from locos_tl.data.trial import Trial, marked, meta_of
from locos_tl.errors import InputError, located
from locos_tl.model.text.prompt import joint
from locos_tl.model.text.tokenizer import Tokenizer


def in_chat(
    tokenizer: Tokenizer, trial: Trial, label: str, thinking: bool, answer_prefix: str
) -> Trial:
    """The prompt as a user's message, with the needle and the context marked where they now are."""
    if meta_of(trial).get("template", "plain") != "plain":
        raise InputError(f"Trial {label} is in a chat template already: use it as it is.")
    with located(f"Trial {label}"):
        chat = tokenizer.template.chat(trial.prompt, thinking)
        tokenizer.template.require_plain_text(answer_prefix)
    text = chat.text
    if answer_prefix:
        text += "".join(joint(tokenizer, text, answer_prefix)) + answer_prefix
    spans = [chat.moved(span) for span in trial.spans]
    still_found = isinstance(trial.needle, str) and find_needle(trial.needle, text) == spans
    return replace(
        trial,
        prompt=text,
        needle=trial.needle if still_found or not spans else spans,
        context=marked(text, chat.moved(trial.context_span)) if trial.context_span else None,
        meta={**trial.meta, "template": "chat, thinking" if thinking else "chat"},
    )
