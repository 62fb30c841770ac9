"""Every use of another library's private parts.

Any release may change them, so the shortcuts are tried on each model before they are used
(`verified_shortcuts`), and `tests/test_internals.py` holds the rest.
"""

import inspect
import re
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.functional import linear, scaled_dot_product_attention

from locos_tl.model.protocol import Model
from locos_tl.model.wiring import Shortcuts

# The CPU kernel behind SDPA, which also returns each row's log-sum-exp.
_FLASH = getattr(torch.ops.aten, "_scaled_dot_product_flash_attention_for_cpu", None)
_SURVIVES_FUSION = re.compile(r"\.attn\.[qkvo]\.hook_(in|out)$")
_QUERY_BLOCK = {"cpu": 192}  # queries at a time under a mask; 1,024 on any other device
_SMALL_WEIGHT = 1024  # numbers, below which a call to oneDNN costs more than it saves


@contextmanager
def swapped(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an instance attribute for a block, past the bridge's forwarding `__setattr__`."""
    attributes = vars(owner)
    missing = object()
    before = attributes.get(name, missing)
    attributes[name] = value
    try:
        yield
    finally:
        if before is missing:
            del attributes[name]
        else:
            attributes[name] = before


@contextmanager
def evaluating(modules: Iterable[torch.nn.Module]) -> Iterator[None]:
    """No dropout for a block, whatever mode each module was left in."""
    with ExitStack() as stack:
        for module in modules:
            if module.training:
                stack.enter_context(swapped(module, "training", False))
        yield


# Where a checkpoint came from


def checkpoint_name(config: Any) -> str:
    return str(getattr(config, "_name_or_path", ""))


def checkpoint_commit(config: Any) -> str | None:
    return getattr(config, "_commit_hash", None)


def record_commit(config: Any, commit: str | None) -> None:
    config._commit_hash = commit


def bridge_is_processed(model: Model) -> bool:
    return bool(getattr(model, "_weights_processed", False))


@contextmanager
def tokenizer_kept(tokenizer: Any) -> Iterator[None]:
    """Boot a bridge inside this block, and it leaves the checkpoint's tokenizer as it is.

    Left to itself, the bridge loads the tokenizer again, from the main branch, to make it add a
    BOS. It also calls the EOS token a BOS where there is none.
    """
    had_bos = tokenizer.bos_token is not None
    with swapped(tokenizer, "init_kwargs", tokenizer.init_kwargs | {"add_bos_token": True}):
        yield
    if not had_bos:
        tokenizer.bos_token = None


def has_own_bos(tokenizer: Any) -> bool:
    """False where the BOS is one that TransformerLens made up, for a model that a user booted."""
    from_eos = tokenizer.bos_token == tokenizer.eos_token
    made_up = from_eos and tokenizer.init_kwargs.get("bos_token") is None
    return tokenizer.bos_token is not None and not made_up


# Hooks


def is_hooked(module: torch.nn.Module) -> bool:
    """Whether any hook runs there: TransformerLens's, or PyTorch's own."""
    return bool(module._forward_hooks or module._forward_pre_hooks)


@contextmanager
def hooks_set_aside(point: Any) -> Iterator[None]:
    """Silence a hook point's hooks for a block, without removing them."""
    theirs = {handle.hook.id for handle in point.fwd_hooks}
    rest = OrderedDict(item for item in point._forward_hooks.items() if item[0] not in theirs)
    with swapped(point, "_forward_hooks", rest), swapped(point, "fwd_hooks", []):
        yield


# Attention functions


def attention_name(config: Any) -> str:
    return str(config._attn_implementation)


def cache_argument(module: Any) -> str:
    """What its `forward` calls the KV cache, which depends on the release of `transformers`."""
    renamed = "cache" in inspect.signature(type(module).forward).parameters
    return "cache" if renamed else "past_key_values"


def takes_any_attention(checkpoint: Any) -> bool:
    """Whether its layers look their attention function up by name."""
    return bool(checkpoint._can_set_attn_implementation())


@contextmanager
def attending_with(config: Any, attend: Callable[..., Any]) -> Iterator[None]:
    """Give one model an attention function, under a name that no other has, for a block."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    name = f"locos_tl_{id(config)}"
    ALL_ATTENTION_FUNCTIONS[name] = attend
    try:
        with swapped(config, "_attn_implementation_internal", name):
            yield
    finally:
        del ALL_ATTENTION_FUNCTIONS[name]


@contextmanager
def unbridged(part: Any) -> Iterator[None]:
    """Run the checkpoint's own code for one part of a bridge. Its projections keep their hooks."""
    with ExitStack() as stack:
        stack.enter_context(swapped(part, "forward", part.original_component.forward))
        if "qkv" in part.submodules:
            stack.enter_context(swapped(part.qkv, "forward", partial(_joint_projection, part)))
        yield


def _joint_projection(attention: Any, x: Float[Tensor, "batch pos d_model"]) -> Tensor:
    """The bridge has split this projection in three, and only the three have hooks."""
    parts = [attention.q(x), attention.k(x), attention.v(x)]
    if attention.qkv.name == "query_key_value":  # GPT-NeoX lays them out head by head
        parts = [part.unflatten(-1, (attention.config.n_heads, -1)) for part in parts]
    return torch.cat(parts, dim=-1).flatten(2)


# Shortcuts


def verified_shortcuts(
    config: Any, weight: Tensor, has_mixers: bool, gives_the_same: Callable[[Shortcuts], bool]
) -> Shortcuts:
    """The shortcuts under which a model gives the logits of its plain pass."""
    candidates = ["skip_layers"]
    if has_mixers:
        candidates.append("carry_states")
    # SDPA drops a soft-cap, which a short probe need not reach.
    if config is not None and not getattr(config, "attn_logit_softcapping", None):
        candidates.append("fuse_attention")
        if weight.device.type == "cpu" and _FLASH:
            candidates.append("split_attention")
    if _onednn_is_faster(weight):
        candidates.append("onednn_products")
    verified = Shortcuts()
    for name in candidates:
        if name == "split_attention" and not verified.fuse_attention:
            continue
        with_it = replace(verified, **{name: True})
        try:
            if gives_the_same(with_it):
                verified = with_it
        except torch.OutOfMemoryError:
            raise
        except Exception:  # a private part can fail in any way, and the plain path is verified
            continue
    return verified


@contextmanager
def starting_at(
    model: Model, layer: int, residual: Float[Tensor, "batch pos d_model"]
) -> Iterator[None]:
    """Make the blocks below `layer` hand on a known residual instead of running.

    The bridge's own `start_at_layer` runs those blocks and discards their output.
    """
    residual = residual.clone()  # a hook may edit it in place
    with ExitStack() as stack:
        for below in range(layer):
            stack.enter_context(swapped(model.blocks[below], "forward", lambda *_, **__: residual))
        yield


def _onednn_is_faster(weight: Tensor) -> bool:
    """PyTorch gives float32 products to Intel's MKL, which runs at half speed on AMD's CPUs."""
    if weight.device.type != "cpu" or weight.dtype != torch.float32:
        return False
    if not hasattr(torch.cpu, "get_capabilities"):  # an older PyTorch
        return False
    cpu = torch.cpu.get_capabilities().get("cpu_name", "")
    backends = torch.backends
    return "AMD" in cpu and backends.mkl.is_available() and backends.mkldnn.is_available()


@contextmanager
def onednn_products(layers: Iterable[torch.nn.Linear]) -> Iterator[None]:
    """Run linear layers through oneDNN, still in float32. It has no backward pass."""

    def product(layer: torch.nn.Linear, x: Tensor) -> Tensor:
        if layer.weight.numel() < _SMALL_WEIGHT or not x.numel():
            return linear(x, layer.weight, layer.bias)
        return torch.ops.mkldnn._linear_pointwise(x, layer.weight, layer.bias, "none", [], "")

    with ExitStack() as stack:
        for layer in layers:
            is_wrapped = "forward" in vars(layer)  # as it is under accelerate's own hooks
            # Given a slice of a weight, such as GPT-2's W_Q, oneDNN is a hundred times slower.
            if layer.weight.is_contiguous() and not is_wrapped:
                stack.enter_context(swapped(layer, "forward", partial(product, layer)))
        yield


def fusion_would_skip_a_hook(points: Iterable[Any]) -> bool:
    inside_attention = (point for point in points if is_hooked(point) and ".attn." in point.name)
    return any(not _SURVIVES_FUSION.search(point.name) for point in inside_attention)


@contextmanager
def fused_attention(layers: Iterable[Any], config: Any, split: bool) -> Iterator[None]:
    """Run the checkpoint's own attention under SDPA. Hooks on q, k, v and z still fire."""
    with ExitStack() as stack:
        stack.enter_context(swapped(config, "_attn_implementation_internal", _registered(split)))
        for attention in layers:
            stack.enter_context(unbridged(attention))
        yield


@cache
def _registered(split: bool) -> str:
    """The name under which `transformers` knows our variant of its SDPA attention."""
    from transformers import AttentionInterface, AttentionMaskInterface

    usual = AttentionInterface()["sdpa"]

    def attend(
        module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **options: Any
    ) -> Any:
        scale = options.get("scaling")
        if q.shape[2] == 1:
            return _grouped(q, k, v, mask, scale), None
        if mask is None:
            return usual(module, q, k, v, mask, **options)
        if split and _only_causal(mask) and not torch.is_grad_enabled():
            return _after_prefix(q, k, v, scale), None
        return _in_blocks(q, k, v, mask, scale), None

    name = "locos_tl_split_sdpa" if split else "locos_tl_sdpa"
    AttentionInterface.register(name, attend)
    AttentionMaskInterface.register(name, AttentionMaskInterface()["sdpa"])
    return name


def _only_causal(mask: Bool[Tensor, "batch 1 query key"]) -> bool:
    """A window or padding would hide some key from the last query."""
    after_a_prefix = mask.shape[2] < mask.shape[3]
    return mask.dtype == torch.bool and after_a_prefix and bool(mask[:, :, -1].all())


def _after_prefix(
    q: Float[Tensor, "batch head query d"],
    k: Float[Tensor, "batch kv_head key d"],
    v: Float[Tensor, "batch kv_head key d"],
    scale: float | None,
) -> Float[Tensor, "batch query head d"]:
    """Attend to the prefix with no mask and to the new tokens causally, then weigh the two."""
    assert _FLASH is not None
    prefix = k.shape[2] - q.shape[2]
    group = q.shape[1] // k.shape[1]
    together = q.reshape(len(q), k.shape[1], -1, q.shape[3])  # a group's queries, as one head's
    far, far_weight = _FLASH(together, k[:, :, :prefix], v[:, :, :prefix], scale=scale)
    new_k = k[:, :, prefix:].repeat_interleave(group, dim=1)
    new_v = v[:, :, prefix:].repeat_interleave(group, dim=1)
    near, near_weight = _FLASH(q, new_k, new_v, is_causal=True, scale=scale)
    share = (far_weight.reshape(near_weight.shape) - near_weight).sigmoid()[..., None]
    return near.lerp(far.reshape(near.shape), share.to(near)).transpose(1, 2).contiguous()


def _in_blocks(
    q: Float[Tensor, "batch head query d"],
    k: Float[Tensor, "batch kv_head key d"],
    v: Float[Tensor, "batch kv_head key d"],
    mask: Bool[Tensor, "batch 1 query key"],
    scale: float | None,
) -> Float[Tensor, "batch query head d"]:
    """Given a mask, a kernel computes masked cells too. So each block of queries is shown only
    the keys up to its end."""
    size = _QUERY_BLOCK.get(q.device.type, 1024)
    blocks = []
    end = k.shape[2] - q.shape[2]
    for rows, allowed in zip(q.split(size, 2), mask.split(size, 2), strict=True):
        end += rows.shape[2]
        blocks.append(_grouped(rows, k[:, :, :end], v[:, :, :end], allowed[..., :end], scale))
    return torch.cat(blocks, dim=1)


def _grouped(
    q: Float[Tensor, "batch head query d"],
    k: Float[Tensor, "batch kv_head key d"],
    v: Float[Tensor, "batch kv_head key d"],
    mask: Bool[Tensor, "batch 1 query key"] | None,
    scale: float | None,
) -> Float[Tensor, "batch query head d"]:
    """A group's queries as one head's, so that K and V are not repeated for every query head."""
    group = q.shape[1] // k.shape[1]
    together = q.reshape(len(q), k.shape[1], -1, q.shape[3])
    if mask is not None and q.shape[2] > 1:
        mask = mask.repeat(1, 1, group, 1)
    z = scaled_dot_product_attention(together, k, v, mask, scale=scale)
    return z.reshape(*q.shape[:3], -1).transpose(1, 2).contiguous()
