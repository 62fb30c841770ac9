"""A question as the paper's downstream tasks ask it: reason first, then answer in tags."""

from dataclasses import replace

from locos_tl.data.trial import Trial, marked

_INSTRUCTION = (
    "Use only the text below. Work through the question one step at a time, and finish with a "
    "short answer between <answer> and </answer>.\n\n"
)


def step_by_step(trial: Trial, max_new_tokens: int) -> Trial:
    """A trial with no context to reason about stays as it is."""
    if trial.context_span is None or not trial.prompt.endswith("\nAnswer:"):
        return trial
    start, end = trial.context_span
    if any(first < start or last > end for first, last in trial.spans):
        return trial
    prompt = _INSTRUCTION + trial.prompt[start:].removesuffix("\nAnswer:")
    shift = len(_INSTRUCTION) - start
    return replace(
        trial,
        prompt=prompt,
        needle=[(first + shift, last + shift) for first, last in trial.spans] or None,
        context=marked(prompt, (start + shift, end + shift)),
        meta={**trial.meta, "tagged": True, "max_new_tokens": max_new_tokens},
    )
