"""Record a few attention rows of a pass: all that φ needs."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.functional import pad

from locos_tl.maths.contribution import head_output, through_norm
from locos_tl.model import edits
from locos_tl.model.hooks import attention_hook, block_hook
from locos_tl.model.network import Network
from locos_tl.model.protocol import Hook
from locos_tl.model.stream import Stream, Tokens
from locos_tl.model.wiring import Norm

Directions = Float[Tensor, "row d_model"]


@dataclass(frozen=True)
class Rows:
    """Some query positions of one sequence."""

    net: Network
    pattern: Float[Tensor, "layer head row key"]
    values: list[Float[Tensor, "key kv_head d_head"]]
    scales: dict[Norm, Float[Tensor, "row 1"]]
    constant: Bool[Tensor, "layer head"]  # heads whose write a hook has replaced by a constant

    def layer(
        self, index: int
    ) -> tuple[Float[Tensor, "head row key"], Float[Tensor, "key kv_head d_head"]]:
        """One layer's attention and values, on that layer's device."""
        v = self.values[index]
        return self.pattern[index].to(v.device), v

    def stacked(self, layers: Sequence[Tensor]) -> Float[Tensor, "layer head *rest"]:
        """Something of each layer's heads that splits by position, as one tensor."""
        result = torch.stack([x.to(self.pattern) for x in layers])
        result[self.constant] = 0  # a constant comes from no position
        self.net.require_finite(result, "attention or values")
        return result

    def through_norms(self, u: Directions) -> list[Directions]:
        """For each layer, the directions that read there what `u` reads after the final norm."""
        wiring = self.net.wiring
        in_residual = self._before(wiring.final_norm, u)
        return [self._before(norm, in_residual) for norm in wiring.attention_norms]

    def _before(self, norm: Norm | None, u: Directions) -> Directions:
        if norm is None:
            return u
        return through_norm(u, self.net.gain(norm).to(u), self.scales[norm].to(u), norm.centres)

    def output_from(self, keys: Bool[Tensor, " key"]) -> Float[Tensor, "layer row head d_head"]:
        """The part of each head's z that comes from some keys."""
        parts = []
        for index in range(self.net.n_layers):
            pattern, v = self.layer(index)
            parts.append(head_output(pattern * keys.to(pattern), v).transpose(0, 1))
        return self.stacked(parts).transpose(1, 2)


class Recording:
    """Feeds a stream, keeping the attention rows at `columns` and the logits at `logits_at`."""

    def __init__(
        self,
        stream: Stream,
        sequences: Sequence[Tokens],
        columns: Sequence[int],
        logits_at: Sequence[int] = (),
    ) -> None:
        self.net = stream.net
        self.stream = stream
        self._index = {column: i for i, column in enumerate(columns)}
        wiring = self.net.wiring
        self._norms = [norm for norm in (*wiring.attention_norms, wiring.final_norm) if norm]
        self._may_be_edited = edits.has_hooks(self.net)
        self._parts: dict[str, list[Tensor]] = defaultdict(list)
        with edits.watching_the_direct_path(self.net):
            self.logits = stream.feed(sequences, logits_at, observe=self._hooks)

    def _hooks(self, chunk: range) -> list[Hook]:
        columns = [column - chunk.start for column in self._index if column in chunk]
        if not columns:
            return []

        def saver(name: str, query_axis: int) -> Hook:
            def save(x: Tensor, hook: Any) -> None:
                self._parts[name].append(x.movedim(query_axis, 1)[:, columns].to(self.net.device))

            return name, save

        layers = range(self.net.n_layers)
        hooks = [saver(attention_hook(layer, "pattern"), 2) for layer in layers]
        hooks += [saver(f"{norm.path}.hook_scale", 1) for norm in self._norms]
        if self._may_be_edited:
            hooks += [saver(attention_hook(layer, "z"), 1) for layer in layers]
            hooks += [saver(block_hook(layer, "attn_out"), 1) for layer in layers]
        return hooks

    def _saved(self, name: str, index: int, columns: Sequence[int]) -> Float[Tensor, "row *rest"]:
        parts = [part[index] for part in self._parts[name]]
        width = parts[-1].shape[-1]  # an earlier chunk saw fewer keys
        whole = torch.cat([pad(part, (0, width - part.shape[-1])) for part in parts])
        return whole[[self._index[column] for column in columns]].float()

    def pattern(
        self, index: int, columns: Sequence[int], n_keys: int
    ) -> Float[Tensor, "layer head row key"]:
        """One sequence's attention from `columns` to its first `n_keys` tokens."""
        keys = self.stream.span(index, n_keys)
        layers = []
        for layer in range(self.net.n_layers):
            rows = self._saved(attention_hook(layer, "pattern"), index, columns)
            layers.append(rows[..., keys].transpose(0, 1))
        return torch.stack(layers)

    def rows(self, index: int, columns: Sequence[int], n_keys: int) -> Rows:
        pattern = self.pattern(index, columns, n_keys)
        # The cache holds what `hook_v` gave, for shared prefixes too, so it is not kept twice.
        values = [v[0].transpose(0, 1) for _, v in self.stream.row(index, n_keys).past]
        scales = {}
        for norm in self._norms:
            scales[norm] = self._saved(f"{norm.path}.hook_scale", index, columns)
        constant = torch.zeros(self.net.shape, dtype=torch.bool, device=pattern.device)
        if self._may_be_edited:
            so_far = [column for column in self._index if column <= max(columns)]
            at = [so_far.index(column) for column in columns]
            for layer, v in enumerate(values):
                z = self._saved(attention_hook(layer, "z"), index, so_far)
                output = self._saved(block_hook(layer, "attn_out"), index, so_far)
                seen = edits.Observed(pattern[layer], v.to(z.device), at, z, output)
                constant[layer] = edits.constant_heads(self.net, layer, seen)
        return Rows(self.net, pattern, values, scales, constant)
