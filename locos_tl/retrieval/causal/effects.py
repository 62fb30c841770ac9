"""What the metric loses when a head's write from the needle is removed at the answer's steps.

The metric is the answer's logit less the mean logit. `direct`, `linearized` and `total` are
detectors.
"""

from jaxtyping import Float
from torch import Tensor

from locos_tl.model.intervening.replay import Edit
from locos_tl.retrieval.scoring.capture import Capture, Pass
from locos_tl.retrieval.scoring.detectors import PerStep


def _z(one: Pass) -> Float[Tensor, "layer pos head d_head"]:
    return one.rows.view.by_layer(one.replay.record(["z"]).values())


def without_needle(one: Pass) -> Float[Tensor, "layer pos head d_head"]:
    """Every head's z over the replayed positions, less what it took from the needle."""
    z = _z(one)
    z[:, one.replay.columns] -= one.rows.output_from(one.needle).to(z)
    return z


def direct(c: Capture) -> PerStep:
    """With every later head and MLP frozen."""

    def loss(one: Pass) -> PerStep:
        z = _z(one)[:, one.replay.columns]
        return -one.replay.direct_effects(z, -one.rows.output_from(one.needle).to(z))

    return c.by_step(loss)


def linearized(c: Capture) -> PerStep:
    """Through everything, to first order."""
    return c.phi_total[..., c.needle].sum(-1)


def total(c: Capture) -> PerStep:
    """Through everything, exactly."""

    def loss(one: Pass) -> PerStep:
        z = without_needle(one)
        edits = [[Edit(("z", layer), z[layer], head)] for layer, head in c.view.heads]
        return c.view.by_layer(-one.replay.effects(edits).unflatten(0, (-1, c.view.n_heads)))

    return c.by_step(loss)
