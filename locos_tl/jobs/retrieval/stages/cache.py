"""Accuracy against the KV cache that is kept."""

from collections.abc import Sequence
from dataclasses import dataclass

from locos_tl.defaults import RECENT, SINK
from locos_tl.jobs.retrieval.stage import Findings, Stage, StageInputs
from locos_tl.retrieval.causal import cache_budget
from locos_tl.retrieval.causal.cache_budget import cache_curve
from locos_tl.runs.report import Section

_TITLE = "KV-cache budget"
_METHOD = (
    "Do only the top heads need the whole context? Heads that share their keys and values form a "
    "KV group. The top groups see every token. The others see only the first few, which are the "
    "attention sink, and the most recent ones."
)


@dataclass(frozen=True)
class CacheConfig:
    keep: Sequence[float] | None = None
    sink: int = SINK
    recent: int = RECENT

    def __post_init__(self) -> None:
        cache_budget.check_options(self.keep or cache_budget.KEEP, self.sink, self.recent)


def _cache(inputs: StageInputs, config: CacheConfig) -> Findings:
    limits = inputs.asking.limits()
    curve = cache_curve(
        inputs.model,
        inputs.sets["held_out"],
        inputs.rankings(most=2),
        keep=config.keep or cache_budget.KEEP,
        sink=config.sink,
        recent=config.recent,
        max_new_tokens=limits.max_new_tokens,
        thinking_budget=limits.thinking_budget,
        seed=inputs.asking.seed,
        **inputs.batch_options,
    )
    section = Section(_TITLE, [_METHOD, curve, curve.plot()])
    return Findings({"cache.csv": curve.to_frame()}, [curve], [section], curve.reading())


STAGE = Stage("cache", _TITLE, _cache, CacheConfig)
