"""Load a checkpoint as a TransformerLens model."""

import os
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache

from locos_tl.errors import InputError, ModelError, first_line
from locos_tl.model import internals
from locos_tl.model.check import connect
from locos_tl.model.memory import out_of_memory
from locos_tl.model.protocol import Model

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}


@torch.inference_mode(False)  # weights that are made in that mode can have no gradient
def load(
    name_or_path: str | os.PathLike[str],
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    revision: str | None = None,
    device_map: str | dict[str, Any] | None = None,
) -> Model:
    """Load a Hub model or a local folder as a `TransformerBridge`: raw weights, eval mode.

    Args:
        device: CUDA if there is one, then MPS, then the CPU, unless given.
        dtype: float32 (the default) or bfloat16. Scores accumulate in float32 either way.
        revision: A branch, tag or commit on the Hub.
        device_map: Spreads a large model over several GPUs, as in `transformers`.
    """
    name = os.fspath(name_or_path)
    precision = _DTYPES.get(str(dtype or "float32").removeprefix("torch."))
    if precision is None:
        raise InputError(f"Unsupported dtype {dtype!r}: choose from {', '.join(_DTYPES)}.")
    if device is not None and device_map is not None:
        raise InputError("Give a device or a device_map, not both.")
    target = None if device_map is not None else best_device(device)
    looks_local = name.startswith((".", "~")) or Path(name).is_absolute() or name.count("/") > 1
    if looks_local or isinstance(name_or_path, os.PathLike) or Path(name).is_dir():
        name = str(Path(name).expanduser())
        if not Path(name, "config.json").is_file():
            raise FileNotFoundError(f"No model at {name}: it is not a folder with a config.json.")

    try:
        checkpoint, tokenizer = _read(name, revision, precision, device_map)
    except ModelError:
        raise
    except Exception as error:  # the Hub, safetensors and transformers share no base class
        if out_of_memory(error):
            raise
        raise ModelError(_explain(name, revision, error)) from error
    if target is not None:
        checkpoint = checkpoint.to(target)
    model = _bridged(name, checkpoint, tokenizer, device=target, dtype=precision)
    connect(model)
    return model


def _bridged(name: str, checkpoint: Any, tokenizer: Any, **placement: Any) -> Model:
    from transformer_lens.model_bridge import TransformerBridge

    prepends_bos = tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]
    try:
        with internals.tokenizer_kept(tokenizer):
            model = TransformerBridge.boot_transformers(
                name, hf_model=checkpoint, tokenizer=tokenizer, **placement
            )
    except (ValueError, NotImplementedError, AttributeError, KeyError, OSError) as error:
        raise ModelError(
            f"TransformerLens cannot load {type(checkpoint).__name__} ({name}): {first_line(error)}"
        ) from error
    model.cfg.default_prepend_bos = prepends_bos
    model.eval()
    return model


def quieten(downloads: bool) -> None:
    """Silence the libraries' loading bars and logs for good: for the command, not for notebooks."""
    import huggingface_hub.utils as hub
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    hub.logging.set_verbosity_error()
    if not downloads:
        hub.enable_progress_bars()


def best_device(device: str | torch.device | None) -> str:
    """The device asked for, if it works; or else the fastest there is."""
    if device is None:
        if torch.cuda.is_available():
            return "cuda"
        return "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        torch.zeros(1, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"Cannot use the device {str(device)!r}: {first_line(error)}") from error
    return str(device)


def _read(name: str, revision: str | None, dtype: torch.dtype, device_map: Any) -> tuple[Any, Any]:
    """The text model and its tokenizer.

    The bridge is never shown a multimodal model: it would pip-install torchvision for one.
    """
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    source = {"revision": revision, "trust_remote_code": False}
    config = AutoConfig.from_pretrained(name, **source)
    options: dict[str, Any] = {}
    if config.model_type == "gemma3":
        config = config.text_config
        config.architectures = ["Gemma3ForCausalLM"]
        options["key_mapping"] = {
            r"^(model\.)?language_model\.(model\.)?(?!lm_head)": "model.",
            r"^language_model\.lm_head": "lm_head",
        }
    elif any(hasattr(config, part) for part in ("text_config", "vision_config", "audio_config")):
        raise ModelError(
            f"{name} is a multimodal checkpoint ({config.model_type}): use a text-only one."
        )
    checkpoint, report = AutoModelForCausalLM.from_pretrained(
        name,
        config=config,
        dtype=dtype,
        device_map=device_map,
        attn_implementation="eager",
        output_loading_info=True,
        **source,
        **options,
    )
    if missing := sorted(report["missing_keys"]):
        raise ModelError(
            f"{name} lacks {len(missing)} of {type(checkpoint).__name__}'s weights, such as "
            f"{missing[0]}, which would be left random: use a complete causal language model."
        )
    if not Path(name).is_dir():  # the cache files a download under its commit
        cached = try_to_load_from_cache(name, "config.json", revision=revision)
        commit = Path(cached).parent.name if isinstance(cached, str) else None
        internals.record_commit(checkpoint.config, commit)
    tokenizer = AutoTokenizer.from_pretrained(name, **source)
    if len(tokenizer) <= len(tokenizer.get_added_vocab()):  # what a folder without one yields
        raise ModelError(f"{name} has no tokenizer files: save the tokenizer beside the model.")
    return checkpoint.eval(), tokenizer


def _explain(name: str, revision: str | None, error: BaseException) -> str:
    """One line that tells an unknown model from a gated or an unreachable one."""
    kinds: set[str] = set()
    cause: BaseException | None = error
    while cause is not None:
        kinds |= {cls.__name__ for cls in type(cause).__mro__}
        cause = cause.__cause__ or cause.__context__
    if "GatedRepoError" in kinds:
        return f"{name} is gated: accept its licence on huggingface.co, then run `hf auth login`."
    not_served = kinds & {"RepositoryNotFoundError", "EntryNotFoundError", "HTTPError"}
    if "RevisionNotFoundError" in kinds or (revision and not_served and _has_main_branch(name)):
        return (
            f"{name} has no revision {revision!r} on the Hub or in the local cache: give a "
            "branch, tag or commit that exists."
        )
    if kinds & {"RepositoryNotFoundError", "HFValidationError"}:
        return (
            f"Unknown model {name}: it is not a local folder or a public model on the Hub. "
            "Check the spelling, or run `hf auth login` if it is private."
        )
    if kinds & {"LocalEntryNotFoundError", "OfflineModeIsEnabled", "HTTPError", "ConnectionError"}:
        return (
            f"{name} is unreachable: it is not in the local cache and the Hub did not serve it. "
            "Check the name and your connection, or give a local folder."
        )
    return f"Cannot load {name}: {first_line(error)}"


def _has_main_branch(name: str) -> bool:
    try:
        hf_hub_download(name, "config.json")
    except Exception:  # whatever the cause, the revision is then not the first thing to mend
        return False
    return True
