"""Fitting a tuned lens to a model's own predictions."""

import os
from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import kl_div
from tqdm.auto import tqdm

from locos_tl.errors import InputError
from locos_tl.io.files import read_text
from locos_tl.maths.statistics import seeded
from locos_tl.model.running.batch import Batching
from locos_tl.model.running.prefill import new_batch
from locos_tl.model.text.tokenizer import Tokenizer
from locos_tl.model.view.hook_points import block_hook, savers
from locos_tl.model.view.model_view import ModelView

BATCH = 64  # tokens in a training step
_BYTES_A_WEIGHT = 16  # with its gradient and Adam's two moments
_WINDOW = 128  # tokens read at a time

Residuals = Float[Tensor, "layer+1 token d_model"]


class Fitted(NamedTuple):
    weights: Float[Tensor, "layer d_model d_model"]
    biases: Float[Tensor, "layer d_model"]
    kl_before: list[float]  # for each layer, on held-out tokens
    kl_after: list[float]


def residuals(view: ModelView, text: Any, limit: int) -> Residuals:
    """Each block's input and the last one's output, but for each window's first token: a sink."""
    if isinstance(text, os.PathLike) or (isinstance(text, str) and os.path.isfile(text)):  # noqa: PTH113
        text = read_text(text)
    texts = [text] if isinstance(text, str) else list(text)
    if not all(isinstance(x, str) for x in texts):
        raise InputError("A lens is fitted on text: give a string, several, or a path.")
    tokenizer = Tokenizer(view)
    tokens = tokenizer.plain("\n\n".join(texts)[: 20 * limit]).tokens[:limit]
    if len(tokens) < BATCH:
        raise InputError(
            f"The text has {len(tokens)} tokens: a lens needs thousands, and at least {BATCH}."
        )
    names = [block_hook(layer, "resid_pre") for layer in range(view.n_layers)]
    names.append(block_hook(view.n_layers - 1, "resid_post"))
    parts: dict[str, list[Tensor]] = {}

    size = min(_WINDOW, view.n_ctx - 1)
    bos = [] if tokenizer.bos is None else [tokenizer.bos]
    with view.hooks.attached(savers(names, parts, lambda x: x[0, 1:].float().cpu())):
        for start in range(0, len(tokens), size):
            window = bos + tokens[start : start + size]
            new_batch(view, Batching(chunk_size=len(window))).feed([window], [0], unembed=False)
    return torch.stack([torch.cat(parts[name]) for name in names])


def fit(view: ModelView, residuals: Residuals, steps: int, seed: int, progress: bool) -> Fitted:
    """Translators learn nothing from each other, so only some are on the device at a time."""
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
    batches = torch.randint(n_tokens - held_out, (steps, BATCH), generator=seeded(seed))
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
