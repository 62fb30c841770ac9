"""What the metric loses when a head's write from the needle is removed at the answer's steps.

The metric is the answer's logit less the mean logit. Each function is a detector.
"""

from itertools import product

import torch
from jaxtyping import Float
from torch import Tensor

from locos_tl.model.replay import Activations, Edit
from locos_tl.retrieval.score.capture import Capture
from locos_tl.retrieval.score.detectors import PerStep


def _stacked(z: Activations) -> Float[Tensor, "layer pos head d_head"]:
    return torch.stack([x.to(z["z", 0].device, torch.float32) for x in z.values()])


def without_needle(c: Capture) -> Float[Tensor, "layer pos head d_head"]:
    """Every head's z over the replayed positions, less what it took from the needle."""
    z = _stacked(c.replay.record(["z"]))
    z[:, c.replay.columns] -= c.rows.output_from(c.needle).to(z)
    return z


def direct(c: Capture) -> PerStep:
    """With every later head and MLP frozen."""
    z = _stacked(c.replay.record(["z"]))[:, c.replay.columns]
    return -c.replay.direct_effects(z, -c.rows.output_from(c.needle).to(z))


def linearized(c: Capture) -> PerStep:
    """Through everything, to first order."""
    return c.phi_total[..., c.needle].sum(-1)


def total(c: Capture) -> PerStep:
    """Through everything, exactly."""
    z = without_needle(c)
    heads = product(range(z.shape[0]), range(z.shape[2]))
    effects = c.replay.effects([[Edit(("z", layer), z[layer], head)] for layer, head in heads])
    return -effects.unflatten(0, (len(z), -1))
