"""What an architecture does between a head's output z and the logits.

The self-check finds it out by trial. Nothing here or elsewhere names an architecture.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Norm:
    """Where a norm is and which form it has."""

    path: str
    centres: bool
    gain_offset: float  # Gemma stores its gain less one


@dataclass(frozen=True)
class Shortcuts:
    """Which of the ways to skip work give this model's own numbers."""

    skip_layers: bool = False
    fuse_attention: bool = False
    onednn_products: bool = False
    carry_states: bool = False  # of mixers, from one piece to the next


@dataclass(frozen=True)
class Wiring:
    attention_norms: tuple[Norm | None, ...] = ()  # after each layer's attention, as in Gemma
    write_scale: float = 1.0  # on each layer's output, as in Granite
    final_norm: Norm | None = None
    logit_scale: float = 1.0
    takes_score_edits: bool = False  # at hook_attn_scores
    shortcuts: Shortcuts = Shortcuts()
