"""Which model a result came from, and whether the model at hand is still that one."""

import json
from collections.abc import Mapping
from hashlib import sha256
from typing import Any, TypedDict, cast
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


class Identity(TypedDict):
    """Digests of all that decides a model's numbers."""

    weights: str
    rounded: str  # the weights in bfloat16, which a model shares with its own copy in that dtype
    config: str
    tokenizer: str
    signs: str  # of a few weights, in hexadecimal
    backend: str


class ModelInfo(TypedDict, total=False):
    """What a result's `meta` says of its model. Other groups' files have few of these, or none."""

    model: str
    revision: str | None
    architecture: str
    fingerprint: str  # of the signs of two W_O: all the identity that the first release kept
    kv_heads: int
    headless_layers: list[int]  # only if there are any
    weights: str  # "raw" or "processed"
    dtype: str
    prepend_bos: bool
    identity: Identity


_described: WeakKeyDictionary[ModelView, ModelInfo] = WeakKeyDictionary()
_rounded: dict[str, str] = {}  # from the digest of some weights to that of their rounding


def describe(view: ModelView) -> ModelInfo:
    """Every weight is read anew for each `ModelView`: an edit through `.data` leaves no trace."""
    if view not in _described:
        signs = _signs(view.W_O(view.attention_layers[0]), view.W_O(view.attention_layers[-1]))
        _described[view] = describe_briefly(view) | {
            "fingerprint": _fingerprint(signs),
            "identity": _identity(view, signs),
        }
        if view.headless_layers:
            _described[view]["headless_layers"] = view.headless_layers
    return _described[view].copy()


def describe_briefly(view: ModelView) -> ModelInfo:
    """What is known without reading the weights."""
    return {
        "model": view.name,
        "revision": internals.checkpoint_commit(view.backend.config),
        "architecture": view.architecture,
        "kv_heads": view.n_kv_heads,
        "weights": "processed" if view.processed else "raw",
        "dtype": str(view.dtype).removeprefix("torch."),
        "prepend_bos": bool(view.model.cfg.default_prepend_bos),
    }


def describe_plain(name: str, first: Any, last: Any) -> ModelInfo:
    """Of a `transformers` model, from its first and last attention layers' output projections.

    That is enough to tell it from a stranger. Quantised weights leave only the name to go by.
    """
    if not first.weight.is_floating_point():
        return {"model": name, "weights": "quantised"}
    W_Os = [x.weight.T if hasattr(x, "in_features") else x.weight for x in (first, last)]
    signs = _signs(*W_Os)
    unknown = dict.fromkeys(("weights", "rounded", "config", "tokenizer"), "")
    identity = cast(Identity, {**unknown, "signs": _some_signs(signs), "backend": "transformers"})
    return {
        "model": name,
        "weights": "raw",
        "fingerprint": _fingerprint(signs),
        "identity": identity,
    }


def _signs(first: Tensor, last: Tensor) -> Bool[Tensor, " weight"]:
    return torch.cat([W_O.signbit().flatten().cpu() for W_O in (first, last)])


def _fingerprint(signs: Bool[Tensor, " weight"]) -> str:
    return sha256(signs.numpy().tobytes()).hexdigest()[:16]


def _some_signs(signs: Bool[Tensor, " weight"]) -> str:
    sample = signs[torch.arange(_SIGNS) * len(signs) // _SIGNS]
    return f"{int(''.join(str(int(sign)) for sign in sample.tolist()), 2):x}"


def _identity(view: ModelView, signs: Tensor) -> Identity:
    weights = _weights_digest(view, None)
    if weights not in _rounded:
        _rounded[weights] = _weights_digest(view, torch.bfloat16)
    return {
        "weights": weights,
        "rounded": _rounded[weights],
        "config": _json_digest([view.backend.settings(), view.backend.stop_tokens()]),
        "tokenizer": _tokenizer_digest(view),
        "signs": _some_signs(signs),
        "backend": view.backend.kind,
    }


def _weights_digest(view: ModelView, dtype: torch.dtype | None) -> str:
    """Of every byte. xxHash reads about as fast as memory delivers."""
    digests = {}
    for name, tensor in torch.nn.Module.state_dict(view.backend.root).items():
        if dtype is not None and tensor.is_floating_point():
            tensor = tensor.to(dtype)
        data = tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
        digests[name.replace("._original_component", "")] = xxh3_64(data).hexdigest()
    return _json_digest(digests)


def _tokenizer_digest(view: ModelView) -> str:
    tokenizer = view.model.tokenizer
    core = getattr(tokenizer, "backend_tokenizer", None)
    if core is None:
        return "none"
    digest = xxh3_64()
    # Not `core.to_str()`, which also holds the padding and truncation of the last call.
    for part in (core.normalizer, core.pre_tokenizer, core.model, core.decoder):
        if part is not None:
            digest.update(part.__getstate__())
    bos = tokenizer.bos_token_id if view.model.cfg.default_prepend_bos else None
    special = [tokenizer.get_added_vocab(), bos, tokenizer.eos_token_id, tokenizer.chat_template]
    return _json_digest([digest.hexdigest(), special])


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
    keys = {"weights": weights, "config": "config", "tokenizer": "tokenizer"}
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
