"""Telling that memory has run out, on any device."""

import torch

_WORDS = ("out of memory", "can't allocate memory", "not enough memory", "Invalid buffer size")


def out_of_memory(error: BaseException) -> bool:
    """CUDA has a class for it; the CPU and MPS have only words."""
    if isinstance(error, (MemoryError, torch.OutOfMemoryError)):
        return True
    return isinstance(error, RuntimeError) and any(word in str(error) for word in _WORDS)
