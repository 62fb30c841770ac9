"""One step of decoding, with what some heads add to its logits from the context."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from locos_tl.model.observing.recording import Recording, recording_of
from locos_tl.model.running.cached_batch import CachedBatch
from locos_tl.model.view.model_view import ModelView

Masks = Mapping[int, Bool[Tensor, "layer head"]]  # the heads that count, for some rows
Step = tuple[Float[Tensor, "row d_vocab"], dict[int, Float[Tensor, " d_vocab"]]]


def step_with_writes(
    view: ModelView, batch: Any, tokens: Sequence[int], masks: Masks, keys: Int[Tensor, " position"]
) -> Step:
    """Read a token a row. Returns the logits, and for the rows with a mask that part of them."""
    if not masks:
        return batch.step(tokens), {}
    if not isinstance(batch, CachedBatch):
        logits, writes = batch.step_with_writes(tokens, masks, keys)
    elif view.reads_whole:
        writes = {
            row: _write(recording_of(batch.row(row), [[tokens[row]]], [0]), 0, keys, mask)
            for row, mask in masks.items()
        }
        logits = batch.step(tokens)
    else:
        return _in_one_pass(batch, tokens, masks, keys)
    return logits, {row: view.times_W_U(x) * view.wiring.logit_scale for row, x in writes.items()}


def _in_one_pass(
    batch: CachedBatch, tokens: Sequence[int], masks: Masks, keys: Int[Tensor, " position"]
) -> Step:
    """The rows and the writes also share one product with W_U."""
    view = batch.view
    layers = torch.stack(list(masks.values())).any(0).any(-1).nonzero().flatten().tolist()
    batch.make_room()
    fed = [[token] for token in tokens]
    recording = Recording(batch, fed, [0], [0], layers=layers, unembed=False)
    normed = recording.logits[:, 0]
    writes = [_write(recording, row, keys, mask).to(normed) for row, mask in masks.items()]
    own, added = view.times_W_U(torch.stack([*normed, *writes])).split([len(normed), len(writes)])
    logits = view.given_out(own + view.model.unembed.b_U.detach().float())
    return logits, dict(zip(masks, added * view.wiring.logit_scale, strict=True))


def _write(
    recording: Recording,
    row: int,
    keys: Int[Tensor, " position"],
    heads: Bool[Tensor, "layer head"],
) -> Float[Tensor, " d_model"]:
    n_keys = int(recording.cached.real[row].sum())
    in_context = torch.isin(torch.arange(n_keys), keys)
    return recording.rows(row, [0], n_keys).write_from(in_context, heads)[0]
