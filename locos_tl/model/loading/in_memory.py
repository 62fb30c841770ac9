"""A plain `transformers` model that the user holds, as a bridge. TransformerLens rebuilds what it
is given, so it gets a twin: new modules around the same weights."""

import copy
from typing import Any
from weakref import WeakKeyDictionary

import torch

from locos_tl.errors import InputError, ModelError
from locos_tl.model.loading.adapters import merged
from locos_tl.model.loading.checkpoints import is_multimodal
from locos_tl.model.loading.load import checked_bridge
from locos_tl.model.view import internals
from locos_tl.model.view.identity import checksum
from locos_tl.model.view.model_view import small_caches
from locos_tl.model.view.protocol import Model
from locos_tl.model.view.undo import borrowed

# For each model: the state that it was in, and its twin.
_twins: WeakKeyDictionary[torch.nn.Module, tuple[Any, Model]] = WeakKeyDictionary()


def as_model(model: Any, tokenizer: Any) -> Model:
    """A TransformerLens model as it is, and a plain one as its twin."""
    from transformers import PreTrainedModel

    model = internals.uncompiled(model)
    root = internals.without_peft(model)
    if not isinstance(root, PreTrainedModel):
        if tokenizer is not None and tokenizer is not getattr(model, "tokenizer", tokenizer):
            raise InputError("This model has a tokenizer of its own: leave out tokenizer=.")
        return model
    if not hasattr(tokenizer, "encode"):
        raise InputError("A plain transformers model needs its tokenizer: pass it as tokenizer=.")
    if root in small_caches:
        raise ModelError("This needs the whole KV cache: call it outside the compress block.")
    if is_multimodal(root.config):
        raise ModelError(
            f"{type(root).__name__} is multimodal: use locos_tl.load, which takes its text model."
        )
    with borrowed(model):
        state = _state(model, tokenizer)
        if model not in _twins or _twins[model][0] != state:
            _twins[model] = state, _twin(model, tokenizer)
        return _twins[model][1]


def _state(model: Any, tokenizer: Any) -> Any:
    """A twin is made anew when any of this changes."""
    places = [(weight.data_ptr(), weight.dtype) for weight in model.parameters()]
    hooks = [list(internals.added_hooks(module)) for module in model.modules()]
    adapters = [internals.adapter_state(module) for module in model.modules()]
    text = (tokenizer, len(tokenizer), str(tokenizer.chat_template), tokenizer.encode("a"))
    stops = str(getattr(model, "generation_config", None))
    return places, checksum(model), hooks, adapters, text, stops


@torch.inference_mode(False)
def _twin(model: Any, tokenizer: Any) -> Model:
    shared = {
        id(weight): torch.nn.Parameter(weight.detach(), weight.is_floating_point())
        for weight in model.parameters()
    }
    twin = copy.deepcopy(model, shared).eval()
    if internals.without_peft(twin) is not twin:
        twin = merged(twin)
    twin.set_attn_implementation("eager")
    name = internals.checkpoint_name(twin.config) or type(twin).__name__
    return checked_bridge(name, twin, copy.deepcopy(tokenizer))
