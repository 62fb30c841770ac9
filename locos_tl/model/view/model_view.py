"""One view of either kind of model: its sizes, its weights, and one step of reading."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cached_property, partial
from itertools import product
from numbers import Integral
from typing import Any
from weakref import WeakKeyDictionary

import torch
from einops import einsum
from jaxtyping import Bool, Float, Int
from torch import Tensor

from locos_tl.errors import InputError, ModelError, as_list
from locos_tl.heads import MLP, Choice, Head, HeadLike, Node, as_head, as_heads
from locos_tl.model import Model, Past
from locos_tl.model.view import internals
from locos_tl.model.view.backends import Writing, backend_of
from locos_tl.model.view.devices import as_index, products_are_exact, working_memory
from locos_tl.model.view.hook_points import HookPoints, TokenHook, block_hook
from locos_tl.model.view.wiring import Norm, Rotary, Wiring, length_dependent, onednn_products

_MLP = re.compile(r"MLP\s?(\d+)", re.IGNORECASE)
# The hook points that every shortcut passes through, and after which φ can follow an edit.
_FAST_SITE = re.compile(
    r"hook_embed|blocks\.\d+\.(hook_(resid_(pre|mid|post)|attn_out|mlp_out)|attn\.hook_[qkvz]|mlp\..*)"
)
_MIXERS = ("linear_attn", "mixer", "conv")  # as TransformerLens calls them

# The `SmallCache` of each checkpoint that is inside a `compress` block.
small_caches: WeakKeyDictionary[torch.nn.Module, Any] = WeakKeyDictionary()


class ModelView:
    """A model's sizes, weights and passes. `checked_view` makes one, and fills in `wiring`."""

    def __init__(self, model: Model) -> None:
        self.backend = backend_of(model)
        self.model = model
        self.name = self.backend.name
        self.architecture = self.backend.architecture
        self.wiring = Wiring()
        self.pin = 1
        self.is_widened = False  # by `in_float32`
        self.reads_whole = False  # under a hook of the user's: see `whole.py`
        self.has_plain_hooks = False
        self.has_users_edits = False  # made with `edit`
        self.token_hooks: list[tuple[str, Any]] = []  # each `TokenHook`, with its place
        self.hook_names: list[str] = []  # of all hooks that are on the model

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

    def note_hooks(self) -> None:
        """Take note of the hooks that are on the model now."""
        added = [("every module", hook) for hook in internals.global_hooks().values()]
        for module in self.modules:
            for hook in internals.added_hooks(module).values():
                added.append((self._module_names[module], hook))
        self.token_hooks = [(name, hook) for name, hook in added if isinstance(hook, TokenHook)]
        self.has_plain_hooks = len(self.token_hooks) < len(added)
        self.has_users_edits = any(hook.is_the_users for _, hook in self.token_hooks)
        self.reads_whole = self.has_plain_hooks or not all(
            _FAST_SITE.fullmatch(name) for name, hook in self.token_hooks if hook.is_the_users
        )
        names = [_hook_name(place, hook) for place, hook in added if getattr(hook, "__name__", "?")]
        self.hook_names = list(dict.fromkeys(names))

    @property
    def hook_key(self) -> list[str]:
        """What a saved result must record of the hooks."""
        return self.hook_names + [hook.fingerprint for _, hook in self.token_hooks]

    @property
    def choices(self) -> list[Choice]:
        """The positions by which any edit chooses its tokens."""
        return [choice for _, hook in self.token_hooks for choice in hook.choices]

    @cached_property
    def _module_names(self) -> dict[torch.nn.Module, str]:
        """Each module's path. A hook point goes by its alias, such as `hook_z`, if it has one."""
        names = dict.fromkeys(self.modules, "the model")
        for root in self._roots:
            for path, module in torch.nn.Module.named_modules(root):
                if path:
                    names[module] = path.replace("._original_component", "")
        for name, point in self.hooks.points.items():
            if name != point.name or names.get(point, "") not in self.hooks:
                names[point] = name
        return names

    @contextmanager
    def hooks_set_aside(self) -> Iterator[None]:
        """Silence those hooks for a block."""
        modules = self.modules if self.reads_whole or self.token_hooks else []
        with internals.hooks_set_aside(modules), internals.swapped(self, "token_hooks", []):
            yield

    # Layers and heads

    @cached_property
    def attention_layers(self) -> list[int]:
        """The layers that have heads. A hybrid's other layers keep their index, and hold 0."""
        return [i for i in range(self.n_layers) if self.module(f"blocks.{i}.attn") is not None]

    @cached_property
    def headless_layers(self) -> list[int]:
        return [layer for layer in range(self.n_layers) if layer not in self.attention_layers]

    @cached_property
    def mixers(self) -> dict[int, str]:
        """From a layer with no heads to the path of what mixes positions there, if we know it."""
        paths = {(i, f"blocks.{i}.{name}") for i in self.headless_layers for name in _MIXERS}
        return {layer: path for layer, path in sorted(paths) if self.module(path) is not None}

    @cached_property
    def heads(self) -> list[Head]:
        return [Head(*pair) for pair in product(self.attention_layers, range(self.n_heads))]

    def checked_heads(self, heads: HeadLike | Iterable[HeadLike]) -> list[Head]:
        return as_heads(heads, self.shape, self.headless_layers)

    def checked_node(self, given: Any) -> Node:
        """The head or the MLP that a user means, such as "L9H9" or "MLP10"."""
        match = _MLP.fullmatch(str(given).strip())
        if not match:
            return Node("head", *as_head(given, self.shape, self.headless_layers))
        if int(match[1]) >= self.n_layers or not self.mlp_hooks(int(match[1])):
            raise InputError(f"There is no {given}: the layers are 0 to {self.n_layers - 1}.")
        return Node("MLP", int(match[1]))

    def checked_parts(self, given: Any) -> list[Head]:
        """One head or `MLP`, or several, in order and without repeats."""
        items = as_list(given)
        if items and all(isinstance(item, Integral) for item in items):  # a layer and a head
            items = [items]
        nodes = dict.fromkeys(map(self.checked_node, items))
        return [Head(x.layer, x.index) if x.kind == "head" else MLP(x.layer, -1) for x in nodes]

    def by_layer(self, parts: Iterable[Float[Tensor, "*shape"]]) -> Float[Tensor, "layer *shape"]:
        """One tensor for each attention layer, stacked, with zeros for the other layers."""
        stacked = torch.stack([part.to(self.device, torch.float32) for part in parts])
        if not self.headless_layers:
            return stacked
        grid = stacked.new_zeros(self.n_layers, *stacked.shape[1:])
        grid[self.attention_layers] = stacked
        return grid

    @cached_property
    def is_gated(self) -> bool:
        """Whether z is pattern · v times a gate, which is the sigmoid of `hook_q_gate`."""
        return bool(getattr(self.model.cfg, "gated_q_proj", False))

    def mlp_hooks(self, layer: int) -> list[str]:
        """Where the layer's MLP writes: at two points, if a shared MLP runs beside experts."""
        if block_hook(layer, "mlp_out") in self.hooks:
            return [block_hook(layer, "mlp_out")]
        parts = [f"blocks.{layer}.{name}.hook_out" for name in ("shared_mlp", "moe")]
        return [name for name in parts if name in self.hooks]

    # Sizes

    @property
    def shape(self) -> tuple[int, int]:
        """The number of layers, and of heads in each."""
        return self.n_layers, self.n_heads

    @cached_property
    def d_vocab(self) -> int:
        """How many tokens have an embedding."""
        return len(self.model.embed.W_E)

    @property
    def n_ctx(self) -> int:
        """The longest sequence that the model can read."""
        return self._rotary.limit if self._rotary else self.model.cfg.n_ctx

    def empty_past(self, rows: int) -> Past:
        """A KV cache with no tokens. A mixer keeps its inputs as keys, and has no values."""
        past = []
        for layer in range(self.n_layers):
            like = self._weight_in(layer)
            keys = like.new_zeros(rows, self.n_kv_heads, 0, self.d_head)
            values = keys
            if layer in self.headless_layers:
                keys = like.new_zeros(rows, 1, 0, self.model.cfg.d_model)
                values = keys[..., :0]
            past.append((keys, values))
        return past

    @cached_property
    def budget(self) -> int:
        """The bytes that a batch may hold of each: keys and values, logits, patterns."""
        return working_memory(self.device)

    @property
    def cache_tokens(self) -> int:
        """How many tokens' keys and values a batch may hold."""
        return self.budget // (self._cached_numbers * self.dtype.itemsize)

    @cached_property
    def _cached_numbers(self) -> int:
        return sum(x.shape[1] * x.shape[3] for pair in self.empty_past(1) for x in pair)

    @property
    def logit_rows(self) -> int:
        """How many positions' logits and log-probabilities a batch may hold."""
        return max(1, self.budget // (8 * self.d_vocab))

    @property
    def batch_tokens(self) -> int:
        """About the size past which a forward pass gets no more efficient."""
        return 1024 if self.device.type == "cpu" else 16384

    # Weights

    @cached_property
    def device(self) -> torch.device:
        """The device on which tokens go in."""
        return self.model.embed.W_E.device

    @cached_property
    def dtype(self) -> torch.dtype:
        return self.W_O(self.attention_layers[0]).dtype

    @property
    def tolerance(self) -> float:
        """The relative error that rounding can explain within one operation."""
        exact = self.dtype.itemsize >= 4 and products_are_exact()
        return 2e-4 if exact else 2e-2

    @cached_property
    def processed(self) -> bool:
        """Whether TransformerLens has folded or centred the weights."""
        return self.backend.is_processed()

    @property
    def state(self) -> tuple[Any, ...]:
        """What a check of the model depends on. It holds for as long as this stays the same."""
        return self.dtype, self.device, self.processed, self.n_kv_heads, len(self.modules)

    def W_O(self, layer: int) -> Float[Tensor, "head d_head d_model"]:
        return self.model.blocks[layer].attn.W_O.detach()  # `model.W_O` would copy every layer

    def _weight_in(self, layer: int) -> Tensor:
        """A weight that has the dtype and the device of that layer's activations."""
        if layer in self.attention_layers:
            return self.W_O(layer)
        weights = torch.nn.Module.parameters(self.module(self.mixers[layer]))
        return next(weight for weight in weights if weight.ndim == 2).detach()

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

    def written(
        self, layer: int, output: Float[Tensor, "batch pos d_model"]
    ) -> Float[Tensor, "batch pos d_model"]:
        """What an `attention_output` adds to the residual stream."""
        return self.normed(self.wiring.attention_norms[layer], output) * self.wiring.write_scale

    def times_W_U(self, x: Float[Tensor, "*pos d_model"]) -> Float[Tensor, "*pos d_vocab"]:
        W_U = self.model.unembed.W_U.detach()
        return torch.nn.functional.linear(x.to(W_U), W_U.T).float()

    def given_out(self, logits: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
        """Logits as the model gives them out, from the final norm's output times W_U."""
        return self.soft_capped(logits * self.wiring.logit_scale)

    def logits_of(self, normed: Float[Tensor, "*pos d_model"]) -> Float[Tensor, "*pos d_vocab"]:
        """The logits, from the final norm's output."""
        logits = self.times_W_U(normed)
        return self.given_out(logits + self.b_U.to(logits))

    @property
    def b_U(self) -> Float[Tensor, " d_vocab"]:
        return self.model.unembed.b_U.detach().float()

    @property
    def soft_cap(self) -> float:
        """The soft cap on the logits, or 0 for none."""
        return max(0, getattr(self.model.cfg, "output_logits_soft_cap", None) or 0)

    def soft_capped(self, logits: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
        cap = self.soft_cap
        return cap * torch.tanh(logits / cap) if cap else logits

    # Rotary frequencies that depend on the length

    @cached_property
    def _rotary(self) -> Rotary | None:
        return length_dependent(self.backend.root, self.backend.config, self.model.cfg.n_ctx)

    def pin_for(self, length: int) -> int:
        """A key for a length's rotary frequencies. Only equal keys share a batch or a prefix."""
        return self._rotary.pin_for(length) if self._rotary else 1

    @contextmanager
    def pinned(self, length: int) -> Iterator[None]:
        """Read any piece as one pass over `length` tokens would. Most models need nothing."""
        with (
            internals.swapped(self, "pin", self.pin_for(length)),
            self._rotary.pinned(self.pin) if self._rotary else nullcontext(),
        ):
            yield

    @property
    def reply_limit(self) -> int:
        """The length at which a reply must end: that of the context, or of the pin."""
        if self._rotary and self.pin == 1:
            return min(self._rotary.plain_up_to + 1, self.n_ctx)  # its last token is not read
        return self.n_ctx

    # Running

    @cached_property
    def modules(self) -> list[torch.nn.Module]:
        return list(dict.fromkeys(m for x in self._roots for m in torch.nn.Module.modules(x)))

    @property
    def _roots(self) -> list[Any]:
        return [self.model, self.backend.root]

    @contextmanager
    def inference(self, gradients: bool = False) -> Iterator[None]:
        """A block without dropout, and with gradients only if they are asked for."""
        with internals.evaluating(self.modules), torch.set_grad_enabled(gradients):
            yield

    @contextmanager
    def in_float32(self) -> Iterator[None]:
        """Compute in float32 for a block, whatever the weights are stored in.

        An effect is a small difference between two passes, which half precision would round away.
        """
        with ExitStack() as stack:
            if self.dtype.itemsize < 4:
                stack.enter_context(internals.weights_widened(self.modules))
                stack.enter_context(internals.swapped(self, "is_widened", True))
                for owner in (self, self.model.cfg):
                    stack.enter_context(internals.swapped(owner, "dtype", torch.float32))
            yield

    @property
    def small_cache(self) -> Any:
        """The `SmallCache` of the `compress` block that the model is in, or None."""
        return small_caches.get(self.backend.root)

    def step(
        self,
        tokens: Int[Tensor, "batch new"],
        real: Bool[Tensor, "batch pos"],
        past: Past,
        columns: list[int],
        *,
        unembed: bool = True,
        gradients: bool = False,
        how: Writing = "copy",
    ) -> Float[Tensor, "batch column d_out"] | None:
        """Run new tokens and extend the list `past`. See `outputs_of` for the result.

        `real` covers old and new positions, and is False at padding.
        """
        both = torch.cat([tokens, real], dim=1).to(self.device)  # in one copy
        tokens, real = both.tensor_split([tokens.shape[1]], dim=1)
        run = partial(self.backend.run, tokens, real.bool(), past, how)
        return self.outputs_of(run, columns, unembed=unembed, gradients=gradients)

    def outputs_of(
        self,
        run: Callable[[], Float[Tensor, "batch pos d_vocab"]],
        columns: list[int],
        *,
        unembed: bool = True,
        gradients: bool = False,
    ) -> Float[Tensor, "batch column d_out"] | None:
        """Make a pass with logits at `columns` alone; without `unembed`, the final norm's."""

        def select(module: Any, inputs: tuple[Tensor]) -> tuple[Tensor]:
            chosen = inputs[0][:, as_index(columns)].clone(memory_format=torch.contiguous_format)
            if not unembed:
                raise _Stop(chosen.float() if columns else None)
            return (chosen,)

        last_mlp = getattr(self.model.blocks[-1], "mlp", None)
        if columns or last_mlp is None:
            cut = internals.before_module(self.model.unembed, select)
        else:  # every key and value is known by then
            cut = internals.before_module(last_mlp, _stop)
        try:
            with cut, self.inference(gradients), self.fast_products(gradients):
                return run().float()
        except _Stop as stop:
            return stop.args[0]

    def fast_products(self, gradients: bool) -> AbstractContextManager[None]:
        if gradients or not self.wiring.shortcuts.onednn_products:
            return nullcontext()
        return onednn_products(self._linear_layers)

    @cached_property
    def _linear_layers(self) -> list[torch.nn.Linear]:
        return [module for module in self.modules if type(module) is torch.nn.Linear]

    def require_score_edits(self, way_out: str = "use ablate") -> None:
        if not self.wiring.takes_score_edits:
            raise ModelError(
                f"{self.architecture} ({self.name}) ignores edits of hook_attn_scores, so its "
                f"heads cannot be made to attend otherwise: {way_out}."
            )

    def require_finite(self, x: Tensor, what: str) -> None:
        """Refuse to go on from NaN or overflow."""
        if not x.sum(dtype=torch.float32).isfinite():
            raise ModelError(
                f"{self.name} ({self.architecture}, {self.dtype}) gave NaN or overflow in its "
                f"{what}: check its weights and your hooks, or load it in float32."
            )


def _hook_name(place: str, hook: Any) -> str:
    function = getattr(hook, "func", hook)  # of a `partial`
    name = getattr(function, "__name__", type(function).__name__)
    return f"{name.strip('<>')} at {place}"


class _Stop(Exception):
    """Ends a forward pass whose logits nobody wants."""


def _stop(*_: Any) -> None:
    raise _Stop(None)
