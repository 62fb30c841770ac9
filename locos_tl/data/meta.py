"""The keys of a trial's `meta` that mean something to us. Users may add any others."""

from typing import Literal, TypedDict

# How a reply is judged: see `judge.py`. Without one, it must hold an alias as whole words.
MatchRule = Literal["whole word", "normalised match", "sole label", "ROUGE-1 recall"]


class TrialMeta(TypedDict, total=False):
    # Judging the reply
    metric: MatchRule
    other_labels: list[str]  # of a closed set of answers, as in BABILong
    tagged: bool  # the reply may take many lines, and gives its answer in <answer> tags
    as_written: bool  # the answer follows the prompt with nothing put between them
    max_new_tokens: int  # in place of the experiment's own limit
    memory: list[str]  # what a model would say without the context

    # Keeping related trials together
    groups: list[str]
    passage: str  # the digest of the context as it was before a haystack was put around it
    pool: str  # trials of one pool stay on one side of a split, and may still be independent

    # Where the needle is
    question: str  # for qrhead, where the prompt does not mark it
    length: int
    depth: float
    length_unit: str
    template: str  # "plain", "chat" or "chat, thinking"

    # What a made trial says
    task: str
    relation: str
    fact: str
    name: str
    seed: int
    question_type: str
