"""The tuned lens (Belrose et al., 2023), which shows a write as later layers would leave it: its
files, its fitting, and LOCOS through it.
"""

from __future__ import annotations

import os
import pickle
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import kl_div
from tqdm import tqdm

from locos_tl.errors import InputError, checked_seed, first_line, whole_number
from locos_tl.heads import Marks
from locos_tl.io.files import PathLike, read_tensors, read_text, write_tensors
from locos_tl.maths.contribution import spatial_contrast
from locos_tl.maths.statistics import seeded
from locos_tl.model import Model
from locos_tl.model.checking.self_check import checked_view
from locos_tl.model.running.batch import Batching
from locos_tl.model.running.decode import new_batch
from locos_tl.model.text.tokenizer import Tokenizer
from locos_tl.model.view.hook_points import block_hook, savers
from locos_tl.model.view.identity import ModelInfo, describe, is_related
from locos_tl.model.view.model_view import ModelView
from locos_tl.model.view.undo import borrows_model
from locos_tl.rankings.head_scores import warn_of_changes
from locos_tl.scoring.capture import Capture
from locos_tl.scoring.detectors import PerStep

_FORMAT = "locos_tl.tuned_lens"
_VERSION = 1
_THEIR_NAMES = ("params.pt", "translators.pt")

Weights = Float[Tensor, "layer d_model d_model"]
Biases = Float[Tensor, "layer d_model"]

_BATCH = 64  # tokens in a training step
_BYTES_A_WEIGHT = 16  # with its gradient and Adam's two moments
_WINDOW = 128  # tokens read at a time

Residuals = Float[Tensor, "layer+1 token d_model"]

_MAX_STEPS = 1_000_000


def _save_lens(path: PathLike, weights: Weights, biases: Biases, meta: dict[str, Any]) -> None:
    write_tensors(path, _FORMAT, _VERSION, {"weights": weights, "biases": biases}, {"meta": meta})


def _load_lens(path: Path) -> tuple[Weights, Biases, dict[str, Any]]:
    if path.is_dir():
        present = [path / name for name in _THEIR_NAMES if (path / name).exists()]
        path = present[0] if present else path / _THEIR_NAMES[0]
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"
    unreadable = (pickle.UnpicklingError, EOFError, RuntimeError, OSError)
    misshapen = (LookupError, TypeError, ValueError, AttributeError)
    try:
        if is_safetensors:
            tensors, notes = read_tensors(path, _FORMAT, _VERSION)
            return tensors["weights"], tensors["biases"], notes["meta"]
        return *_translators(_tensors_only(path)), {}
    except InputError:
        raise
    except (*unreadable, *misshapen) as error:
        raise InputError(
            f"{path} is not a tuned lens, which holds the tensors 0.weight, 0.bias, 1.weight and "
            f"so on, or an A and a b for each layer ({type(error).__name__}: "
            f"{first_line(error)[:60]})."
        ) from None


def _tensors_only(path: Path) -> Any:
    """A PyTorch file, read so that no code in it can run. NumPy's numbers are allowed, as some
    files keep their losses.
    """
    numbers: list[Any] = [np.float64(0), np.float32(0), np.int64(0)]
    allowed: list[Any] = [np.dtype, *(type(number.dtype) for number in numbers)]
    scalar = numbers[0].__reduce__()[0]
    allowed += [(scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
    with torch.serialization.safe_globals(allowed):
        return torch.load(path, map_location="cpu", weights_only=True)


def _translators(state: Any) -> tuple[Weights, Biases]:
    state = state.get("translators", state)
    named = {str(key).removeprefix("layer_translators."): value for key, value in state.items()}
    if "0" in named:
        # Here A is the whole map h → Ah + b, and not what is added to h.
        entries = [named[str(layer)] for layer in range(len(named))]
        maps = torch.stack([entry["A"] for entry in entries]).float()
        return maps - torch.eye(maps.shape[-1]), torch.stack([entry["b"] for entry in entries])
    layers = range(max(1, sum(key.endswith(".weight") and key[0].isdigit() for key in named)))
    weights = torch.stack([named[f"{layer}.weight"] for layer in layers])
    return weights, torch.stack([named[f"{layer}.bias"] for layer in layers])


class Fitted(NamedTuple):
    weights: Float[Tensor, "layer d_model d_model"]
    biases: Float[Tensor, "layer d_model"]
    kl_before: list[float]  # for each layer, on held-out tokens
    kl_after: list[float]


def _sample_residuals(view: ModelView, text: Any, limit: int) -> Residuals:
    """Each block's input and the last one's output, but for each window's first token: a sink."""
    if isinstance(text, os.PathLike) or (isinstance(text, str) and os.path.isfile(text)):  # noqa: PTH113
        text = read_text(text)
    texts = [text] if isinstance(text, str) else list(text)
    if not all(isinstance(x, str) for x in texts):
        raise InputError("A lens is fitted on text: give a string, several, or a path.")
    tokenizer = Tokenizer(view)
    tokens = tokenizer.plain("\n\n".join(texts)[: 20 * limit]).tokens[:limit]
    if len(tokens) < _BATCH:
        raise InputError(
            f"The text has {len(tokens)} tokens: a lens needs thousands, and at least {_BATCH}."
        )
    names = [block_hook(layer, "resid_pre") for layer in range(view.n_layers)]
    names.append(block_hook(view.n_layers - 1, "resid_post"))
    parts: dict[str, list[Tensor]] = {}

    size = min(_WINDOW, view.n_ctx - 1)
    bos = [] if tokenizer.bos is None else [tokenizer.bos]
    with view.hooks.attached(savers(names, parts, lambda x: x[0, 1:].float().cpu())):
        for start in range(0, len(tokens), size):
            window = bos + tokens[start : start + size]
            batch = new_batch(view, Batching(chunk_size=len(window)), [Marks(len(window))])
            batch.feed([window], [0], unembed=False)
    return torch.stack([torch.cat(parts[name]) for name in names])


def _fit_translators(
    view: ModelView, residuals: Residuals, steps: int, seed: int, progress: bool
) -> Fitted:
    """Fit all translators. They are independent, so only some are on the device at a time."""
    size = max(1, view.budget // (_BYTES_A_WEIGHT * residuals.shape[2] ** 2))
    parts = [
        _fit_some(view, torch.cat([inputs, residuals[-1:]]), steps, seed, progress)
        for inputs in residuals[:-1].split(size)
    ]
    weights, biases, before, after = zip(*parts, strict=True)
    return Fitted(torch.cat(weights), torch.cat(biases), [*chain(*before)], [*chain(*after)])


def _fit_some(
    view: ModelView, residuals: Residuals, steps: int, seed: int, progress: bool
) -> Fitted:
    n_tokens, d_model = residuals.shape[1:]
    held_out = min(n_tokens // 10, 256)
    batches = torch.randint(n_tokens - held_out, (steps, _BATCH), generator=seeded(seed))
    W_U = view.model.unembed.W_U.detach().float()
    b_U = view.model.unembed.b_U.detach().float()
    weights = [W_U.new_zeros(d_model, d_model, requires_grad=True) for _ in residuals[:-1]]
    biases = [W_U.new_zeros(d_model, requires_grad=True) for _ in residuals[:-1]]
    # Residuals grow by orders of magnitude with depth, so a bias moves in its layer's units.
    sizes = residuals[:-1].abs().flatten(1).median(1).values.tolist()
    groups = [{"params": [b], "lr": 0.01 * size} for b, size in zip(biases, sizes, strict=True)]
    optimiser = torch.optim.Adam([{"params": weights, "lr": 0.2 / d_model}, *groups])
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1.0, 0.0, steps)

    def predict(h: Float[Tensor, "token d_model"]) -> Float[Tensor, "token d_vocab"]:
        logits = view.normed(view.wiring.final_norm, h[None].to(W_U))[0] @ W_U + b_U
        return view.given_out(logits).log_softmax(-1)

    def losses(tokens: Tensor | slice) -> Iterator[Tensor]:
        *inputs, final = residuals[:, tokens].to(W_U)
        target = predict(final).detach()
        for h, A, b in zip(inputs, weights, biases, strict=True):
            yield kl_div(predict(h + h @ A.T + b), target, reduction="batchmean", log_target=True)

    options = {} if progress else {"disable": True}
    with view.hooks_set_aside(), view.inference(gradients=True):
        before = [loss.item() for loss in losses(slice(-held_out, None))]
        for batch in tqdm(batches, "lens", leave=False, **options):
            for loss, A, b in zip(losses(batch), weights, biases, strict=True):
                A.grad, b.grad = torch.autograd.grad(loss, [A, b])
            optimiser.step()
            schedule.step()
        after = [loss.item() for loss in losses(slice(-held_out, None))]
    return Fitted(
        torch.stack(weights).detach().cpu(), torch.stack(biases).detach().cpu(), before, after
    )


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
        _save_lens(path, self.weights, self.biases, self.meta)

    @classmethod
    def load(cls, path: PathLike) -> TunedLens:
        """Read a file of ours, or a `params.pt` or `translators.pt` of others, or its folder."""
        return cls(*_load_lens(Path(path).expanduser()))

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
        max_tokens = whole_number("max_tokens", max_tokens, _BATCH)
        return cls(*_fitted(model, text, steps, max_tokens, checked_seed(seed), progress))


@borrows_model
def _fitted(
    model: Model, text: Any, steps: int, max_tokens: int, seed: int, progress: bool
) -> tuple[Tensor, Tensor, dict[str, Any]]:
    view = checked_view(model)
    with torch.inference_mode(False):  # the user may have turned it on
        residuals = _sample_residuals(view, text, max_tokens)
        fitted = _fit_translators(view, residuals, steps, seed, progress)
    meta = {**describe(view), "kl_before": fitted.kl_before, "kl_after": fitted.kl_after}
    return fitted.weights, fitted.biases, meta


def require_lens_fit(view: ModelView, lens: TunedLens) -> None:
    """Refuse another model's lens, and warn of one fitted before the model changed."""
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
    """φ through a lens as the LOCOS authors' code has it: with translator l for layer l, and its
    bias added at every key.
    """
    require_lens_fit(c.view, lens)
    u = c.unembedding.cpu()
    phi = c.phi_toward(list(u + u @ lens.weights))
    bias = (lens.biases @ u.T).to(phi)  # layer × step
    return spatial_contrast(phi + c.pattern * bias[:, None, :, None], c.needle, c.visible)
