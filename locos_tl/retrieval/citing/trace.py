"""From what sources write toward each token of a reply to a verdict on any span of it."""

from dataclasses import dataclass
from typing import TypedDict

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import pad

from locos_tl.io.spans import Span
from locos_tl.retrieval.citing.support import LEAST_SHARE, NEXT_TO_NOTHING, Evidence, SupportProbe
from locos_tl.retrieval.scoring.tracing import sum_by_span

_MOST_CITED = 3
_NEAR_THE_LARGEST = 1 / 2  # of the largest win, that a source needs to be cited beside the best

SourceScores = Float[Tensor, "statement source"]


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
    questions: list[int]  # sources that are never cited

    def scores(self, spans: list[Span]) -> SourceScores:
        return sum_by_span(self.by_step.T, self.evidence.reply, spans).T

    def judged(self, spans: list[Span], scores: SourceScores) -> Judged:
        share = self.evidence.share(spans)
        if self.probe is None:
            support, threshold = share, LEAST_SHARE
            is_supported = share >= threshold
        else:
            support, threshold = self.probe(self.evidence.features(spans)), self.probe.threshold
            is_supported = (support >= threshold) & (share >= NEXT_TO_NOTHING)
        can_be_cited = torch.ones(scores.shape[1])
        can_be_cited[self.questions] = 0
        if not can_be_cited.any():
            support = torch.zeros_like(support)
        cited = []
        for span, own, is_cited in zip(spans, scores, is_supported, strict=True):
            by_step = self.by_step[list(self.evidence.reply.tokens_in(span))]
            cited.append(
                best_sources(own * can_be_cited, by_step * can_be_cited) if is_cited else []
            )
        return Judged(
            statements=spans,
            scores=scores.tolist(),
            support=support.tolist(),
            cited=cited,
            support_method="share" if self.probe is None else "probe",
            threshold=threshold,
        )


def best_sources(
    scores: Float[Tensor, " source"], by_step: Float[Tensor, "step source"]
) -> list[int]:
    """The sources to cite: the one with the best score, and up to two that explain some token.

    A source *wins* a token if it writes more toward it than any other source does. One that only
    gathers a little from many tokens wins none, or none by much, and is beside the point.
    """
    most = by_step.amax(1, keepdim=True)
    largest_win = pad(by_step * (by_step == most), (0, 0, 0, 1)).amax(0)
    explains = largest_win >= _NEAR_THE_LARGEST * largest_win.max()
    best, *others = scores.argsort(descending=True, stable=True).tolist()
    chosen = [best, *(index for index in others if explains[index])]
    return [index for index in chosen[:_MOST_CITED] if scores[index] > 0]
