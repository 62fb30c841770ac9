"""`load`: a TransformerLens model from a checkpoint, or from a `transformers` model in memory.

TransformerLens rebuilds the modules that it is given. So of a model in memory it gets a twin: new
modules around the same weights.
"""

import copy
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from huggingface_hub import errors as hub
from huggingface_hub import hf_hub_download
from tqdm import tqdm

from locos_tl.errors import InputError, ModelError, first_line
from locos_tl.model import Model
from locos_tl.model.checking.self_check import checked_view, require_same_logits
from locos_tl.model.loading import encoder_decoder
from locos_tl.model.loading.checkpoints import (
    ADAPTER_CONFIG,
    is_multimodal,
    merged,
    probe_logits,
    probe_tokens,
    read_checkpoint,
)
from locos_tl.model.view import internals
from locos_tl.model.view.devices import destination, refusing, require_resident, require_unquantised
from locos_tl.model.view.identity import checksum
from locos_tl.model.view.model_view import small_caches
from locos_tl.model.view.undo import borrowed, undone

# For each model: the state that it was in, and its twin.
_twins: WeakKeyDictionary[torch.nn.Module, tuple[Any, Model]] = WeakKeyDictionary()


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
        dtype: float32 or bfloat16. By default float32, but bfloat16 on a GPU for a checkpoint that
            was made in it. Scores accumulate in float32 either way.
        revision: A branch, tag or commit on the Hub.
        device_map: Spreads a large model over several GPUs, as in `transformers`.
    """
    name = os.fspath(name_or_path)
    place = destination(device, device_map, dtype)
    looks_local = name.startswith((".", "~")) or Path(name).is_absolute() or name.count("/") > 1
    if looks_local or isinstance(name_or_path, os.PathLike) or Path(name).is_dir():
        name = str(Path(name).expanduser())
        if not any(Path(name, file).is_file() for file in ("config.json", ADAPTER_CONFIG)):
            raise FileNotFoundError(f"No model at {name}: it is not a folder with a config.json.")

    with borrowed(None):
        with refusing(partial(_explain, name, revision)), _bars_as_text():
            checkpoint, tokenizer = read_checkpoint(name, revision, place)
        model = checked_bridge(name, checkpoint, tokenizer)
    _announce(name, checkpoint)
    return model


@contextmanager
def _bars_as_text() -> Iterator[None]:
    """A block in which the progress bars of `transformers` are no widgets, which would leave an
    error in a saved notebook.
    """
    from transformers.utils import logging

    def as_text(factory: Any, arguments: Any, options: dict[str, Any]) -> Any:
        make = tqdm if logging.is_progress_bar_enabled() else factory
        return make(*arguments, **options | {"leave": False})

    earlier = logging.set_tqdm_hook(as_text)
    with undone(partial(logging.set_tqdm_hook, earlier)):
        yield


def _announce(name: str, checkpoint: Any) -> None:
    """Say where the model runs. It is silenced together with the bars of `transformers`."""
    from transformers import logging

    if logging.is_progress_bar_enabled():
        devices = " and ".join(sorted({str(weight.device) for weight in checkpoint.parameters()}))
        dtype = str(checkpoint.dtype).removeprefix("torch.")
        print(f"Loaded {name} on {devices}, in {dtype}.", file=sys.stderr)


def checked_bridge(name: str, checkpoint: Any, tokenizer: Any) -> Model:
    """A checked bridge around a model that is on its device. The model is changed for good."""
    require_unquantised(name, checkpoint.config)
    device_map = getattr(checkpoint, "hf_device_map", {})
    require_resident(device_map)
    with refusing(lambda error: f"Cannot load {name}: {first_line(error)}"):
        verify = _verifier(checkpoint)
    device = None if device_map else checkpoint.device
    model = _bridged(name, checkpoint, tokenizer, device=device, dtype=checkpoint.dtype)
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
    tokens = probe_tokens(checkpoint)
    logits = probe_logits(checkpoint)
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
    """What a twin depends on. It is made anew when any of this changes."""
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
