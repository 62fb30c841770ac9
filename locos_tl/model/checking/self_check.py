"""The self-check: a model is trusted only after it has shown that our equations describe it."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from locos_tl.errors import ModelError, first_line, warn
from locos_tl.maths.statistics import relative_error
from locos_tl.model import Model
from locos_tl.model.checking.check_wiring import CheckFailed, WiringCheck, require_hooks
from locos_tl.model.view import internals
from locos_tl.model.view.devices import exact_products, refusing
from locos_tl.model.view.model_view import ModelView
from locos_tl.model.view.wiring import Shortcuts, Wiring

PROBE_WINDOW = 5

# For each model that has passed: the state that it passed in, and what was found.
_passed: WeakKeyDictionary[Model, tuple[tuple[Any, ...], Wiring]] = WeakKeyDictionary()


def checked_view(model: Model) -> ModelView:
    """The model's `ModelView`. It is checked again if its dtype, device or make-up has changed."""
    view = ModelView(model)
    with refusing(partial(_failure, view)):
        if model not in _passed:
            _require_weights(view)
        require_hooks(view)
        if model not in _passed or _passed[model][0] != view.state:
            _passed[model] = view.state, _checked_wiring(view)
    view.wiring = _passed[model][1]
    view.note_hooks()
    if view.reads_whole:  # the other shortcuts would pass a hook by
        faster_products = view.wiring.shortcuts.onednn_products
        view.wiring = replace(view.wiring, shortcuts=Shortcuts(onednn_products=faster_products))
    return view


def _failure(view: ModelView, error: Exception) -> str:
    kind = "" if isinstance(error, CheckFailed) else f"{type(error).__name__}: "
    return (
        f"{view.architecture} ({view.name}) fails the self-check, so we cannot vouch for its "
        f"numbers: {kind}{first_line(error)}. docs/models.md lists the models that work."
    )


def _checked_wiring(view: ModelView) -> Wiring:
    with (
        internals.hooks_set_aside(view.modules),
        exact_products(),
        small_windows(view.backend.config, view.backend.root),
        view.inference(),
        view.pinned(1),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        check = WiringCheck(view)
        wiring = check.run()
    check.warn_of_rounding()
    for trouble in check.troubles:
        warn(f"{view.name}: {trouble}. It is not used, which costs time and changes no result.")
    return wiring


@contextmanager
def small_windows(config: Any, root: torch.nn.Module) -> Iterator[None]:
    """A block in which any sliding window is so small that a short probe runs past it.

    Masks take the window from the config, and FlashAttention takes it from the layer.
    """
    with ExitStack() as stack:
        if getattr(config, "sliding_window", None):
            layers = [x for x in torch.nn.Module.modules(root) if vars(x).get("sliding_window")]
            for owner in (config, *layers):
                stack.enter_context(internals.swapped(owner, "sliding_window", PROBE_WINDOW))
        yield


def _require_weights(view: ModelView) -> None:
    """Refuse a bridge of the user's whose weights we cannot read."""
    weights = torch.nn.Module.named_parameters(view.backend.root)
    for name, weight in weights:
        is_packed = weight.itemsize == 1 or not weight.is_floating_point()
        if weight.is_meta or (is_packed and "experts" not in name):
            raise ModelError(
                f"{view.name} has {'offloaded' if weight.is_meta else 'quantised'} weights, which "
                "we cannot read: load it whole, with locos_tl.load and dtype='bfloat16'."
            )


def require_same_logits(view: ModelView, tokens: Tensor, want: Tensor) -> None:
    """Refuse a bridge that differs from its checkpoint. It computes attention itself."""
    with view.inference(), exact_products():
        got = view.model(tokens, attention_mask=torch.ones_like(tokens)).float().cpu()
    centre = want.float().mean(-1, keepdim=True)
    if relative_error(got - centre, want - centre) > 10 * view.tolerance:
        raise ModelError(
            f"{view.architecture} ({view.name}) gives other logits in TransformerLens than in "
            "transformers, so we cannot vouch for its numbers: try the newest TransformerLens."
        )
