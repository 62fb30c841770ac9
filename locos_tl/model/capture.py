"""Record a few attention rows of a pass, and turn them into φ."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import pad

from locos_tl.errors import InputError, ModelError
from locos_tl.maths.contribution import head_output, phi, through_norm, weighted_values
from locos_tl.model.check import connect, tolerance
from locos_tl.model.network import Hook, Network, Norm, attention_hook
from locos_tl.model.stream import Stream, Tokens, require_finite


@dataclass(frozen=True)
class Rows:
    """Some query positions of one sequence, with all that φ needs."""

    net: Network
    pattern: Float[Tensor, "layer head row key"]
    values: list[Float[Tensor, "key kv_head d_head"]]
    scales: dict[Norm, Float[Tensor, "row 1"]]
    constant: Bool[Tensor, "layer head"]  # heads whose output a hook has replaced

    def phi(
        self, targets: Int[Tensor, " row"], *, in_logits: bool = False
    ) -> Float[Tensor, "layer head row key"]:
        """φ toward one token a row: by its raw unembedding, or through the norms."""
        net = self.net

        def before(norm: Norm | None, u: Tensor) -> Tensor:
            if norm is None or not in_logits:
                return u
            return through_norm(u, net.gain(norm).to(u), self.scales[norm].to(u), norm.centres)

        u = before(net.wiring.final_norm, net.unembedding(targets))
        return self.toward([before(norm, u) for norm in net.wiring.attention_norms])

    def toward(
        self, directions: Sequence[Float[Tensor, "row d_model"]]
    ) -> Float[Tensor, "layer head row key"]:
        """φ along each layer's own directions in the residual stream."""
        return self._by_layer(
            lambda i, a, v: phi(a, v, self.net.W_O(i), directions[i].to(v.device))
        )

    def along(
        self, readouts: Float[Tensor, "layer head row d_head"]
    ) -> Float[Tensor, "layer head row key"]:
        """φ along directions in each head's own output space."""
        return self._by_layer(lambda i, a, v: weighted_values(a, v, readouts[i].to(v.device)))

    def output_from(self, keys: Bool[Tensor, " key"]) -> Float[Tensor, "layer row head d_head"]:
        """The part of each head's z that comes from some keys."""
        parts = self._by_layer(lambda _, a, v: head_output(a * keys.to(a), v).transpose(0, 1))
        return parts.transpose(1, 2)

    def _by_layer(
        self, f: Callable[[int, Tensor, Tensor], Tensor]
    ) -> Float[Tensor, "layer head *rest"]:
        result = torch.stack(
            [
                f(i, self.pattern[i].to(v.device), v).to(self.pattern)
                for i, v in enumerate(self.values)
            ]
        )
        result[self.constant] = 0  # a constant comes from no position
        require_finite(self.net, result, "attention or values")
        return result


class Recording:
    """Feeds a stream, keeping the attention rows at `columns` and the logits at `logits_at`."""

    def __init__(
        self,
        stream: Stream,
        sequences: Sequence[Tokens],
        columns: Sequence[int],
        logits_at: Sequence[int] = (),
    ) -> None:
        net = self.net = stream.net
        self.stream, self._index = stream, {column: i for i, column in enumerate(columns)}
        self._norms = [n for n in (*net.wiring.attention_norms, net.wiring.final_norm) if n]
        self._edited = [
            layer
            for layer in range(net.n_layers)
            if net.points[attention_hook(layer, "z")].fwd_hooks
        ]
        self._parts: dict[str, list[Tensor]] = defaultdict(list)
        self.logits = stream.feed(sequences, logits_at, observe=self._hooks)

    def _hooks(self, chunk: range) -> list[Hook]:
        columns = [column - chunk.start for column in self._index if column in chunk]

        def saver(name: str, axis: int) -> Callable[..., None]:
            def save(x: Tensor, hook: Any) -> None:
                self._parts[name].append(x.movedim(axis, 1)[:, columns].to(self.net.device))

            return save

        axes = {attention_hook(layer, "pattern"): 2 for layer in range(self.net.n_layers)}
        axes |= {attention_hook(layer, "z"): 1 for layer in self._edited}
        axes |= {f"{norm.path}.hook_scale": 1 for norm in self._norms}
        return [(name, saver(name, axis)) for name, axis in axes.items() if columns]

    def _saved(self, name: str, index: int, columns: Sequence[int]) -> Float[Tensor, "row *rest"]:
        parts = [part[index] for part in self._parts[name]]
        if len(parts) > 1:  # an earlier chunk saw fewer keys
            parts = [torch.cat([pad(p, (0, parts[-1].shape[-1] - p.shape[-1])) for p in parts])]
        return parts[0][[self._index[column] for column in columns]].float()

    def pattern(
        self, index: int, columns: Sequence[int], n_keys: int
    ) -> Float[Tensor, "layer head row key"]:
        """One sequence's attention from `columns` to its first `n_keys` tokens."""
        keys = self.stream.span(index, n_keys)
        names = (attention_hook(layer, "pattern") for layer in range(self.net.n_layers))
        return torch.stack(
            [self._saved(n, index, columns)[..., keys].transpose(0, 1) for n in names]
        )

    def rows(self, index: int, columns: Sequence[int], n_keys: int) -> Rows:
        pattern = self.pattern(index, columns, n_keys)
        # The cache holds what `hook_v` gave, for shared prefixes too, so it is not kept twice.
        values = [v[0].transpose(0, 1) for _, v in self.stream.row(index, n_keys).past]
        constant = torch.zeros(pattern.shape[:2], dtype=torch.bool, device=pattern.device)
        for layer in self._edited:
            name = attention_hook(layer, "z")
            rebuilt = head_output(pattern[layer], values[layer].to(pattern.device))
            everywhere = self._saved(name, index, [c for c in self._index if c <= max(columns)])
            z = self._saved(name, index, columns)
            constant[layer] = _constant_heads(self.net, layer, rebuilt, z, everywhere)
        scales = {n: self._saved(f"{n.path}.hook_scale", index, columns) for n in self._norms}
        return Rows(self.net, pattern, values, scales, constant)


def _constant_heads(
    net: Network,
    layer: int,
    rebuilt: Float[Tensor, "row head d_head"],
    z: Float[Tensor, "row head d_head"],
    everywhere: Float[Tensor, "pos head d_head"],
) -> Bool[Tensor, " head"]:
    """The heads whose output was replaced by a constant. Any other edit has no φ."""
    edited = (z - rebuilt).norm(dim=(0, 2)) > tolerance(net) * rebuilt.norm(dim=(0, 2))
    constant = (everywhere == everywhere[0]).all(-1).all(0)
    if (unexplained := (edited & ~constant).nonzero()).numel():
        raise ModelError(
            f"A hook edits hook_z of L{layer}H{int(unexplained[0])}, so that head's write no "
            "longer splits by position: edit hook_v or hook_pattern instead, or remove the hook."
        )
    return edited


def phi_from_cache(
    model: Any,
    cache: Mapping[str, Tensor],
    tokens: int | Sequence[int] | Tensor,
    *,
    positions: int | Sequence[int] | None = None,
) -> Float[Tensor, "*batch layer head step key"]:
    """φ from a cache that you made with `model.run_with_cache`.

    Args:
        cache: Must hold `hook_pattern` and `hook_v` of every layer. The result has a batch
            dimension if the cache has one.
        tokens: The token to write toward at each step: an id, one id a step, or batch × step.
        positions: The query position of each step; by default the last ones. The step that
            predicts a token is at the position before that token.
    """
    net = connect(model)
    targets = torch.atleast_1d(torch.as_tensor(tokens)) if not isinstance(tokens, str) else None
    n_vocab = model.unembed.W_U.shape[1]
    if (
        targets is None
        or targets.is_floating_point()
        or not ((targets >= 0) & (targets < n_vocab)).all()
    ):
        raise InputError(
            f"tokens must be ids below {n_vocab}, such as model.to_single_token(' a')."
        )
    n_steps = targets.shape[-1]
    rows = torch.atleast_1d(torch.as_tensor(range(-n_steps, 0) if positions is None else positions))
    if rows.shape != (n_steps,):
        raise InputError(f"Got {rows.numel()} positions for {n_steps} tokens: give one for each.")
    u, layers = net.unembedding(targets), []
    for layer in range(net.n_layers):
        pattern, v = (_cached(net, cache, attention_hook(layer, name)) for name in ("pattern", "v"))
        n_queries, n_keys = pattern.shape[-2:]
        if pattern.shape[-3] != net.n_heads or v.shape[-3:] != (n_keys, net.n_kv_heads, net.d_head):
            raise InputError(
                "The cache's patterns and values do not fit this model or each other: make it "
                "with this model in one pass, with no pos_slice and no KV cache."
            )
        if not ((-n_queries <= rows) & (rows < n_queries)).all():
            raise InputError(f"Positions {rows.tolist()} do not all lie in {n_queries} tokens.")
        if targets.shape[:-1] not in ((), (1,), pattern.shape[:-3]):
            raise InputError(f"tokens has shape {tuple(targets.shape)}, which is not batch × step.")
        pattern, W_O = pattern[..., rows, :], net.W_O(layer).to(v.device)
        layers.append(phi(pattern, v, W_O, u.to(v.device)).to(u.device))
    result = torch.stack(layers, dim=-4)
    require_finite(net, result, "attention or values")
    return result


def _cached(net: Network, cache: Mapping[str, Tensor], name: str) -> Tensor:
    held = cache.keys()
    for key in (name, net.points[name].name):  # the bridge may file it under its canonical name
        if key in held:
            return cache[key]
    raise InputError(f"The cache has no {name}: let names_filter keep hook_pattern and hook_v.")
