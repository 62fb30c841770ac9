"""What the metric loses when a head's write from the needle is removed at the answer's steps.

The metric is the answer's logit less the mean logit. Each function is a detector.
"""

from jaxtyping import Float
from torch import Tensor

from locos_tl.model.replay import Edit
from locos_tl.retrieval.score.capture import Capture
from locos_tl.retrieval.score.detectors import PerStep


def _z(c: Capture) -> Float[Tensor, "layer pos head d_head"]:
    return c.rows.net.by_layer(c.replay.record(["z"]).values())


def without_needle(c: Capture) -> Float[Tensor, "layer pos head d_head"]:
    """Every head's z over the replayed positions, less what it took from the needle."""
    z = _z(c)
    z[:, c.replay.columns] -= c.rows.output_from(c.needle).to(z)
    return z


def direct(c: Capture) -> PerStep:
    """With every later head and MLP frozen."""
    z = _z(c)[:, c.replay.columns]
    return -c.replay.direct_effects(z, -c.rows.output_from(c.needle).to(z))


def linearized(c: Capture) -> PerStep:
    """Through everything, to first order."""
    return c.phi_total[..., c.needle].sum(-1)


def total(c: Capture) -> PerStep:
    """Through everything, exactly."""
    z = without_needle(c)
    net = c.rows.net
    effects = c.replay.effects([[Edit(("z", layer), z[layer], head)] for layer, head in net.heads])
    return net.by_layer(-effects.unflatten(0, (-1, net.n_heads)))
