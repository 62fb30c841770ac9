"""How a pass is measured: at which positions, and by what function of the model's output there."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxtyping import Float
from torch import Tensor

from locos_tl.model.view.model_view import ModelView


class Readout(NamedTuple):
    """`measure` gets the logits at `columns`, or else the final norm's output, which costs less."""

    columns: list[int]
    measure: Callable[[Float[Tensor, "batch column d_out"]], Float[Tensor, "batch step"]]
    needs_logits: bool = False

    def after(self, count: int) -> "Readout":
        """For a pass that leaves out the first `count` tokens."""
        return self._replace(columns=[column - count for column in self.columns])


def along(
    view: ModelView,
    columns: Sequence[int],
    directions: Float[Tensor, "step d_model"],
    bias: Float[Tensor, " step"] | None = None,
) -> Readout:
    """A difference of logits at each step, before any soft-cap."""

    def measure(normed: Float[Tensor, "*batch step d_model"]) -> Float[Tensor, "*batch step"]:
        scale = view.wiring.logit_scale
        difference = (normed * (directions.to(normed) * scale)).sum(-1)
        return difference if bias is None else difference + bias.to(difference) * scale

    return Readout(list(columns), measure)
