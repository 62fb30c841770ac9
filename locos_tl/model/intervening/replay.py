"""Read a sequence's last tokens again and again under edits, and measure what each edit does.

The tokens before them are read once, variants run in batches, and a batch starts at its first
edited layer.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
from typing import Any

import torch
from einops import einsum
from jaxtyping import Bool, Float
from torch import Tensor

from locos_tl.model.intervening.readout import Readout
from locos_tl.model.running.cached_batch import CachedBatch
from locos_tl.model.view.hook_points import attention_hook, block_hook, joined, savers
from locos_tl.model.view.model_view import ModelView
from locos_tl.model.view.protocol import Hook, Tokens

_MAX_ROWS = 64

Site = tuple[str, int]  # a kind, which is a key of `sites_of`, and a layer
Activations = dict[Site, Float[Tensor, "pos *rest"]]


def sites_of(view: ModelView, layer: int) -> dict[str, str]:
    """The hook of each kind of site that a layer has: its input, then its parts in order."""
    sites = {"input": block_hook(layer, "resid_pre")}
    if layer in view.mixers:
        sites["mixer"] = f"{view.mixers[layer]}.hook_out"
    else:
        sites["z"] = attention_hook(layer, "z")
    return sites | dict(zip(("MLP", "experts"), view.mlp_hooks(layer), strict=False))


@dataclass(frozen=True)
class Edit:
    """Overwrite a site with `value`: at some `positions`, and for z in some `head`; or else all."""

    site: Site
    value: Float[Tensor, "pos *rest"]
    head: int | list[int] | None = None
    positions: Bool[Tensor, " pos"] | None = None

    def apply(self, x: Float[Tensor, "pos *rest"], chunk: range) -> None:
        span = slice(chunk.start, chunk.stop)
        value = self.value[span].to(x)
        at = slice(None) if self.positions is None else self.positions[span].to(x.device)
        if self.head is None:
            x[at] = value[at]
            return
        for head in [self.head] if isinstance(self.head, int) else self.head:
            x[:, head][at] = value[:, head][at]


class Replay:
    """`tokens` after a one-row `prefix`, and the `readout` that gives their metric."""

    def __init__(self, prefix: CachedBatch, tokens: Tokens, readout: Readout) -> None:
        self.prefix = prefix
        self.view = prefix.view
        self.tokens = tokens
        self.readout = readout
        self.columns = readout.columns

    def from_column(self, column: int) -> "Replay":
        """The same run, with the tokens before `column` read once and for all."""
        if not column:
            return self
        prefix = self.prefix.repeat(1)
        prefix.feed([self.tokens[:column]])
        return Replay(prefix, self.tokens[column:], self.readout.after(column))

    def _name(self, site: Site) -> str:
        kind, layer = site
        return sites_of(self.view, layer)[kind]

    def _names(self, kinds: Iterable[str]) -> dict[Site, str]:
        every = product(kinds, range(self.view.n_layers))
        return {site: self._name(site) for site in every if site[0] in sites_of(self.view, site[1])}

    def read(self, cached: CachedBatch, hooks: Any, **options: Any) -> Float[Tensor, "batch step"]:
        fed = [self.tokens] * len(cached.real)
        unembed = self.readout.needs_logits
        edit: Any = hooks or (lambda chunk: [])  # under a user's hook, that makes it one pass
        output = cached.feed(fed, self.columns, edit=edit, unembed=unembed, last=True, **options)
        return self.readout.measure(output)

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

    def record(
        self, kinds: Iterable[str], edits: Sequence[Edit] = (), layers: Sequence[int] = ()
    ) -> Activations:
        """The activations at sites of those kinds, before any edit of the site itself."""
        names = {x: name for x, name in self._names(kinds).items() if not layers or x[1] in layers}
        pieces: dict[str, list[Tensor]] = {}
        hooks = savers(names.values(), pieces, lambda x: x[0].clone())
        self.read(self.prefix.repeat(1), lambda chunk: hooks + self._editing([edits], chunk))
        seen = joined(pieces)
        return {site: seen[name] for site, name in names.items()}

    @cached_property
    def _unedited(self) -> tuple[Float[Tensor, " step"], dict[int, Tensor]]:
        cached = self.prefix.repeat(1)
        metric = self.read(cached, None, keep_residuals=range(1, self.view.n_layers + 1))
        return metric[0], cached.residuals

    @property
    def metric(self) -> Float[Tensor, " step"]:
        return self._unedited[0]

    def in_batches(self, variants: Sequence[Sequence[Edit]]) -> list[Sequence[Sequence[Edit]]]:
        """The variants, as many at a time as memory should hold."""
        view = self.view
        length = len(self.tokens)
        fit = min(view.cache_tokens // (self.prefix.width + length), view.batch_tokens // length)
        batching = self.prefix.batching
        size = batching.batch_size or max(1, min(_MAX_ROWS, fit))
        if not batching.share:
            size = 1
        return [variants[first : first + size] for first in range(0, len(variants), size)]

    def effects(self, variants: Sequence[Sequence[Edit]]) -> Float[Tensor, "variant step"]:
        """How each variant's edits change the metric, with all that follows them recomputed."""
        view = self.view
        changes = []
        for batch in self.in_batches(variants):
            layer = min((edit.site[1] for edits in batch for edit in edits), default=0)
            start = None
            if layer and view.wiring.shortcuts.skip_layers:
                start = (layer, self._unedited[1][layer].expand(len(batch), -1, -1))
            cached = self.prefix.repeat(len(batch))
            after = self.read(cached, lambda chunk, b=batch: self._editing(b, chunk), start=start)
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
        view = self.view
        if view.reads_whole:
            return self._direct_effects_by_freezing(change)
        layers = []
        final = self._unedited[1][view.n_layers][:, self.columns].to(z)

        def metric(residual: Tensor) -> Tensor:
            return self.readout.measure(view.normed(view.wiring.final_norm, residual))

        with view.hooks_set_aside(), view.inference():
            for layer in view.attention_layers:
                W_O = view.W_O(layer).to(z)
                out = view.attention_output(layer, z[layer])[None]
                extra = einsum(change[layer], W_O, "step head d, head d model -> head step model")
                moved = view.written(layer, out + extra) - view.written(layer, out)
                layers.append(metric(final + moved) - metric(final))
        return view.by_layer(layers)

    def _direct_effects_by_freezing(
        self, change: Float[Tensor, "layer step head d_head"]
    ) -> Float[Tensor, "layer head step"]:
        """A pass for each head, as a hook of the user's may lie on the way to the logits."""
        clean = self.record(["z", "mixer", "MLP", "experts"])
        variants = []
        for layer, head in self.view.heads:
            z = clean["z", layer].clone()
            z[self.columns] += change[layer].to(z)
            later = [site for site in clean if site[1] >= layer and site != ("z", layer)]
            variants.append([Edit(("z", layer), z, head), *(Edit(x, clean[x]) for x in later)])
        return self.view.by_layer(self.effects(variants).unflatten(0, (-1, self.view.n_heads)))

    def gradients(self) -> Float[Tensor, "layer pos head d_head"]:
        """The gradient of the metric, summed over steps, at every head's z."""
        return self.view.by_layer(self.gradients_at(["z"]).values())

    def gradients_at(
        self, kinds: Iterable[str], variants: Sequence[Sequence[Edit]] = ((),), skip: int = 0
    ) -> Activations:
        """The metric's gradient at sites of any kinds, summed over one batch of edited runs.

        The first `skip` tokens are edited too, but get no gradient.
        """
        view = self.view
        if skip and view.reads_whole:  # where no edit outlasts its pass
            return {site: x[skip:] for site, x in self.gradients_at(kinds, variants).items()}
        names = self._names(kinds)
        cached = self.prefix.repeat(len(variants))
        if skip:
            cached.feed([self.tokens[:skip]] * len(variants), edit=partial(self._editing, variants))
        rest = Replay(cached, self.tokens[skip:], self.readout.after(skip))

        with torch.inference_mode(False), torch.enable_grad():
            zeros = []
            for kind, _ in names:
                shape = (view.n_heads, view.d_head) if kind == "z" else (view.model.cfg.d_model,)
                zeros.append(torch.zeros(len(rest.tokens), *shape, device=view.device))

            def adder(zero: Tensor) -> Callable[..., Tensor]:
                return lambda x, hook: x + zero.to(x)

            def hooks(chunk: range) -> list[Hook]:
                edits = self._editing(variants, range(chunk.start + skip, chunk.stop + skip))
                parts = (zero.requires_grad_()[chunk.start : chunk.stop] for zero in zeros)
                return edits + list(zip(names.values(), map(adder, parts), strict=True))

            metric = rest.read(cached, hooks, gradients=True).sum()
            gradients = torch.autograd.grad(metric, zeros, materialize_grads=True)
        view.require_finite(torch.stack([x.sum() for x in gradients]), "gradients")
        return dict(zip(names, gradients, strict=True))
