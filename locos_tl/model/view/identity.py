"""Which model a result came from, and whether the model at hand is still that one."""

import json
import re
from collections.abc import Mapping
from functools import lru_cache
from hashlib import sha256
from typing import Any, NamedTuple, TypedDict
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Bool
from torch import Tensor
from xxhash import xxh3_64

from locos_tl.errors import warn
from locos_tl.model.view import internals
from locos_tl.model.view.model_view import ModelView

_SIGNS = 512  # weights whose signs are kept
_RELATED = 0.7  # of those agree between a model and its fine-tune; half do between strangers
# Keys of a config that matter only for padding, for training or for other programs.
_IDLE = re.compile(
    r"pad_token_id|tie_word_embeddings|init\w*_range|gradient_checkpointing|\w*(dropout|pdrop)"
    r"|task_specific_params|transformers\.js_config|unsloth_\w+"
)
_WHOLE_NUMBERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their bytes


class Identity(TypedDict):
    """Digests of all that decides a model's numbers."""

    weights: str
    rounded: str  # the weights in bfloat16, which a model shares with its own copy in that dtype
    config: str  # all of it
    settings: str  # the config without what changes no number. Older files have none
    tokenizer: str
    signs: str  # of a few weights, in hexadecimal
    backend: str


class ModelInfo(TypedDict, total=False):
    """What a result's `meta` says of its model. Other groups' files have few of these, or none."""

    model: str
    revision: str | None
    architecture: str
    fingerprint: str  # of the signs of two W_O, for files that have no `identity`
    kv_heads: int
    headless_layers: list[int]  # only if there are any
    weights: str  # "raw" or "processed"
    dtype: str
    device: str
    prepend_bos: bool
    hooks: list[str]  # those that were in force, if any
    identity: Identity


class _Digests(NamedTuple):
    weights: str
    rounded: str
    signs: str
    fingerprint: str


_described: WeakKeyDictionary[ModelView, ModelInfo] = WeakKeyDictionary()
_digests: dict[str, _Digests] = {}  # by the checksum of the weights


def describe(view: ModelView) -> ModelInfo:
    """All that is known of a model. Its weights are summed anew for each `ModelView`, as an edit
    through `.data` leaves no trace.
    """
    if view not in _described:
        digests = _digests_of(view)
        config = view.backend.settings()
        settings = {key: value for key, value in config.items() if not _IDLE.fullmatch(key)}
        identity = Identity(
            weights=digests.weights,
            rounded=digests.rounded,
            config=_json_digest([config, view.backend.stop_tokens()]),
            settings=_json_digest([settings, view.backend.stop_tokens()]),
            tokenizer=_tokenizer_digest(view),
            signs=digests.signs,
            backend=view.backend.kind,
        )
        known = describe_briefly(view) | {"fingerprint": digests.fingerprint, "identity": identity}
        if view.headless_layers:
            known["headless_layers"] = view.headless_layers
        _described[view] = known
    return _described[view].copy()


def describe_briefly(view: ModelView) -> ModelInfo:
    """What is known without reading the weights."""
    known: ModelInfo = {
        "model": view.name,
        "revision": internals.checkpoint_commit(view.backend.config),
        "architecture": view.architecture,
        "kv_heads": view.n_kv_heads,
        "weights": "processed" if view.processed else "raw",
        "dtype": str(view.dtype).removeprefix("torch."),
        "device": str(view.device),
        "prepend_bos": bool(view.model.cfg.default_prepend_bos),
    }
    if view.hook_names:
        known["hooks"] = view.hook_names
    return known


def _signs(first: Tensor, last: Tensor) -> Bool[Tensor, " weight"]:
    return torch.cat([W_O.signbit().flatten().cpu() for W_O in (first, last)])


def _fingerprint(signs: Bool[Tensor, " weight"]) -> str:
    return sha256(signs.numpy().tobytes()).hexdigest()[:16]


def _some_signs(signs: Bool[Tensor, " weight"]) -> str:
    sample = signs[torch.arange(_SIGNS) * len(signs) // _SIGNS]
    return f"{int(''.join(str(int(sign)) for sign in sample.tolist()), 2):x}"


def _digests_of(view: ModelView) -> _Digests:
    """The digests of the weights. They leave their device only if their checksum is new."""
    key = checksum(view.backend.root)
    if key not in _digests:
        exact = {}
        rounded = {}
        for name, tensor in torch.nn.Module.state_dict(view.backend.root).items():
            own = name.replace("._original_component", "")
            here = tensor.cpu()
            exact[own] = bytes_digest(here)
            rounded[own] = bytes_digest(here.bfloat16() if here.is_floating_point() else here)
        layers = view.attention_layers
        signs = _signs(view.W_O(layers[0]), view.W_O(layers[-1]))
        of_signs = _some_signs(signs), _fingerprint(signs)
        _digests[key] = _Digests(_json_digest(exact), _json_digest(rounded), *of_signs)
    return _digests[key]


def checksum(root: torch.nn.Module) -> str:
    """A sum that changes with any weight. It is taken on the weights' own device.

    The bits of each row and of each column are added up as whole numbers, which is exact. So it
    also notices a changed last digit, and two heads that were swapped.
    """
    by_device: dict[torch.device, list[Tensor]] = {}
    layout: list[list[Any]] = []
    tensors = torch.nn.Module.state_dict(root).values()
    for tensor in {(x.data_ptr(), x.shape): x for x in tensors if x.numel()}.values():
        layout.append([tensor.shape, tensor.dtype])
        if tensor.is_cpu:  # where a hash is quicker still
            layout.append([bytes_digest(tensor)])
            continue
        bits = tensor.reshape(len(tensor) if tensor.ndim > 1 else 1, -1)
        bits = bits.view(_WHOLE_NUMBERS[tensor.itemsize])
        sums = torch.cat([bits.sum(0, dtype=bits.dtype), bits.sum(1, dtype=bits.dtype)]).long()
        odd_numbers = torch.arange(1, 2 * len(sums), 2, device=sums.device)
        by_device.setdefault(sums.device, []).append((sums * odd_numbers).sum())
    return _json_digest([layout, [torch.stack(sums).tolist() for sums in by_device.values()]])


def bytes_digest(tensor: Tensor) -> str:
    return xxh3_64(tensor.contiguous().reshape(-1).view(torch.uint8).numpy().data).hexdigest()


def _tokenizer_digest(view: ModelView) -> str:
    tokenizer = view.model.tokenizer
    core = getattr(tokenizer, "backend_tokenizer", None)
    if core is None:
        return "none"
    digest = xxh3_64()
    # Not `core.to_str()`, which also holds the padding and truncation of the last call.
    digest.update(_state_of(core.normalizer) + _state_of(core.pre_tokenizer))
    digest.update(_vocabulary(core, core.get_vocab_size(False)) + _state_of(core.decoder))
    bos = tokenizer.bos_token_id if view.model.cfg.default_prepend_bos else None
    special = [tokenizer.get_added_vocab(), bos, tokenizer.eos_token_id, tokenizer.chat_template]
    return _json_digest([digest.hexdigest(), special])


def _state_of(part: Any) -> bytes:
    return b"" if part is None else part.__getstate__()


@lru_cache(maxsize=4)
def _vocabulary(core: Any, size: int) -> bytes:
    """The vocabulary as bytes. It is cached, as it takes as long as a pass of a small model."""
    return _state_of(core.model)


def _json_digest(value: Any) -> str:
    return xxh3_64(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def changed_parts(then: ModelInfo, now: ModelInfo) -> list[str]:
    """Which of "weights", "config" and "tokenizer" differ, as far as `then` lets us tell."""
    if then.get("weights") != now["weights"]:  # processing rewrites them all
        return []
    old: Mapping[str, Any] = then.get("identity", {})
    new: Mapping[str, Any] = now["identity"]
    if old.get("backend") != new["backend"]:
        same = then.get("fingerprint", now["fingerprint"]) == now["fingerprint"]
        return [] if same else ["weights"]
    weights = "weights" if then.get("dtype") == now["dtype"] else "rounded"
    config = "settings" if "settings" in old and "settings" in new else "config"
    keys = {"weights": weights, "config": config, "tokenizer": "tokenizer"}
    return [part for part, key in keys.items() if old.get(key) != new[key]]


def is_related(then: ModelInfo, now: ModelInfo) -> bool:
    """Whether it is the same model, or one trained from it, so that their heads correspond."""
    if then.get("weights") != now["weights"]:  # across conventions only the name can tell
        return short_name(then.get("model", now["model"])) == short_name(now["model"])
    if then.get("fingerprint", now["fingerprint"]) == now["fingerprint"]:
        return True
    if "identity" not in then:
        return False
    flipped = int(then["identity"]["signs"], 16) ^ int(now["identity"]["signs"], 16)
    return 1 - flipped.bit_count() / _SIGNS > _RELATED


def short_name(model: str | None) -> str:
    """A Hub name without its owner, or a folder without its path."""
    return str(model).rpartition("/")[2].lower()


def warn_if_processed(view: ModelView) -> None:
    if view.processed:
        warn(
            f"{view.name} has processed (folded or centred) weights, which change φ and every "
            "score that is made of it. For the paper's, load raw weights: locos_tl.load, or "
            "from_pretrained_no_processing."
        )
