"""From what sources write toward each token of a reply to a verdict on any span of it."""

from dataclasses import dataclass
from typing import TypedDict

from jaxtyping import Float
from torch import Tensor

from locos_tl.io.spans import Span
from locos_tl.retrieval.citing.support import LEAST_SHARE, NEXT_TO_NOTHING, Evidence, SupportProbe
from locos_tl.retrieval.scoring.tracing import sum_by_span

_MOST_CITED = 3
_NEAR_THE_BEST = 1 / 3  # of the best source's score, that another needs to be cited beside it

Scores = Float[Tensor, "statement source"]


class Judged(TypedDict):
    """Statements, as JSON values. One that is unsupported has nothing in `cited`."""

    statements: list[Span]
    scores: list[list[float]]
    support: list[float]
    cited: list[list[int]]
    support_method: str
    threshold: float


@dataclass(frozen=True)
class Trace:
    by_step: Float[Tensor, "step source"]
    evidence: Evidence
    probe: SupportProbe | None

    def scores(self, spans: list[Span]) -> Scores:
        return sum_by_span(self.by_step.T, self.evidence.reply, spans).T

    def judged(self, spans: list[Span], scores: Scores) -> Judged:
        share = self.evidence.share(spans)
        if self.probe is None:
            support, threshold = share, LEAST_SHARE
            is_supported = share >= threshold
        else:
            support, threshold = self.probe(self.evidence.features(spans)), self.probe.threshold
            is_supported = (support >= threshold) & (share >= NEXT_TO_NOTHING)
        cited = [best_sources(x) if ok else [] for x, ok in zip(scores, is_supported, strict=True)]
        return Judged(
            statements=spans,
            scores=scores.tolist(),
            support=support.tolist(),
            cited=cited,
            support_method="share" if self.probe is None else "probe",
            threshold=threshold,
        )


def best_sources(scores: Float[Tensor, " source"]) -> list[int]:
    """The best source and up to two that come near it; none if no source writes toward it."""
    best = scores.argsort(descending=True, stable=True)[:_MOST_CITED].tolist()
    return [index for index in best if scores[index] > max(0, _NEAR_THE_BEST * float(scores.max()))]
