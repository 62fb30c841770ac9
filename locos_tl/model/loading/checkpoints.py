"""From a name to a `transformers` text model and its tokenizer."""

import re
import warnings
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache

from locos_tl.errors import ModelError
from locos_tl.model.loading.adapters import merged
from locos_tl.model.loading.placement import Destination, require_unquantised
from locos_tl.model.view import internals

ADAPTER_CONFIG = "adapter_config.json"
_ADAPTED = "base_model.model."  # begins the names of an adapter's weights

# From the names of a multimodal checkpoint's weights to those of its text model.
_TEXT_WEIGHTS = {
    r"^(model\.)?(language_model|text_model)\.(model\.)?(?!lm_head)": "model.",
    r"^(model\.)?language_model\.lm_head": "lm_head",
}


def read_checkpoint(name: str, revision: str | None, place: Destination) -> tuple[Any, Any]:
    """No code from the Hub is run."""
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
    """The bridge is never shown a multimodal model: it would pip-install torchvision for one."""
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
    """An adapter of a multimodal model is cut down to its text model's part, under those names."""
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
