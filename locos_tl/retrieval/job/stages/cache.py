"""Accuracy against the KV cache that is kept."""

from collections.abc import Sequence
from dataclasses import dataclass

from locos_tl.retrieval.causal import cache_budget
from locos_tl.retrieval.causal.cache_budget import CacheCurve, cache_curve
from locos_tl.retrieval.job.stage import Materials, Stage, own_name


@dataclass(frozen=True)
class CacheConfig:
    keep: Sequence[float] | None = None
    sink: int = cache_budget.SINK
    recent: int = cache_budget.RECENT

    def __post_init__(self) -> None:
        cache_budget.check_options(self.keep or cache_budget.KEEP, self.sink, self.recent)


def _cache(materials: Materials, config: CacheConfig) -> CacheCurve:
    limits = materials.asking.limits()
    return cache_curve(
        materials.model,
        materials.sets["held_out"],
        materials.rankings(most=2),
        keep=config.keep or cache_budget.KEEP,
        sink=config.sink,
        recent=config.recent,
        max_new_tokens=limits.max_new_tokens,
        thinking_budget=limits.thinking_budget,
        seed=materials.asking.seed,
        **materials.pace,
    )


STAGE = Stage("cache", "KV-cache budget", _cache, CacheConfig, journal_file=own_name)
