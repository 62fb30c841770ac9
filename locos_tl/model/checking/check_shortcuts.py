"""Finding which shortcuts give a model's own numbers.

A probe of the whole model has to be short, so the attention kernels are also tried on their own, on
more keys than any of their blocks holds, against a softmax that is written out.
"""

from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace

import torch

from locos_tl.errors import first_line
from locos_tl.maths.statistics import relative_error, seeded
from locos_tl.model.view.devices import out_of_memory
from locos_tl.model.view.model_view import ModelView
from locos_tl.model.view.wiring import Shortcuts, attend, onednn_is_faster

_KEYS = 1300
_WINDOW = 500


def verified_shortcuts(
    view: ModelView, gives_the_same: Callable[[Shortcuts], bool]
) -> tuple[Shortcuts, list[str]]:
    """The shortcuts that give the model's own numbers, and a note on each that is broken."""

    def trouble_with(chosen: Shortcuts) -> str | None:
        """None if they hold, and no text if they are merely unfit."""
        try:
            if not gives_the_same(chosen):
                return ""
            if chosen.fuse_attention and not _kernels_agree(view):
                return f"is wrong on long inputs on {view.device}"
        except Exception as error:  # a private part can fail in any way
            if out_of_memory(error):
                raise
            return f"failed ({type(error).__name__}: {first_line(error)})"
        return None

    candidates = _candidates(view)
    together = Shortcuts(**dict.fromkeys(candidates, True))
    if trouble_with(together) is None:  # as they mostly do
        return together, []
    verified = Shortcuts()
    troubles = []
    for name in candidates:
        with_it = replace(verified, **{name: True})
        trouble = trouble_with(with_it)
        if trouble is None:
            verified = with_it
        elif trouble and name != "skip_layers":  # which raises on blocks that give tuples
            troubles.append(f"the shortcut {name} {trouble}")
    return verified, troubles


def _candidates(view: ModelView) -> list[str]:
    names = ["skip_layers"]
    if view.mixers:
        names.append("carry_states")
    # SDPA drops a soft-cap and a learned sink, which may be too small for a probe to show.
    is_capped = getattr(view.backend.config, "attn_logit_softcapping", None)
    if view.backend.config is not None and not is_capped and not has_learned_sinks(view):
        names.append("fuse_attention")
    if onednn_is_faster(view.W_O(view.attention_layers[0])):
        names.append("onednn_products")
    return names


def has_learned_sinks(view: ModelView) -> bool:
    weights = torch.nn.Module.named_parameters(view.backend.root)
    return any(name.endswith("sinks") for name, _ in weights)


def _kernels_agree(view: ModelView) -> bool:
    """Whether our attention kernels match a plain softmax: for a whole prompt, its second piece,
    its last few tokens and its last one, each with and without a window.
    """
    like = view.W_O(view.attention_layers[0])
    group = min(2, view.n_heads // view.n_kv_heads)
    noise = torch.randn(1, _KEYS, group + 2, view.d_head, generator=seeded(0)).to(like.dtype)
    q, k, v = noise.transpose(1, 2).split([group, 1, 1], dim=1)  # not contiguous, as in a model
    scale = view.d_head**-0.5
    scores = q.float() @ k.float().mT * scale
    module = SimpleNamespace(num_key_value_groups=group, is_causal=True)
    distance = torch.arange(_KEYS)[:, None] - torch.arange(_KEYS)
    q, k, v_there = (x.to(like.device) for x in (q, k, v))

    for reach in (_KEYS, _WINDOW):
        allowed = (distance >= 0) & (distance < reach)
        want = (scores.masked_fill(~allowed, -torch.inf).softmax(-1) @ v.float()).transpose(1, 2)
        for first in (0, 200, _KEYS - 3, _KEYS - 1):
            needs_mask = reach < _KEYS or 0 < first < _KEYS - 1
            mask = allowed[None, None, first:].to(like.device) if needs_mask else None
            got, _ = attend(module, q[:, :, first:], k, v_there, mask, scaling=scale)
            if relative_error(got, want[:, first:]) > view.tolerance:
                return False
    return True
