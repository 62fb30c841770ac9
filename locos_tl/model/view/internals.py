"""Every use of another library's private parts.

Any release may change them, so the shortcuts are tried on each model before they are used
(`check_shortcuts.py`), and `tests/model/view/test_shortcuts.py` holds the rest.
"""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from itertools import product
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.utils._pytree import tree_map_only

from locos_tl.model import Model
from locos_tl.model.view.undo import undone

_HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_FORWARD_TABLES = (
    "_forward_hooks",
    "_forward_hooks_always_called",
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
)
_LIBRARIES = ("transformer_lens", "transformers", "accelerate", "peft", "torch", "locos_tl")


def swapped(owner: Any, name: str, value: Any) -> AbstractContextManager[None]:
    """Set an instance attribute for a block, past the bridge's forwarding `__setattr__`."""
    return item_swapped(vars(owner), name, value)


@contextmanager
def item_swapped(mapping: Any, key: Any, value: Any) -> Iterator[None]:
    if key in mapping:
        restore = partial(mapping.__setitem__, key, mapping[key])
    else:
        restore = partial(mapping.pop, key, None)
    with undone(restore):
        mapping[key] = value
        yield


@contextmanager
def evaluating(modules: Iterable[torch.nn.Module]) -> Iterator[None]:
    """A block without dropout, whatever mode each module was left in."""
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


def uncompiled(model: Any) -> Any:
    """The model that `torch.compile` wrapped; any other as it is."""
    is_compiled = any(kind.__name__ == "OptimizedModule" for kind in type(model).__mro__)
    return model._orig_mod if is_compiled else model


def without_peft(model: Any) -> Any:
    """The `transformers` model inside a `PeftModel`, with its adapters in place."""
    is_peft = any(kind.__name__ == "PeftModel" for kind in type(model).__mro__)
    return model.get_base_model() if is_peft else model


def adapter_state(module: Any) -> str:
    """Which of a PEFT layer's adapters are in force, and how strongly."""
    names = ("_active_adapter", "_disable_adapters", "merged_adapters", "scaling")
    return (
        str([vars(module).get(name) for name in names]) if "base_layer" in module._modules else ""
    )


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
    """Whether the BOS is the tokenizer's own, and not one that TransformerLens made up."""
    from_eos = tokenizer.bos_token == tokenizer.eos_token
    made_up = from_eos and tokenizer.init_kwargs.get("bos_token") is None
    return tokenizer.bos_token is not None and not made_up


# Hooks


def is_hooked(module: torch.nn.Module) -> bool:
    """Whether any hook runs there: TransformerLens's, or PyTorch's own."""
    return bool(module._forward_hooks or module._forward_pre_hooks)


def added_hooks(module: torch.nn.Module) -> dict[int, Any]:
    """A module's hooks by their ids, but for those with which the libraries make a model."""
    found = {}
    for table in _HOOK_TABLES:
        for key, function in vars(module)[table].items():
            if not _is_a_librarys(function):
                found[key] = function
    for handle in (*vars(module).get("fwd_hooks", ()), *vars(module).get("bwd_hooks", ())):
        found[handle.hook.id] = _as_given(handle.user_hook)
    return found


def _as_given(function: Any) -> Any:
    """A hook as the user gave it. The bridge's `hooks()` wraps it, to see whether it fires."""
    if inspect.isfunction(function) and function.__module__.startswith("transformer_lens"):
        wrapped = inspect.signature(function).parameters.get("_fn")
        return wrapped.default if wrapped else function
    return function


def global_hooks() -> dict[int, Any]:
    """The hooks that run on every module, by their ids."""
    tables = [getattr(torch.nn.modules.module, f"_global{table}") for table in _HOOK_TABLES]
    return {key: x for table in tables for key, x in table.items() if not _is_a_librarys(x)}


def _is_a_librarys(function: Any) -> bool:
    while isinstance(function, partial):
        function = function.func
    function = getattr(function, "hook", function)  # PyTorch wraps some
    return str(getattr(function, "__module__", "")).partition(".")[0] in _LIBRARIES


@contextmanager
def hook_added(module: torch.nn.Module, add: Callable[[], Any]) -> Iterator[None]:
    """Call `add`, and at the end remove the hooks that it gave the module, and no others."""
    tables = [vars(module)[name] for name in _FORWARD_TABLES]
    handles = vars(module).get("fwd_hooks", [])
    before = {key for table in tables for key in table}
    ours: set[int] = set()

    def new_keys() -> set[int]:
        return {key for table in tables for key in table} - before

    def remove() -> None:
        keys = ours or new_keys()
        for current in (handles, vars(module).get("fwd_hooks", [])):
            current[:] = [handle for handle in current if handle.hook.id not in keys]
        for table, key in product(tables, keys):
            table.pop(key, None)

    with undone(remove):
        add()
        ours = new_keys()
        yield


def before_module(module: Any, hook: Any, **options: Any) -> AbstractContextManager[None]:
    return hook_added(module, partial(module.register_forward_pre_hook, hook, **options))


def after_module(module: Any, hook: Any, **options: Any) -> AbstractContextManager[None]:
    return hook_added(module, partial(module.register_forward_hook, hook, **options))


@contextmanager
def hooks_set_aside(modules: Iterable[torch.nn.Module]) -> Iterator[None]:
    """Silence the modules' added hooks for a block, without removing them."""
    with ExitStack() as stack:
        for module in modules:
            if keys := added_hooks(module):
                for table in _HOOK_TABLES:
                    rest = _without(vars(module)[table], keys)
                    stack.enter_context(swapped(module, table, rest))
                for handles in {"fwd_hooks", "bwd_hooks"} & set(vars(module)):
                    stack.enter_context(swapped(module, handles, []))
        if keys := global_hooks():
            owner = torch.nn.modules.module
            for table in _HOOK_TABLES:
                rest = _without(getattr(owner, f"_global{table}"), keys)
                stack.enter_context(swapped(owner, f"_global{table}", rest))
        yield


def _without(table: dict[int, Any], keys: Collection[int]) -> OrderedDict[int, Any]:
    return OrderedDict(item for item in table.items() if item[0] not in keys)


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
    with (
        item_swapped(ALL_ATTENTION_FUNCTIONS, name, attend),
        swapped(config, "_attn_implementation_internal", name),
    ):
        yield


@contextmanager
def unbridged(part: Any) -> Iterator[None]:
    """Run the checkpoint's own code for one part of a bridge. Its projections keep their hooks."""
    with ExitStack() as stack:
        stack.enter_context(swapped(part, "forward", partial(_own_forward, part)))
        if "qkv" in part.submodules:
            stack.enter_context(swapped(part.qkv, "forward", partial(_joint_projection, part)))
        if "o" in part.submodules:  # GPT-2 keeps the bare projection, which has no hook on z
            stack.enter_context(item_swapped(part.original_component._modules, part.o.name, part.o))
        yield


def _own_forward(part: Any, *arguments: Any, **options: Any) -> Any:
    """The checkpoint's own pass through a part, and then any hook on its output."""
    output = part.original_component.forward(*arguments, **options)
    if not is_hooked(part.hook_out):
        return output
    if isinstance(output, tuple):
        return part.hook_out(output[0]), *output[1:]
    return part.hook_out(output)


def _joint_projection(attention: Any, x: Float[Tensor, "batch pos d_model"]) -> Tensor:
    """The bridge has split this projection in three, and only the three have hooks."""
    parts = [attention.q(x), attention.k(x), attention.v(x)]
    if attention.qkv.name == "query_key_value":  # GPT-NeoX lays them out head by head
        parts = [part.unflatten(-1, (attention.config.n_heads, -1)) for part in parts]
    return torch.cat(parts, dim=-1).flatten(2)


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


# Half precision


class Widened(Tensor):
    """A half-precision weight that acts as float32. It is converted for one operation at a time."""

    stored: Tensor
    __torch_function__: Any = torch._C._disabled_torch_function_impl

    @staticmethod
    @torch.inference_mode(False)
    def __new__(cls: Any, stored: Tensor) -> "Widened":
        offset = stored.storage_offset()
        weight = Tensor._make_wrapper_subclass(
            cls, stored.shape, stored.stride(), offset, dtype=torch.float32, device=stored.device
        )
        weight.stored = stored
        return weight

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any, kwargs: Any = None) -> Any:  # type: ignore[override]
        aten = torch.ops.aten
        if isinstance(args[0], cls) and operation in (aten.embedding.default, aten.index.Tensor):
            return operation(args[0].stored, *args[1:]).float()
        if operation.is_view and operation not in (aten.to.dtype, aten.to.dtype_layout):
            return tree_map_only(Tensor, cls, operation(args[0].stored, *args[1:]))
        args, kwargs = tree_map_only(cls, lambda x: x.stored.float(), (args, kwargs or {}))
        return operation(*args, **kwargs)


@contextmanager
def weights_widened(modules: Iterable[torch.nn.Module]) -> Iterator[None]:
    """Make the modules compute in float32 for a block. Only vectors are copied."""
    with ExitStack() as stack:
        for module in modules:
            for table in (module._parameters, module._buffers):
                for name, x in table.items():
                    if x is not None and x.is_floating_point() and x.itemsize == 2:
                        wide = Widened(x.detach()) if x.ndim > 1 else x.detach().float()
                        stack.enter_context(item_swapped(table, name, wide))
        yield
