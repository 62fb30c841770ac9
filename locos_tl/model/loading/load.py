"""Load a checkpoint as a TransformerLens model."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import errors as hub
from huggingface_hub import hf_hub_download

from locos_tl.errors import InputError, ModelError, first_line
from locos_tl.model.checking.self_check import checked_view, exact_products, require_same_logits
from locos_tl.model.loading import encoder_decoder
from locos_tl.model.loading.checkpoints import ADAPTER_CONFIG, read_checkpoint
from locos_tl.model.view import internals
from locos_tl.model.view.memory import out_of_memory
from locos_tl.model.view.protocol import Model

_PROBE_TOKENS = 16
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

    Of a multimodal checkpoint it takes the text model. A PEFT adapter is merged into its base.
    An encoder-decoder loads too, for `transport.diagnose` alone.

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
        if not any(Path(name, file).is_file() for file in ("config.json", ADAPTER_CONFIG)):
            raise FileNotFoundError(f"No model at {name}: it is not a folder with a config.json.")

    try:
        checkpoint, tokenizer = read_checkpoint(name, revision, precision, device_map)
        if target is not None:
            checkpoint = checkpoint.to(target)
        verify = _verifier(checkpoint)
    except ModelError:
        raise
    except Exception as error:  # the Hub, safetensors and transformers share no base class
        if out_of_memory(error):
            raise
        raise ModelError(_explain(name, revision, error)) from error
    model = _bridged(name, checkpoint, tokenizer, device=target, dtype=precision)
    verify(model)
    return model


@torch.no_grad()
def _verifier(checkpoint: Any) -> Callable[[Model], None]:
    """A check that a bridge gives what the checkpoint did before TransformerLens touched it."""
    config = checkpoint.config
    if config.is_encoder_decoder:
        return partial(
            encoder_decoder.require_same_patterns, own=encoder_decoder.own_patterns(checkpoint)
        )
    length = min(_PROBE_TOKENS, getattr(config, "max_position_embeddings", _PROBE_TOKENS))
    tokens = torch.arange(length, device=checkpoint.device)[None] % config.vocab_size
    with exact_products():
        logits = checkpoint(tokens, attention_mask=torch.ones_like(tokens)).logits.cpu()
    return lambda model: require_same_logits(checked_view(model), tokens, logits)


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
    import transformers
    from huggingface_hub import utils

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    utils.logging.set_verbosity_error()
    if not downloads:
        utils.enable_progress_bars()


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


def _explain(name: str, revision: str | None, error: BaseException) -> str:
    """One line that tells an unknown model from a gated or an unreachable one."""
    causes: list[BaseException] = [error]
    while cause := causes[-1].__cause__ or causes[-1].__context__:
        causes.append(cause)

    def came_from(*kinds: type[BaseException]) -> bool:
        return any(isinstance(cause, kinds) for cause in causes)

    if came_from(hub.GatedRepoError):
        return f"{name} is gated: accept its licence on huggingface.co, then run `hf auth login`."
    not_served = came_from(hub.HfHubHTTPError, hub.EntryNotFoundError)
    if came_from(hub.RevisionNotFoundError) or (revision and not_served and _has_main_branch(name)):
        return (
            f"{name} has no revision {revision!r} on the Hub or in the local cache: give a "
            "branch, tag or commit that exists."
        )
    if came_from(hub.RepositoryNotFoundError, hub.HFValidationError):
        return (
            f"Unknown model {name}: it is not a local folder or a public model on the Hub. "
            "Check the spelling, or run `hf auth login` if it is private."
        )
    if came_from(hub.LocalEntryNotFoundError, hub.HfHubHTTPError, ConnectionError):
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
