"""TF32: a setting of PyTorch's that rounds products in float32."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, cast

import torch

from locos_tl.model.view.undo import undone

_BACKENDS: list[Any] = [torch.backends.cuda.matmul, cast(Any, torch.backends.mkldnn).matmul]


def products_are_exact() -> bool:
    return all(backend.fp32_precision in ("none", "ieee") for backend in _BACKENDS)


@contextmanager
def exact_products() -> Iterator[None]:
    """With TF32's rounding to allow for, a check in float32 would pass real errors.

    PyTorch has an older setting for it and a newer, and refuses to work while they disagree.
    """
    with ExitStack() as stack:
        if not products_are_exact():
            for backend in _BACKENDS:
                stack.enter_context(
                    undone(partial(setattr, backend, "fp32_precision", backend.fp32_precision))
                )
            stack.enter_context(
                undone(partial(torch.set_float32_matmul_precision, _older_setting()))
            )
            torch.set_float32_matmul_precision("highest")
        yield


def _older_setting() -> str:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # only the newer one was set
        return "highest"
