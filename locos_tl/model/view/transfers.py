"""The host waits for every copy to a device. These spare it most of them."""

from collections.abc import Sequence

import torch
from torch import Tensor


class Sent:
    """A tensor that hooks need at every step. It is sent to each device once."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self._copies: dict[tuple[torch.device, torch.dtype], Tensor] = {}

    def beside(self, x: Tensor) -> Tensor:
        """On the device of `x`; numbers also in its dtype."""
        dtype = x.dtype if self.tensor.is_floating_point() else self.tensor.dtype
        if (x.device, dtype) not in self._copies:
            with torch.inference_mode(False):  # a later pass may want gradients
                self._copies[x.device, dtype] = self.tensor.to(x.device, dtype, copy=True)
        return self._copies[x.device, dtype]


def as_index(positions: Sequence[int]) -> slice | list[int]:
    """A run of positions as a slice, which unlike a list needs no copy."""
    listed = list(positions)
    first = listed[0] if listed else 0
    is_a_run = first >= 0 and listed == list(range(first, first + len(listed)))
    return slice(first, first + len(listed)) if is_a_run else listed
