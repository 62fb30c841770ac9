"""Reading in pieces through layers that have no heads: DeltaNet, Mamba-2, short convolutions.

Such a *mixer* keeps a state in place of keys and values, and a state cannot be cut back to a
prefix or padded. So the mixer's inputs stand in the KV cache, where they are cut, padded and shared
like keys. The state is kept beside them for as long as it fits, and else computed from them anew.
"""

import copy
import inspect
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from locos_tl.model.view import internals
from locos_tl.model.view.model_view import ModelView

Hidden = Float[Tensor, "batch pos d_model"]


class State(NamedTuple):
    """A mixer's state after all that a batch has read. It is never edited, so it can be shared."""

    cache: Any  # of `transformers`
    rows: list[int]  # which of its rows the batch's rows are


States = dict[int, State]  # by layer


def of_rows(states: States, rows: Sequence[int]) -> States:
    return {
        layer: State(state.cache, [state.rows[row] for row in rows])
        for layer, state in states.items()
    }


def stacked_states(parts: Sequence[States]) -> States:
    """The states of several batches as those of one batch, where they come from one batch."""
    together = {}
    for layer, first in parts[0].items():
        if all(layer in part and part[layer].cache is first.cache for part in parts):
            rows = [row for part in parts for row in part[layer].rows]
            together[layer] = State(first.cache, rows)
    return together


@contextmanager
def reading(
    view: ModelView, real: Bool[Tensor, "batch pos"], states: States | None
) -> Iterator[None]:
    """A block for one step, which updates `states`. With none, mixers read all inputs again."""
    with ExitStack() as stack:
        for layer, path in view.mixers.items():
            forward = partial(_step, view, layer, real.cumsum(-1) > 0, states)
            stack.enter_context(internals.swapped(view.module(path), "forward", forward))
        yield


def _step(
    view: ModelView,
    layer: int,
    begun: Bool[Tensor, "batch pos"],
    states: States | None,
    hidden_states: Hidden,
    **options: Any,
) -> Hidden:
    from transformers import Cache, DynamicCache

    mixer = view.module(view.mixers[layer])
    new = mixer.hook_in(hidden_states)
    [kv_cache] = [option for option in options.values() if isinstance(option, Cache)]
    old = kv_cache.layers[layer].keys[:, 0]
    inputs, _ = kv_cache.update(new[:, None], new[:, None, :, :0], layer)
    if states is None:
        return mixer.hook_out(_mix(mixer, inputs[:, 0], None, begun)[:, old.shape[1] :])
    if layer not in states and old.shape[1]:
        states[layer] = _from_inputs(view, mixer, old, begun[:, : old.shape[1]])
    if layer in states:
        cache = _own_copy(states[layer], layer, new.device)
    else:
        cache = DynamicCache(config=view.backend.config)
    output = _mix(mixer, new, cache, begun[:, old.shape[1] :])
    states[layer] = State(cache, list(range(len(new))))
    return mixer.hook_out(output)


def _mix(mixer: Any, x: Hidden, cache: Any, begun: Bool[Tensor, "batch pos"]) -> Hidden:
    """The checkpoint's own mixer. Its name for the cache differs by family and by release."""
    original = mixer.original_component
    parameters = inspect.signature(original.forward).parameters
    [name] = {"cache", "cache_params", "past_key_values"} & set(parameters)
    mask = None if begun.all() else begun.to(x)
    return original(hidden_states=x, attention_mask=mask, **{name: cache})


def _from_inputs(view: ModelView, mixer: Any, x: Hidden, begun: Bool[Tensor, "batch pos"]) -> State:
    from transformers import DynamicCache

    cache = DynamicCache(config=view.backend.config)
    if x.stride(0) == 0:  # one row, repeated
        _mix(mixer, x[:1], cache, begun[:1])
        return State(cache, [0] * len(x))
    _mix(mixer, x, cache, begun)
    return State(cache, list(range(len(x))))


@lru_cache(maxsize=16)
@torch.inference_mode(False)
def _rows_on(rows: tuple[int, ...], device: torch.device) -> Tensor:
    """Every mixer asks for the same."""
    return torch.tensor(rows, device=device)


def _own_copy(state: State, layer: int, device: torch.device) -> Any:
    """A cache that a step may write to. Of the large tensors, only the chosen rows are copied."""
    source = state.cache.layers[layer]
    groups = [x.values() if isinstance(x, dict) else [x] for x in vars(source).values()]
    shared = {id(x): x for group in groups for x in group if isinstance(x, Tensor) and x.ndim}
    own = copy.deepcopy(source, shared)
    own.reorder_cache(_rows_on(tuple(state.rows), device))
    cache = copy.copy(state.cache)
    cache.layers = [own if other is source else other for other in cache.layers]
    return cache
