"""One view of either kind of model: its sizes, its weights, and one step of reading."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cached_property
from typing import Any

import torch
from einops import einsum
from jaxtyping import Bool, Float, Int
from torch import Tensor

from locos_tl.errors import ModelError
from locos_tl.model import internals
from locos_tl.model.backends import backend_of
from locos_tl.model.hooks import HookPoints
from locos_tl.model.protocol import Model, Past
from locos_tl.model.wiring import Norm, Wiring

_CPU_CACHE_BYTES = 2**28


class Network:
    """Get one from `check.connect`, which verifies the model and fills in `wiring`."""

    def __init__(self, model: Model) -> None:
        self.backend = backend_of(model)
        self.model = model
        self.name = self.backend.name
        self.architecture = self.backend.architecture
        self.wiring = Wiring()
        cfg = model.cfg
        self.n_layers: int = cfg.n_layers
        self.n_heads: int = cfg.n_heads
        self.d_head: int = cfg.d_head
        self.n_kv_heads: int = cfg.n_key_value_heads or cfg.n_heads
        if getattr(cfg, "ungroup_grouped_query_attention", False):
            self.n_kv_heads = cfg.n_heads

    @cached_property
    def hooks(self) -> HookPoints:
        return HookPoints(self.model)

    # Sizes

    @property
    def shape(self) -> tuple[int, int]:
        """Layers × heads."""
        return self.n_layers, self.n_heads

    @cached_property
    def d_vocab(self) -> int:
        """How many tokens have an embedding."""
        return len(self.model.embed.W_E)

    @cached_property
    def n_ctx(self) -> int:
        """The longest sequence that reads the same in pieces as it does whole.

        LongRoPE changes its frequencies once a sequence passes the original length, which
        leaves every cached key stale.
        """
        rope = getattr(self.backend.config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":
            return min(self.model.cfg.n_ctx, rope["original_max_position_embeddings"])
        return self.model.cfg.n_ctx

    @cached_property
    def cache_tokens(self) -> int:
        """How many tokens' keys and values a batch may hold."""
        budget = _CPU_CACHE_BYTES
        if self.device.type == "cuda":
            budget = torch.cuda.get_device_properties(self.device).total_memory // 24
        return budget // (2 * self.n_layers * self.n_kv_heads * self.d_head * self.dtype.itemsize)

    @property
    def batch_tokens(self) -> int:
        """About the size past which a forward pass gets no more efficient."""
        return 1024 if self.device.type == "cpu" else 16384

    # Weights

    @cached_property
    def device(self) -> torch.device:
        """Where tokens go in."""
        return self.model.embed.W_E.device

    @cached_property
    def dtype(self) -> torch.dtype:
        return self.W_O(0).dtype

    @property
    def tolerance(self) -> float:
        """The relative error that rounding can explain within one operation."""
        exact = self.dtype.itemsize >= 4 and torch.get_float32_matmul_precision() == "highest"
        return 2e-4 if exact else 2e-2

    @cached_property
    def processed(self) -> bool:
        """Whether TransformerLens has folded or centred the weights."""
        return self.backend.is_processed()

    def W_O(self, layer: int) -> Float[Tensor, "head d_head d_model"]:
        return self.model.blocks[layer].attn.W_O.detach()  # `model.W_O` would copy every layer

    def unembedding(self, tokens: Int[Tensor, "*shape"]) -> Float[Tensor, "*shape d_model"]:
        W_U = self.model.unembed.W_U.detach()
        return W_U.T[tokens.to(W_U.device)].float()

    @cached_property
    def mean_unembedding(self) -> Float[Tensor, " d_model"]:
        return self.model.unembed.W_U.detach().mean(-1, dtype=torch.float32)

    def module(self, path: str) -> Any:
        """The submodule at a dotted path, or None."""
        found: Any = self.model
        for part in path.split("."):
            found = found[int(part)] if part.isdigit() else getattr(found, part, None)
        return found

    def gain(self, norm: Norm) -> Float[Tensor, " d_model"]:
        weight = getattr(self.module(norm.path), self.backend.gain_name, None)
        if weight is None:  # folded away, or never there
            return torch.ones(self.model.cfg.d_model, device=self.device)
        return weight.detach().float() + norm.gain_offset

    # Parts of a pass

    def attention_output(
        self, layer: int, z: Float[Tensor, "*pos head d_head"]
    ) -> Float[Tensor, "*pos d_model"]:
        """z · W_O + b_O: the heads' writes, added up."""
        output = einsum(z, self.W_O(layer).to(z), "... head d, head d model -> ... model")
        bias = getattr(self.model.blocks[layer].attn, "b_O", None)
        return output if bias is None else output + bias.detach().to(output)

    def normed(
        self, norm: Norm | None, x: Float[Tensor, "batch pos d_model"]
    ) -> Float[Tensor, "batch pos d_model"]:
        """`x` through one of the model's own norms, its scale computed afresh."""
        if norm is None:
            return x
        return self.module(norm.path)(x.to(self.gain(norm).device, self.dtype)).to(x)

    def soft_capped(self, logits: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
        """Logits as the model gives them out, from the final norm's output times W_U."""
        cap = getattr(self.model.cfg, "output_logits_soft_cap", None) or 0
        return cap * torch.tanh(logits / cap) if cap > 0 else logits

    # Running

    @cached_property
    def modules(self) -> list[torch.nn.Module]:
        roots: list[Any] = [self.model, self.backend.root]
        return list(dict.fromkeys(m for root in roots for m in torch.nn.Module.modules(root)))

    @contextmanager
    def inference(self, gradients: bool = False) -> Iterator[None]:
        """No dropout, and gradients only if asked for, whatever mode the user left things in."""
        with ExitStack() as stack, torch.set_grad_enabled(gradients):
            for module in self.modules:
                if module.training:
                    stack.enter_context(internals.swapped(module, "training", False))
            yield

    def step(
        self,
        tokens: Int[Tensor, "batch new"],
        real: Bool[Tensor, "batch pos"],
        past: Past,
        columns: list[int],
        *,
        unembed: bool = True,
        gradients: bool = False,
        in_place: bool = False,
    ) -> Float[Tensor, "batch column d_out"] | None:
        """Run new tokens and extend the list `past`. Logits are computed for `columns` alone.

        `real` covers old and new positions, and is False at padding. Without `unembed`, the
        result is the output of the final norm. `in_place` is that of `Backend.run`.
        """

        def select(module: Any, inputs: tuple[Tensor]) -> tuple[Tensor]:
            if not unembed:
                raise _Stop(inputs[0][:, columns].float() if columns else None)
            return (inputs[0][:, columns],)

        last_mlp = getattr(self.model.blocks[-1], "mlp", None)
        if columns or last_mlp is None:
            cut = self.model.unembed.register_forward_pre_hook(select)
        else:  # every key and value is known by then
            cut = last_mlp.register_forward_pre_hook(_stop)
        try:
            with cut, self.inference(gradients), self._fast_products(gradients):
                logits = self.backend.run(
                    tokens.to(self.device), real.to(self.device), past, in_place
                )
                return logits.float()
        except _Stop as stop:
            return stop.args[0]

    def _fast_products(self, gradients: bool) -> AbstractContextManager[None]:
        if gradients or not self.wiring.shortcuts.onednn_products:
            return nullcontext()
        return internals.onednn_products(self._linear_layers)

    @cached_property
    def _linear_layers(self) -> list[torch.nn.Linear]:
        return [module for module in self.modules if type(module) is torch.nn.Linear]

    def require_finite(self, x: Tensor, what: str) -> None:
        """Refuse to go on from NaN or overflow."""
        if not x.sum().isfinite():
            raise ModelError(
                f"{self.name} ({self.architecture}, {self.dtype}) gave NaN or overflow in its "
                f"{what}: check its weights and your hooks, or load it in float32."
            )


class _Stop(Exception):
    """Ends a forward pass whose logits nobody wants."""


def _stop(*_: Any) -> None:
    raise _Stop(None)
