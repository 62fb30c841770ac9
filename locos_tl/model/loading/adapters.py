"""Merging a PEFT adapter into the weights of its model."""

from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from locos_tl.errors import ModelError, first_line
from locos_tl.maths.statistics import relative_error
from locos_tl.model.view.precision import exact_products

_PROBE_TOKENS = 16


def probe_tokens(checkpoint: Any) -> Int[Tensor, "1 pos"]:
    """A short input, on which two forms of one model must give the same logits."""
    config = checkpoint.config
    length = min(_PROBE_TOKENS, getattr(config, "max_position_embeddings", _PROBE_TOKENS))
    return torch.arange(length, device=checkpoint.device)[None] % config.vocab_size


@torch.no_grad()
def probe_logits(checkpoint: Any) -> Float[Tensor, "1 pos d_vocab"]:
    tokens = probe_tokens(checkpoint)
    options = {"decoder_input_ids": tokens} if checkpoint.config.is_encoder_decoder else {}
    with exact_products():
        output = checkpoint(input_ids=tokens, attention_mask=torch.ones_like(tokens), **options)
    return output.logits.float().cpu()


def merged(adapted: Any) -> Any:
    """The plain model that gives a `PeftModel`'s logits. No tensor is written to.

    An adapter changes one layer, even if that layer shares its weight with another, as tied
    embeddings do. So every adapted layer first gets a copy of its weights, to merge into.
    """
    for module in adapted.modules():
        if hasattr(module, "base_layer"):
            _copy_weights(module.base_layer)
    want = probe_logits(adapted.eval())
    try:
        is_enabled = adapted.get_model_status().enabled
        plain = adapted.merge_and_unload(safe_merge=True) if is_enabled else adapted.unload()
    except (NotImplementedError, ValueError) as error:
        raise ModelError(f"This adapter cannot be merged: {first_line(error)}") from error
    if plain.get_input_embeddings().weight is not plain.get_output_embeddings().weight:
        plain.config.tie_word_embeddings = False

    centre = want.mean(-1, keepdim=True)
    tolerance = 2e-3 if plain.dtype.itemsize >= 4 else 0.2
    if relative_error(probe_logits(plain) - centre, want - centre) > tolerance:
        raise ModelError(
            "This adapter gives other logits once it is merged into the weights, so we cannot "
            "vouch for its numbers: load it in float32, or use an adapter such as plain LoRA."
        )
    return plain


def _copy_weights(layer: torch.nn.Module) -> None:
    for name, weight in list(layer.named_parameters(recurse=False)):
        setattr(layer, name, torch.nn.Parameter(weight.detach().clone(), weight.requires_grad))
