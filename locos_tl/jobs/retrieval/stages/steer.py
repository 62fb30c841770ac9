"""Steering toward the context on held-out trials."""

from collections.abc import Sequence
from dataclasses import dataclass

from locos_tl.errors import whole_number
from locos_tl.jobs.retrieval.stage import Findings, Stage, StageInputs
from locos_tl.retrieval.uses.steering_curve import STRENGTHS, checked_strengths, steering_curve
from locos_tl.runs.report import Section

_TITLE = "Can they steer"
_METHOD = (
    "A ranking's top heads attend more to the context: the strength is added to their attention "
    "scores there. The controls do so with as many random heads, or all heads. Three other methods "
    "take a second pass for each token. cad contrasts the prediction with that of a prompt without "
    "the context, and adacad does so as strongly as the two differ. decore contrasts it with that "
    "of the model without the heads. A reply follows the context if it gives the context's answer, "
    "and memory if it gives the remembered one instead."
)


@dataclass(frozen=True)
class SteerConfig:
    steer_heads: int | None = None
    strength: Sequence[float] | None = None

    def __post_init__(self) -> None:
        if self.steer_heads is not None:
            whole_number("--steer-heads", self.steer_heads, 1)
        checked_strengths(self.strength or STRENGTHS)


def _steer(inputs: StageInputs, config: SteerConfig) -> Findings:
    limits = inputs.asking.limits()
    curve = steering_curve(
        inputs.model,
        inputs.sets["held_out"],
        inputs.rankings(most=1),
        k=config.steer_heads,
        strength=config.strength or STRENGTHS,
        max_new_tokens=limits.max_new_tokens,
        thinking_budget=limits.thinking_budget,
        seed=inputs.asking.seed,
        **inputs.batch_options,
    )
    items = [_METHOD, curve, curve.plot()]
    if curve.trials["memory"].notna().any():
        items.append(curve.plot("memory"))
    items.append(Section("What it costs", [curve.plot(x) for x in ("repeated", "pasted", "score")]))
    files = {"steering_generations.csv": curve.trials, "steering.csv": curve.to_frame()}
    return Findings(files, [curve], [Section(_TITLE, items)], curve.reading())


_OUTPUTS = ("steering_generations.csv", "steering.csv")
STAGE = Stage("steer", _TITLE, _steer, SteerConfig, _OUTPUTS)
