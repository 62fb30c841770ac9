"""A share of the gap is a ratio of two means over the same resampled groups."""

import torch
from cases import assert_close

from locos_tl.curves.builder import shares
from locos_tl.maths.statistics import seeded

GAPS = 1 + 4 * torch.rand(12, generator=seeded(0))
NAMES = list("abcdefghijkl")


def test_effects_in_proportion_to_their_gaps_leave_no_doubt():
    assert_close(shares(0.3 * GAPS[:, None], GAPS, NAMES, 0), torch.full((3, 1), 0.3))


def test_copies_of_a_pair_do_not_narrow_the_interval():
    effects = torch.rand(12, 2, generator=seeded(1))
    once = shares(effects, GAPS, NAMES, 0)
    assert (once[2] - once[1]).min() > 0.05
    assert_close(shares(effects.repeat(5, 1), GAPS.repeat(5), NAMES * 5, 0), once)
