"""A command's settings."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from locos_tl.errors import InputError, one_of, whole_number
from locos_tl.retrieval.causal import cache_budget
from locos_tl.retrieval.causal.patching import POSITIONS
from locos_tl.retrieval.data.corruption import KINDS

EXTRAS = ("direct-path", "patch", "specificity", "cache")
_STAGES = {
    "run": ("score", "ablate"),
    "paper": ("score", "ablate", "direct-path", "patch", "specificity"),
}


@dataclass(frozen=True)
class Settings:
    """All that can change a result. None stands for a default that depends on the rest."""

    command: str
    model: str | None
    revision: str | None
    dtype: str
    trials: str | None
    format: str | None
    encoding: str | None
    subset: str | None
    split: str | None
    question_type: str | None
    task: str | None
    n: int | None
    lengths: list[int] | None
    depths: list[float] | None
    haystack: Path | None
    distractors: int | None
    rival: bool | None
    chat: bool
    thinking: bool
    answer_prefix: str
    max_new_tokens: int
    thinking_budget: int
    seed: int
    methods: list[str] | None = None
    teacher_force: bool = False
    lens: Path | None = None
    rankings: list[str] | None = None
    k: list[int] | None = None
    site: str = "query"
    mode: str = "mean"
    scores: list[Path] | None = None
    calibrate_on: Path | None = None
    also: Sequence[str] | None = None
    transfer: list[str] | None = None
    transfer_trials: int = 200
    check_trials: int = 16
    positions: str = "answer"
    screen: bool = False
    corruption: str = "fact"
    sender: str | None = None
    keep: Sequence[float] | None = None
    sink: int = cache_budget.SINK
    recent: int = cache_budget.RECENT

    def __post_init__(self) -> None:
        for extra in self.also or ():
            one_of("experiment", extra, EXTRAS)
        one_of("positions", self.positions, POSITIONS)
        one_of("corruption", self.corruption, KINDS)
        whole_number("--check-trials", self.check_trials, 1)
        whole_number("--transfer-trials", self.transfer_trials, 1)
        cache_budget.check_options(self.keep or cache_budget.KEEP, self.sink, self.recent)
        if self.command == "transfer" and not self.transfer:
            raise InputError(
                "Give --transfer a MuSiQue, BABILong or PopQA file, or any other trials."
            )

    @property
    def stages(self) -> list[str]:
        own = _STAGES.get(self.command, (self.command,))
        return list(dict.fromkeys([*own, *(self.also or ()), *["transfer"] * bool(self.transfer)]))
