"""LOCOS through a tuned lens (Belrose et al., 2023): a write as later layers would leave it."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any, cast

import torch
from jaxtyping import Float
from torch import Tensor

from locos_tl.errors import InputError, checked_seed, whole_number
from locos_tl.io.files import PathLike
from locos_tl.maths.contribution import spatial_contrast
from locos_tl.model.checking.self_check import checked_view
from locos_tl.model.view.identity import ModelInfo, describe, is_related
from locos_tl.model.view.model_view import ModelView
from locos_tl.model.view.protocol import Model
from locos_tl.model.view.undo import borrows_model
from locos_tl.rankings.fit import warn_of_changes
from locos_tl.retrieval.scoring import lens_files, lens_fitting
from locos_tl.retrieval.scoring.capture import Capture
from locos_tl.retrieval.scoring.detectors import PerStep

_MAX_STEPS = 1_000_000


class TunedLens:
    """Translators h → h + Ah + b, one for each block's input. Pass it as a method of `score_heads`.

    A head of layer l is scored along (I + A)ᵀu with translator l + 1; the last layer's along u.

    Attributes:
        weights: Each A, layer × output × input.
        meta: For a fitted lens, its model, and each layer's KL divergence from the model's own
            prediction on held-out tokens: `kl_before` (the logit lens) and `kl_after`.
    """

    __name__ = "locos_lens"

    def __init__(
        self,
        weights: Float[Tensor, "layer d_model d_model"],
        biases: Float[Tensor, "layer d_model"],
        meta: dict[str, Any] | None = None,
    ) -> None:
        if biases.ndim != 2 or weights.shape != (*biases.shape, biases.shape[1]):
            raise InputError("A lens needs a square weight and a bias for each layer.")
        if not (weights.isfinite().all() and biases.isfinite().all()):
            raise InputError("The lens holds NaN or infinity.")
        self.weights = weights.detach().float().cpu()
        self.biases = biases.detach().float().cpu()
        self.meta = meta or {}

    def __repr__(self) -> str:
        return "TunedLens({} layers, d_model {})".format(*self.biases.shape)

    def __call__(self, c: Capture) -> PerStep:
        require_lens_fit(c.view, self)
        u = c.unembedding.cpu()
        phi = c.phi_toward([*(u + u @ self.weights[1:]), u])
        return spatial_contrast(phi, c.needle, c.visible)

    def save(self, path: PathLike) -> None:
        """Write a safetensors file that `TunedLens.load` reads."""
        lens_files.save(path, self.weights, self.biases, self.meta)

    @classmethod
    def load(cls, path: PathLike) -> TunedLens:
        """Read a file of ours, or a `params.pt` or `translators.pt` of others, or its folder."""
        return cls(*lens_files.load(Path(path).expanduser()))

    @classmethod
    def fit(
        cls,
        model: Model,
        text: PathLike | Iterable[str],
        *,
        steps: int = 100,
        max_tokens: int = 8192,
        seed: int = 0,
        progress: bool = True,
    ) -> TunedLens:
        """Fit each translator to predict the model's own next-token distribution.

        Args:
            text: A text, several, or a path. Its first `max_tokens` are used, and a tenth of
                those held out.
            steps: Of Adam, on 64 tokens, for each layer.
        """
        steps = whole_number("steps", steps, 1, _MAX_STEPS)
        max_tokens = whole_number("max_tokens", max_tokens, lens_fitting.BATCH)
        return cls(*_fitted(model, text, steps, max_tokens, checked_seed(seed), progress))


@borrows_model
def _fitted(
    model: Model, text: Any, steps: int, max_tokens: int, seed: int, progress: bool
) -> tuple[Tensor, Tensor, dict[str, Any]]:
    view = checked_view(model)
    with torch.inference_mode(False):  # the user may have turned it on
        residuals = lens_fitting.residuals(view, text, max_tokens)
        fitted = lens_fitting.fit(view, residuals, steps, seed, progress)
    meta = {**describe(view), "kl_before": fitted.kl_before, "kl_after": fitted.kl_after}
    return fitted.weights, fitted.biases, meta


def require_lens_fit(view: ModelView, lens: TunedLens) -> None:
    """Refuse a stranger's lens, and warn of one that was fitted before the model changed."""
    then = cast(ModelInfo, lens.meta)
    strange = "fingerprint" in then and not (
        then.get("weights") == describe(view)["weights"] and is_related(then, describe(view))
    )
    if strange or lens.biases.shape != (view.n_layers, view.model.cfg.d_model):
        raise InputError(
            f"{lens!r} is for another model than {view.name}: fit one with TunedLens.fit."
        )
    warn_of_changes(describe(view), then, "the lens was")


def as_the_authors_read_it(lens: TunedLens, c: Capture) -> PerStep:
    """The LOCOS authors' code takes translator l for layer l, and adds its bias at every key."""
    require_lens_fit(c.view, lens)
    u = c.unembedding.cpu()
    phi = c.phi_toward(list(u + u @ lens.weights))
    bias = (lens.biases @ u.T).to(phi)  # layer × step
    return spatial_contrast(phi + c.pattern * bias[:, None, :, None], c.needle, c.visible)
