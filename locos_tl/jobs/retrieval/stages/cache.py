"""Accuracy against the KV cache that is kept."""

from collections.abc import Sequence
from dataclasses import dataclass

from locos_tl.defaults import RECENT, SINK
from locos_tl.jobs.retrieval.stage import Findings, Stage, StageInputs
from locos_tl.retrieval.uses.cache_curve import KEEP, cache_curve, checked_shares
from locos_tl.runs.report import Section

_TITLE = "KV-cache budget"
_METHOD = (
    "How much of the KV cache can go? compress keeps the tokens that heads write most from while "
    "they read the end of the prompt. snapkv keeps those that get the most attention, and recent "
    "the last ones. All keep the first few, which are the attention sink."
)


@dataclass(frozen=True)
class CacheConfig:
    keep: Sequence[float] | None = None
    sink: int = SINK
    recent: int = RECENT

    def __post_init__(self) -> None:
        checked_shares(self.keep or KEEP, self.sink, self.recent)


def _cache(inputs: StageInputs, config: CacheConfig) -> Findings:
    limits = inputs.asking.limits()
    curve = cache_curve(
        inputs.model,
        inputs.sets["held_out"],
        keep=config.keep or KEEP,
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
