"""Reading a checkpoint: from a name to a `transformers` text model, with any adapter merged."""

import re
import warnings
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from jaxtyping import Float, Int
from torch import Tensor

from locos_tl.errors import ModelError, first_line
from locos_tl.maths.statistics import relative_error
from locos_tl.model.view import internals
from locos_tl.model.view.devices import Destination, exact_products, require_unquantised

_PROBE_TOKENS = 16

ADAPTER_CONFIG = "adapter_config.json"
_ADAPTED = "base_model.model."  # begins the names of an adapter's weights

# From the names of a multimodal checkpoint's weights to those of its text model.
_TEXT_WEIGHTS = {
    r"^(model\.)?(language_model|text_model)\.(model\.)?(?!lm_head)": "model.",
    r"^(model\.)?language_model\.lm_head": "lm_head",
}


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


def read_checkpoint(name: str, revision: str | None, place: Destination) -> tuple[Any, Any]:
    """A checkpoint's `transformers` model and tokenizer. No code from the Hub is run."""
    if not _has_file(name, revision, ADAPTER_CONFIG):
        checkpoint = _text_model(name, revision, place)
        _record_origin(checkpoint, name, revision, "config.json")
        return checkpoint.eval(), _tokenizer(name, revision)

    peft = _peft(name)
    adapter = peft.PeftConfig.from_pretrained(name, revision=revision)
    base = adapter.base_model_name_or_path
    if adapter.is_prompt_learning or not base:
        raise ModelError(
            f"The adapter {name} cannot be merged into a base model: it must name one, and change "
            "its weights as LoRA does."
        )
    checkpoint = _merged(_text_model(base, adapter.revision, place), adapter, name, revision)
    _record_origin(checkpoint, name, revision, ADAPTER_CONFIG)
    if _has_file(name, revision, "tokenizer_config.json"):
        return checkpoint.eval(), _tokenizer(name, revision)
    return checkpoint.eval(), _tokenizer(base, adapter.revision)


def is_multimodal(config: Any) -> bool:
    return any(hasattr(config, part) for part in ("text_config", "vision_config", "audio_config"))


def _has_file(name: str, revision: str | None, file: str) -> bool:
    from transformers.utils import cached_file

    try:
        return cached_file(name, file, revision=revision) is not None
    except OSError:  # if the model is out of reach as a whole, loading it will say so
        return False


def _text_model(name: str, revision: str | None, place: Destination) -> Any:
    """The text part of a model. For a multimodal one, the bridge would install torchvision."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

    source = {"revision": revision, "trust_remote_code": False}
    config = AutoConfig.from_pretrained(name, **source)
    require_unquantised(name, config)
    dtype = place.dtype_for(config)
    options = {}
    if is_multimodal(config):
        config = _text_config(name, config)
        options["key_mapping"] = _TEXT_WEIGHTS
    kind = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    checkpoint, report = kind.from_pretrained(
        name,
        config=config,
        dtype=dtype,
        device_map=place.device_map_for(kind, config, dtype),
        attn_implementation="eager",
        use_kernels=False,  # which would come from the Hub, and have no hook points
        output_loading_info=True,
        **source,
        **options,
    )
    if missing := sorted(report["missing_keys"]):
        raise ModelError(
            f"{name} lacks {len(missing)} of {type(checkpoint).__name__}'s weights, such as "
            f"{missing[0]}, which would be left random: use a complete causal language model."
        )
    return checkpoint


def _text_config(name: str, whole: Any) -> Any:
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    text: Any = getattr(whole, "text_config", None)
    if type(text) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ModelError(
            f"{name} is a multimodal checkpoint ({whole.model_type}) whose text model does not "
            "stand on its own: use a text-only one."
        )
    text.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING[type(text)].__name__]
    text.tie_word_embeddings = getattr(whole, "tie_word_embeddings", text.tie_word_embeddings)
    return text


def _peft(name: str) -> Any:
    try:
        import peft
    except ImportError:
        raise ModelError(f"{name} is a PEFT adapter: pip install peft.") from None
    return peft


def _merged(base: Any, adapter: Any, name: str, revision: str | None) -> Any:
    """The model with an adapter merged in. Of a multimodal adapter, only the text part is used."""
    peft = _peft(name)
    keys = [
        key.removeprefix(_ADAPTED) for key in peft.load_peft_weights(name, "cpu", revision=revision)
    ]
    own = [_in_the_text_model(key) for key in keys if _in_the_text_model(key) != key]
    if own:
        adapter.target_modules = {key.partition(".lora_")[0] for key in own if ".lora_" in key}
        adapter.rank_pattern = {_in_the_text_model(x): y for x, y in adapter.rank_pattern.items()}
        adapter.alpha_pattern = {_in_the_text_model(x): y for x, y in adapter.alpha_pattern.items()}
    with warnings.catch_warnings():
        if own:  # the others are the vision tower's
            warnings.filterwarnings("ignore", ".*Found unexpected adapter keys")
        warnings.filterwarnings("error", ".*missing adapter keys")
        try:
            options = {"key_mapping": _TEXT_WEIGHTS} if own else {}
            adapted = peft.PeftModel.from_pretrained(
                base, name, config=adapter, revision=revision, **options
            )
        except UserWarning:
            raise ModelError(
                f"The weights of the adapter {name} do not fit {type(base).__name__}: merge it "
                "with peft yourself, save the result, and load that."
            ) from None
    return merged(adapted).requires_grad_()


def _in_the_text_model(key: str) -> str:
    for pattern, replacement in _TEXT_WEIGHTS.items():
        key = re.sub(pattern, replacement, key)
    return key


def _record_origin(checkpoint: Any, name: str, revision: str | None, file: str) -> None:
    checkpoint.config.name_or_path = name
    commit = None
    if not Path(name).is_dir():  # the cache files a download under its commit
        cached = try_to_load_from_cache(name, file, revision=revision)
        commit = Path(cached).parent.name if isinstance(cached, str) else None
    internals.record_commit(checkpoint.config, commit)


def _tokenizer(name: str, revision: str | None) -> Any:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
    if len(tokenizer) <= len(tokenizer.get_added_vocab()):  # what a folder without one yields
        raise ModelError(f"{name} has no tokenizer files: save the tokenizer beside the model.")
    return tokenizer
