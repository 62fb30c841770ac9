"""The processes that `accelerate launch` or `torchrun` started. Each has a rank, from 0."""

import os
from datetime import timedelta
from functools import cache
from typing import Any

import torch


@cache
def ranks() -> Any:
    """Accelerate's view of this process under a launcher, or None."""
    if int(os.environ.get("WORLD_SIZE", "1")) < 2:
        return None
    from accelerate import PartialState

    told_to = os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true"
    # Ranks meet once a stage, and one of them can be hours ahead.
    return PartialState(cpu=told_to or not torch.cuda.is_available(), timeout=timedelta(days=2))


def rank() -> int:
    """This process's index under a launcher, or else 0."""
    return ranks().process_index if ranks() else 0


def my_share(items: list[int]) -> list[int]:
    if not ranks():
        return items
    with ranks().split_between_processes(items) as share:
        return share if rank() < len(items) else []


def merged(mine: dict[Any, Any]) -> dict[Any, Any]:
    """What all the processes have, in each of them."""
    if not ranks():
        return mine
    from accelerate.utils import gather_object

    return dict(gather_object(list(mine.items())))
