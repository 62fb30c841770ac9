"""One sequence that a bridge reads with the small cache, in chunks and then token by token."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from locos_tl.model import edits
from locos_tl.model.capture import Layer, Rows
from locos_tl.model.hooks import attention_hook
from locos_tl.model.network import Network
from locos_tl.model.protocol import Hook
from locos_tl.model.small_cache.cache import SmallCache
from locos_tl.model.stream import Tokens


class Reader:
    """`hooks` run in each of its passes."""

    def __init__(self, net: Network, small: SmallCache) -> None:
        self.net = net
        self.small = small
        self.hooks: Sequence[Hook] = ()
        self.cache = small.new_cache()
        self._length = 0

    def copied(self) -> Reader:
        twin = copy.copy(self)
        twin.cache = copy.deepcopy(self.cache)
        return twin

    def read(self, tokens: Tokens, chunk_size: int | None) -> None:
        size = chunk_size or self.net.batch_tokens // 2
        if self.net.mixers and not self.net.wiring.shortcuts.carry_states:
            size = max(len(tokens), 1)
        for start in range(0, len(tokens), size):
            self._pass(tokens[start : start + size], [])

    def step(self, token: int) -> Float[Tensor, " d_model"]:
        """The output of the final norm."""
        normed = self._pass([token], [0])
        assert normed is not None
        self.net.require_finite(normed, "logits")
        return normed[0, 0]

    def _pass(self, tokens: Tokens, columns: list[int]) -> Tensor | None:
        net = self.net
        positions = torch.arange(self._length, self._length + len(tokens), device=net.device)
        self._length += len(tokens)

        def run() -> Tensor:
            return net.model(
                torch.tensor([tokens], device=net.device),
                position_ids=positions[None],
                past_key_values=self.cache,
                use_cache=True,
                output_attentions=False,
            )

        with edits.watching_for_positions(net), net.hooks.attached(self.hooks):
            return net.outputs_of(run, columns, unembed=False)

    def step_with_write(
        self, token: int, keys: Int[Tensor, " position"], heads: Bool[Tensor, "layer head"]
    ) -> tuple[Float[Tensor, " d_model"], Float[Tensor, " d_model"]]:
        """The output of the final norm, and the part of it that some heads write from some keys."""
        net = self.net
        layers = [layer for layer in net.attention_layers if heads[layer].any()]
        norms = [norm for norm in (*net.wiring.attention_norms, net.wiring.final_norm) if norm]
        names = [f"{norm.path}.hook_scale" for norm in norms]
        names += [attention_hook(layer, "z") for layer in layers]
        if net.is_gated:
            names += [attention_hook(layer, "q") for layer in layers]
        seen: dict[str, Tensor] = {}

        def saver(name: str) -> Hook:
            def save(x: Tensor, hook: Any) -> None:
                seen[name] = x[0].float()

            return name, save

        with (
            edits.watching_the_direct_path(net),
            net.hooks.attached(map(saver, names)),
            self.small.watching(layers, keys),
        ):
            normed = self.step(token)
        factors = torch.ones(net.shape, device=net.device)
        summaries = [self._summary(layer, seen) for layer in layers]
        for layer in summaries:
            z = seen[attention_hook(layer.number, "z")]
            observed = edits.Observed(layer.pattern, layer.v, [0], z, None, layer.gate)
            factors[layer.number] = edits.write_factors(net, layer.number, observed)
        scales = {norm: seen[f"{norm.path}.hook_scale"] for norm in norms}
        rows = Rows(net, [self._length - 1], torch.empty(0), summaries, {}, scales, factors)
        return normed, rows.write_from(torch.tensor([True, False]), heads)[0]

    def _summary(self, layer: int, seen: dict[str, Tensor]) -> Layer:
        """The layer as if it had two keys: all the watched positions, and all the others."""
        attended = self.small.watched[layer]
        assert attended.from_watched is not None
        parts = [attended.from_watched, attended.z - attended.from_watched]
        v = torch.cat(parts)[:, :, 0].float()
        gate = None
        if self.net.is_gated:
            gate = seen[attention_hook(layer, "q")][:, 1::2].sigmoid()
        return Layer(layer, v.new_ones(self.net.n_heads, 1, 2), v, gate)
