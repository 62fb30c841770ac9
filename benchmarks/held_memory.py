"""The tensors that gradients and replays hold at their peak, as a multiple of the KV cache.

The shortcuts that only a CPU has are off, so this is the path that a GPU takes.
"""

from dataclasses import replace
from typing import Any
from unittest.mock import patch
from weakref import finalize

import torch
from common import MODEL
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import locos_tl as lt
from locos_tl.causal import direct_path
from locos_tl.model.checking import check_wiring
from locos_tl.model.view import wiring
from locos_tl.scoring import detectors

_TOKENS = 4096


class LiveBytes(TorchDispatchMode):
    """Counts each storage from the operation that makes it until it is freed."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: dict[int, int] = {}
        self.now = 0
        self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = {storage.data_ptr() for storage in _storages([args, kwargs])}
        for storage in _storages(result):
            address = storage.data_ptr()
            if address not in given and address not in self.sizes:
                self.sizes[address] = storage.nbytes()
                self.now += storage.nbytes()
                finalize(storage, self._freed, address)
        self.peak = max(self.peak, self.now)
        return result

    def _freed(self, address: int) -> None:
        self.now -= self.sizes.pop(address)


def _storages(values: Any) -> list[torch.UntypedStorage]:
    return [x.untyped_storage() for x in tree_leaves(values) if isinstance(x, torch.Tensor)]


def _one_heads_total_effect(c: lt.Capture) -> torch.Tensor:
    """The direct path's passes, with the last of its 270 alone."""
    [one] = c.passes
    z = direct_path.without_needle(one)
    one.replay.effects([[direct_path.Edit(("z", 0), z[0], 0)]])
    return direct_path.direct_effects(c) + direct_path.linearized_effects(c)


def report() -> None:
    verified = check_wiring.verified_shortcuts

    def off_the_cpu(*arguments: Any) -> Any:
        shortcuts, troubles = verified(*arguments)
        return replace(shortcuts, onednn_products=False), troubles

    with patch.object(check_wiring, "verified_shortcuts", off_the_cpu):
        model = lt.load(MODEL, device="cpu")
    cfg = model.cfg
    cache = 2 * cfg.n_layers * cfg.n_key_value_heads * cfg.d_head * 4 * _TOKENS
    trials = lt.make_trials(model, "literal", n=1, lengths=[_TOKENS])
    methods = {
        "locos": detectors.locos,
        "locos_total": detectors.locos_total,
        "the direct path": _one_heads_total_effect,
    }
    print(f"\n| {_TOKENS:,} tokens | peak / KV cache |\n|---|---|")
    for name, method in methods.items():
        with patch.object(wiring, "_MANY_QUERIES", torch.inf), LiveBytes() as live:
            lt.score_heads(model, trials, methods=[method], teacher_force=True, progress=False)
        print(f"| {name} | {live.peak / cache:.2f} |", flush=True)
