"""A trial in a model's chat template."""

from dataclasses import replace

from locos_tl.errors import InputError
from locos_tl.model.text import THINK_CLOSE, Codec, opens_thinking
from locos_tl.retrieval.data.matching import Span, find_needle
from locos_tl.retrieval.data.trial import Trial, marked, meta_of


def in_chat(codec: Codec, trial: Trial, label: str, thinking: bool, answer_prefix: str) -> Trial:
    """The prompt as a user's message, with the needle and the context marked where they now are."""
    text = codec.chat(trial.prompt, thinking)
    body = trial.prompt.strip()  # templates may trim it
    if body not in text or meta_of(trial).get("template", "plain") != "plain":
        raise InputError(
            f"Trial {label} is in a chat template already, or the template rewrites it: apply the "
            "template yourself, and mark the needle in the result."
        )
    start = text.rindex(body)
    shift = start - trial.prompt.index(body)
    if answer_prefix and opens_thinking(text):  # some templates always open a block
        text += f"{THINK_CLOSE}\n\n"
    text += answer_prefix

    def moved(span: Span) -> Span:
        return max(span[0] + shift, start), min(span[1] + shift, start + len(body))

    spans = [moved(span) for span in trial.spans]
    still_found = isinstance(trial.needle, str) and find_needle(trial.needle, text) == spans
    return replace(
        trial,
        prompt=text,
        needle=trial.needle if still_found or not spans else spans,
        context=marked(text, moved(trial.context_span)) if trial.context_span else None,
        meta={**trial.meta, "template": "chat, thinking" if thinking else "chat"},
    )
