"""How much memory work may take on a device, and telling that it has run out."""

import ctypes
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import psutil
import torch

from locos_tl.errors import ModelError

_CPU_BYTES = 2**28  # more makes a CPU no faster
_SHARE = 24  # of an accelerator's memory
_GLIBC = ctypes.CDLL("libc.so.6") if platform.libc_ver()[0] == "glibc" else None
_WORDS = (
    "out of memory",
    "can't allocate memory",
    "not enough memory",
    "Invalid buffer size",
    "_STATUS_ALLOC_FAILED",  # of cuBLAS, cuDNN and cuSOLVER
)


def working_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory // _SHARE
    if device.type == "mps":  # which shares the host's
        return psutil.virtual_memory().total // _SHARE
    return _CPU_BYTES


def return_freed_memory() -> None:
    """glibc keeps freed pages that lie between tensors still in use, unless it is asked."""
    if _GLIBC is not None:
        _GLIBC.malloc_trim(0)


def out_of_memory(error: BaseException) -> bool:
    """CUDA has a class for it; its libraries, the CPU and MPS have only words."""
    if isinstance(error, (MemoryError, torch.OutOfMemoryError)):
        return True
    return isinstance(error, RuntimeError) and any(word in str(error) for word in _WORDS)


@contextmanager
def refusing(explain: Callable[[Exception], str]) -> Iterator[None]:
    """A block in which any failure becomes a `ModelError`, unless memory ran out.

    A model that we do not know can fail anywhere, and its libraries share no class of error.
    """
    try:
        yield
    except Exception as error:
        if out_of_memory(error) or isinstance(error, (ModelError, Warning)):
            raise
        raise ModelError(explain(error)) from error
