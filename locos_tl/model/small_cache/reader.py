"""One sequence that a bridge reads with the small cache, in chunks and then token by token."""

from __future__ import annotations

import copy
from collections.abc import Sequence

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from locos_tl.model import internals
from locos_tl.model.capture import Layer, Rows
from locos_tl.model.hooks import attention_hook, savers
from locos_tl.model.network import Network
from locos_tl.model.protocol import Hook
from locos_tl.model.small_cache.cache import SmallCache
from locos_tl.model.stream import Tokens
from locos_tl.model.whole import from_position, whole_pass
from locos_tl.model.write_factors import apparent_factors, write_of


class Reader:
    """`hooks` run from the first step on."""

    def __init__(self, net: Network, small: SmallCache) -> None:
        self.net = net
        self.small = small
        self.hooks: Sequence[Hook] = ()
        self.cache = small.new_cache()
        self._tokens: list[int] = []
        self._prompt_length = 0

    def copied(self) -> Reader:
        twin = copy.copy(self)
        twin.cache = copy.deepcopy(self.cache)
        return twin

    def read(self, tokens: Tokens, chunk_size: int | None) -> None:
        self._prompt_length = len(tokens)
        if self.net.reads_whole:
            self._tokens = list(tokens)
            return
        size = chunk_size or self.net.batch_tokens // 2
        if self.net.mixers and not self.net.wiring.shortcuts.carry_states:
            size = max(len(tokens), 1)
        for start in range(0, len(tokens), size):
            self._pass(tokens[start : start + size], [])

    def step(self, token: int) -> Float[Tensor, " d_vocab"]:
        net = self.net
        if net.reads_whole:
            self._tokens = [*self._tokens, token]
            with net.hooks.attached(from_position(self._prompt_length, self.hooks)):
                logits = whole_pass(net, self._tokens, [len(self._tokens) - 1])[0]
        else:
            output = self._pass([token], [0])
            assert output is not None
            logits = output[0, 0]
        net.require_finite(logits, "logits")
        return logits

    def _pass(self, tokens: Tokens, columns: list[int]) -> Tensor | None:
        net = self.net
        positions = torch.arange(len(tokens), device=net.device) + len(self._tokens)
        self._tokens = [*self._tokens, *tokens]

        def run() -> Tensor:
            return net.model(
                torch.tensor([tokens], device=net.device),
                position_ids=positions[None],
                use_cache=True,
                output_attentions=False,
                **{internals.cache_argument(net.backend.root): self.cache},
            )

        with net.hooks.attached(self.hooks):
            return net.outputs_of(run, columns, unembed=bool(columns))

    def step_with_write(
        self, token: int, keys: Int[Tensor, " position"], heads: Bool[Tensor, "layer head"]
    ) -> tuple[Float[Tensor, " d_vocab"], Float[Tensor, " d_model"]]:
        """The logits, and what some heads write from some keys, as the final norm gives it out."""
        net = self.net
        layers = [layer for layer in net.attention_layers if heads[layer].any()]
        norms = [norm for norm in (*net.wiring.attention_norms, net.wiring.final_norm) if norm]
        names = [f"{norm.path}.hook_scale" for norm in norms]
        names += [attention_hook(layer, "z") for layer in layers]

        if net.is_gated:
            names += [attention_hook(layer, "q") for layer in layers]
        seen: dict[str, Tensor] = {}
        hooks = savers(names, seen, lambda x: x[0].float())
        with net.hooks.attached(hooks), self.small.watching(layers, keys):
            logits = self.step(token)

        factors = net.even_factors[..., None].clone()
        summaries = [self._summary(layer, seen) for layer in layers]
        for number, pattern, v, gate in summaries if net.reads_whole else ():
            z = seen[attention_hook(number, "z")]
            write = write_of(pattern, v, gate, z[-1:], None)
            factors[number] = apparent_factors(net, number, write, z, None)
        scales = {norm: seen[f"{norm.path}.hook_scale"][-1:] for norm in norms}
        rows = Rows(
            net, [len(self._tokens) - 1], torch.empty(0), summaries, {}, scales, factors, factors
        )
        return logits, rows.write_from(torch.tensor([True, False]), heads)[0]

    def _summary(self, layer: int, seen: dict[str, Tensor]) -> Layer:
        """The layer as if it had two keys: all the watched positions, and all the others."""
        attended = self.small.watched[layer]
        assert attended.from_watched is not None
        parts = [attended.from_watched, attended.z - attended.from_watched]
        v = torch.cat(parts)[:, :, -1].float()
        gate = None
        if self.net.is_gated:
            gate = seen[attention_hook(layer, "q")][-1:, 1::2].sigmoid()
        return Layer(layer, v.new_ones(self.net.n_heads, 1, 2), v, gate)
