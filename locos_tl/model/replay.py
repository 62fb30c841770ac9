"""Read a sequence's last tokens again and again under edits, and measure what each edit does.

The tokens before them are read once, variants run in batches, and a batch starts at its first
edited layer.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

import torch
from einops import einsum
from jaxtyping import Bool, Float
from torch import Tensor

from locos_tl.errors import warn
from locos_tl.model.hooks import attention_hook, block_hook
from locos_tl.model.network import Network
from locos_tl.model.protocol import Hook
from locos_tl.model.stream import Stream, Tokens

_MAX_ROWS = 64

Site = tuple[str, int]  # a kind, which is a key of `sites_of`, and a layer
Activations = dict[Site, Float[Tensor, "pos *rest"]]


def sites_of(net: Network, layer: int) -> dict[str, str]:
    """The hook of each kind of site that a layer has: its input, then its parts in order."""
    sites = {"input": block_hook(layer, "resid_pre")}
    if layer in net.mixers:
        sites["mixer"] = f"{net.mixers[layer]}.hook_out"
    else:
        sites["z"] = attention_hook(layer, "z")
    return sites | dict(zip(("MLP", "experts"), net.mlp_hooks(layer), strict=False))


@dataclass(frozen=True)
class Edit:
    """Overwrite a site with `value`: at some `positions`, and for z in one `head`; or else all."""

    site: Site
    value: Float[Tensor, "pos *rest"]
    head: int | None = None
    positions: Bool[Tensor, " pos"] | None = None

    def apply(self, x: Float[Tensor, "pos *rest"], chunk: range) -> None:
        span = slice(chunk.start, chunk.stop)
        value = self.value[span].to(x)
        if self.head is not None:
            x = x[:, self.head]
            value = value[:, self.head]
        at = slice(None) if self.positions is None else self.positions[span].to(x.device)
        x[at] = value[at]


class Replay:
    """`tokens` after a one-row `prefix`. The metric at each of `columns` is the final norm's
    output along that step's direction: a difference of logits, less biases and any soft-cap."""

    def __init__(
        self,
        prefix: Stream,
        tokens: Tokens,
        columns: Sequence[int],
        directions: Float[Tensor, "step d_model"],
    ) -> None:
        self.prefix = prefix
        self.net = prefix.net
        self.tokens = tokens
        self.columns = list(columns)
        self.directions = directions

    def from_column(self, column: int) -> "Replay":
        """The same run, with the tokens before `column` read once and for all."""
        prefix = self.prefix.repeat(1)
        prefix.feed([self.tokens[:column]])
        columns = [c - column for c in self.columns]
        return Replay(prefix, self.tokens[column:], columns, self.directions)

    def _name(self, site: Site) -> str:
        kind, layer = site
        return sites_of(self.net, layer)[kind]

    def _along_directions(
        self, normed: Float[Tensor, "*batch step d_model"]
    ) -> Float[Tensor, "*batch step"]:
        directions = self.directions.to(normed) * self.net.wiring.logit_scale
        return (normed * directions).sum(-1)

    def _read(self, stream: Stream, hooks: Any, **options: Any) -> Float[Tensor, "batch step"]:
        fed = [self.tokens] * len(stream.real)
        normed = stream.feed(fed, self.columns, edit=hooks, unembed=False, last=True, **options)
        return self._along_directions(normed)

    def _editing(self, variants: Sequence[Sequence[Edit]], chunk: range) -> list[Hook]:
        by_site = defaultdict(list)
        for row, edits in enumerate(variants):
            for edit in edits:
                by_site[edit.site].append((row, edit))

        def editor(edits: list[tuple[int, Edit]]) -> Callable[..., Tensor]:
            def overwrite(x: Tensor, hook: Any) -> Tensor:
                x = x.clone()
                for row, edit in edits:
                    edit.apply(x[row], chunk)
                return x

            return overwrite

        return [(self._name(site), editor(edits)) for site, edits in by_site.items()]

    def record(self, kinds: Iterable[str], edits: Sequence[Edit] = ()) -> Activations:
        """Those sites of every layer that has them, before any edit of the site itself."""
        parts: dict[Site, list[Tensor]] = {}
        for kind, layer in product(kinds, range(self.net.n_layers)):
            if kind in sites_of(self.net, layer):
                parts[kind, layer] = []

        def saver(kept: list[Tensor]) -> Callable[..., None]:
            return lambda x, hook: kept.append(x[0].clone())

        savers = [(self._name(site), saver(kept)) for site, kept in parts.items()]
        self._read(self.prefix.repeat(1), lambda chunk: savers + self._editing([edits], chunk))
        return {site: torch.cat(kept) for site, kept in parts.items()}

    @cached_property
    def _unedited(self) -> tuple[Float[Tensor, " step"], dict[int, Tensor]]:
        stream = self.prefix.repeat(1)
        metric = self._read(stream, None, keep_residuals=range(1, self.net.n_layers + 1))
        return metric[0], stream.residuals

    @property
    def metric(self) -> Float[Tensor, " step"]:
        return self._unedited[0]

    def effects(self, variants: Sequence[Sequence[Edit]]) -> Float[Tensor, "variant step"]:
        """How each variant's edits change the metric, with all that follows them recomputed."""
        net = self.net
        length = len(self.tokens)
        fit = min(net.cache_tokens // (self.prefix.width + length), net.batch_tokens // length)
        batching = self.prefix.batching
        size = batching.batch_size or max(1, min(_MAX_ROWS, fit))
        if not batching.share:
            size = 1
        changes = []
        for first in range(0, len(variants), size):
            batch = variants[first : first + size]
            layer = min(edit.site[1] for edits in batch for edit in edits)
            start = None
            if layer and net.wiring.shortcuts.skip_layers:
                start = (layer, self._unedited[1][layer].expand(len(batch), -1, -1))
            stream = self.prefix.repeat(len(batch))
            after = self._read(stream, lambda chunk, b=batch: self._editing(b, chunk), start=start)
            changes.append(after - self.metric)
        return torch.cat(changes)

    def direct_effects(
        self,
        z: Float[Tensor, "layer step head d_head"],
        change: Float[Tensor, "layer step head d_head"],
    ) -> Float[Tensor, "layer head step"]:
        """How a change to each head's z changes the metric, with every later head and MLP frozen.

        The norms on the way are recomputed, as they are for a head that nothing follows.
        """
        net = self.net
        if net.reads_whole:
            return self._direct_effects_by_freezing(change)
        layers = []
        final = self._unedited[1][net.n_layers][:, self.columns].to(z)

        def metric(residual: Tensor) -> Tensor:
            return self._along_directions(net.normed(net.wiring.final_norm, residual))

        with net.hooks_set_aside(), net.inference():
            for layer in net.attention_layers:
                W_O = net.W_O(layer).to(z)
                out = net.attention_output(layer, z[layer])[None]
                extra = einsum(change[layer], W_O, "step head d, head d model -> head step model")
                moved = net.written(layer, out + extra) - net.written(layer, out)
                layers.append(metric(final + moved) - metric(final))
        return net.by_layer(layers)

    def _direct_effects_by_freezing(
        self, change: Float[Tensor, "layer step head d_head"]
    ) -> Float[Tensor, "layer head step"]:
        """A pass for each head, as a hook of the user's may lie on the way to the logits."""
        clean = self.record(["z", "mixer", "MLP", "experts"])
        variants = []
        for layer, head in self.net.heads:
            z = clean["z", layer].clone()
            z[self.columns] += change[layer].to(z)
            later = [site for site in clean if site[1] >= layer and site != ("z", layer)]
            variants.append([Edit(("z", layer), z, head), *(Edit(x, clean[x]) for x in later)])
        return self.net.by_layer(self.effects(variants).unflatten(0, (-1, self.net.n_heads)))

    def gradients(self) -> Float[Tensor, "layer pos head d_head"]:
        """The gradient of the metric, summed over steps, at every head's z. One backward pass."""
        net = self.net
        with torch.inference_mode(False), torch.enable_grad():
            shape = (len(self.tokens), net.n_heads, net.d_head)
            zeros = [torch.zeros(shape, device=net.device) for _ in net.attention_layers]

            def adder(zero: Tensor) -> Callable[..., Tensor]:
                return lambda z, hook: z + zero.to(z)

            def hooks(chunk: range) -> list[Hook]:
                parts = (zero.requires_grad_()[chunk.start : chunk.stop] for zero in zeros)
                names = [attention_hook(layer, "z") for layer in net.attention_layers]
                return list(zip(names, map(adder, parts), strict=True))

            metric = self._read(self.prefix.repeat(1), hooks, gradients=True).sum()
            result = net.by_layer(torch.autograd.grad(metric, zeros, materialize_grads=True))
        net.require_finite(result, "gradients")
        return result


def warn_if_coarse(net: Network) -> None:
    if net.dtype.itemsize < 4:
        warn(
            f"An exact effect is a difference of two passes, and {net.dtype} rounds each by about "
            "1%: small effects are noise. Load the model in float32 to resolve them."
        )
