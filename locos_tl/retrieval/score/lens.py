"""LOCOS through a tuned lens (Belrose et al., 2023): a write as later layers would leave it."""

from __future__ import annotations

import os
import pickle
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import kl_div
from tqdm.auto import tqdm

from locos_tl.errors import InputError, first_line, whole_number
from locos_tl.io.files import PathLike, read_text
from locos_tl.io.tensors import read_tensors, write_tensors
from locos_tl.maths.contribution import spatial_contrast
from locos_tl.maths.statistics import seeded
from locos_tl.model.check import connect
from locos_tl.model.network import Network
from locos_tl.model.stream import Plan, Stream
from locos_tl.model.text import Codec
from locos_tl.retrieval.score.detectors import Capture, PerStep

_FORMAT, _VERSION = "locos_tl.tuned_lens", 1
_WINDOW, _BATCH = 128, 64  # tokens read at a time, and tokens in a training step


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
        self.weights, self.biases = weights.detach().float().cpu(), biases.detach().float().cpu()
        self.meta = meta or {}

    def __repr__(self) -> str:
        return "TunedLens({} layers, d_model {})".format(*self.biases.shape)

    def __call__(self, capture: Capture) -> PerStep:
        net = capture._rows.net
        self._require_fit(net)
        u = net.unembedding(capture.targets).cpu()
        phi = capture._rows.toward([*(u + u @ self.weights[1:]), u])
        return spatial_contrast(phi, capture.needle, capture.visible)

    def _require_fit(self, net: Network) -> None:
        other = (
            "fingerprint" in self.meta and self.meta["fingerprint"] != net.describe()["fingerprint"]
        )
        if other or self.biases.shape != (net.n_layers, net.model.cfg.d_model):
            raise InputError(
                f"{self!r} is for another model than {net.name}: fit one with TunedLens.fit."
            )

    def save(self, path: PathLike) -> None:
        """Write a safetensors file that `TunedLens.load` reads."""
        tensors = {"weights": self.weights, "biases": self.biases}
        write_tensors(path, _FORMAT, _VERSION, tensors, {"meta": self.meta})

    @classmethod
    def load(cls, path: PathLike) -> TunedLens:
        """Read a file of ours, or the tuned-lens library's `params.pt` or its folder."""
        path = Path(path).expanduser()
        path = path / "params.pt" if path.is_dir() else path
        with path.open("rb") as file:
            ours = file.read(9)[8:] == b"{"
        try:
            if ours:
                tensors, notes = read_tensors(path, _FORMAT, _VERSION)
                return cls(tensors["weights"], tensors["biases"], notes["meta"])
            state = torch.load(path, map_location="cpu", weights_only=True)
            layers = range(max(1, (len(state) + 1) // 2))
            weights, biases = (
                torch.stack([state[f"{i}.{x}"] for i in layers]) for x in ("weight", "bias")
            )
            return cls(weights, biases)
        except InputError:
            raise
        except (
            pickle.UnpicklingError,
            EOFError,
            LookupError,
            TypeError,
            ValueError,
            RuntimeError,
            OSError,
        ) as error:
            raise InputError(
                f"{path} is not a tuned lens, which holds only the tensors 0.weight, 0.bias, "
                f"1.weight and so on ({type(error).__name__}: {first_line(error)[:60]})."
            ) from None

    @classmethod
    def fit(
        cls,
        model: Any,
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
        net, generator = connect(model), seeded(whole_number("seed", seed))
        steps = whole_number("steps", steps, 1)
        residuals = _residuals(net, text, whole_number("max_tokens", max_tokens, _BATCH))
        held_out = min(residuals.shape[1] // 10, 256)
        batches = torch.randint(residuals.shape[1] - held_out, (steps, _BATCH), generator=generator)
        W_U, b_U = (x.detach().float() for x in (model.unembed.W_U, model.unembed.b_U))
        cap = getattr(model.cfg, "output_logits_soft_cap", None) or 0

        def predict(h: Tensor) -> Tensor:
            logits = net.normed(net.wiring.final_norm, h[None].to(W_U))[0] @ W_U + b_U
            return (cap * torch.tanh(logits / cap) if cap > 0 else logits).log_softmax(-1)

        d_model, n_layers = residuals.shape[2], net.n_layers
        weights = [W_U.new_zeros(d_model, d_model, requires_grad=True) for _ in range(n_layers)]
        biases = [W_U.new_zeros(d_model, requires_grad=True) for _ in range(n_layers)]
        # Residuals grow by orders of magnitude with depth, so a bias moves in its layer's units.
        sizes = residuals[:-1].abs().flatten(1).median(1).values.tolist()
        groups = [{"params": [b], "lr": 0.01 * size} for b, size in zip(biases, sizes, strict=True)]
        optimiser = torch.optim.Adam([{"params": weights, "lr": 0.2 / d_model}, *groups])
        schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1.0, 0.0, steps)

        def losses(tokens: Tensor | slice) -> Iterable[Tensor]:
            *inputs, final = residuals[:, tokens].to(W_U)
            target = predict(final).detach()
            for h, A, b in zip(inputs, weights, biases, strict=True):
                yield kl_div(
                    predict(h + h @ A.T + b), target, reduction="batchmean", log_target=True
                )

        with net.without_hooks(), net.inference(gradients=True):
            before = [loss.item() for loss in losses(slice(-held_out, None))]
            for batch in tqdm(
                batches, "lens", leave=False, **({} if progress else {"disable": True})
            ):
                for loss, A, b in zip(losses(batch), weights, biases, strict=True):
                    A.grad, b.grad = torch.autograd.grad(loss, [A, b])
                optimiser.step()
                schedule.step()
            after = [loss.item() for loss in losses(slice(-held_out, None))]
        meta = net.describe() | {"kl_before": before, "kl_after": after}
        return cls(torch.stack(weights), torch.stack(biases), meta)


def _residuals(net: Network, text: Any, limit: int) -> Float[Tensor, "layer+1 token d_model"]:
    """Each block's input and the last one's output, but for each window's first token: a sink."""
    if isinstance(text, os.PathLike) or (isinstance(text, str) and os.path.isfile(text)):  # noqa: PTH113
        text = read_text(text)
    texts, codec = [text] if isinstance(text, str) else list(text), Codec(net)
    if not all(isinstance(x, str) for x in texts):
        raise InputError("A lens is fitted on text: give a string, several, or a path.")
    tokens = codec.plain("\n\n".join(texts)[: 20 * limit]).tokens[:limit]
    if len(tokens) < _BATCH:
        raise InputError(
            f"The text has {len(tokens)} tokens: a lens needs thousands, and at least {_BATCH}."
        )
    size, parts = min(_WINDOW, net.n_ctx - 1), list[Tensor]()
    names = [f"blocks.{layer}.hook_resid_pre" for layer in range(net.n_layers)]
    names.append(f"blocks.{net.n_layers - 1}.hook_resid_post")
    with net.hooks((name, lambda x, hook: parts.append(x[0, 1:].float().cpu())) for name in names):
        for start in range(0, len(tokens), size):
            window = ([] if codec.bos is None else [codec.bos]) + tokens[start : start + size]
            Stream.empty(net, Plan(chunk_size=len(window))).feed([window], [0], unembed=False)
    return torch.stack([torch.cat(parts[i :: len(names)]) for i in range(len(names))])
