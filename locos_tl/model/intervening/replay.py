"""`Replay`: read some sequences' last tokens again and again under edits, and measure each run.

The tokens before them are read once, variants run in batches, and a batch starts at its first
edited layer.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
from typing import Any, NamedTuple

import torch
from einops import einsum
from jaxtyping import Bool, Float
from torch import Tensor

from locos_tl.heads import Marks
from locos_tl.model import Hook, Tokens
from locos_tl.model.intervening.head_edits import overwritten
from locos_tl.model.running.batch import Batch, Batching, ChunkHooks, stacked
from locos_tl.model.running.cached_batch import CachedBatch
from locos_tl.model.running.decode import prefill
from locos_tl.model.view.hook_points import attention_hook, block_hook, joined, savers
from locos_tl.model.view.model_view import ModelView

_MAX_ROWS = 64

Site = tuple[str, int]  # a kind, which is a key of `sites_of`, and a layer
Activations = dict[Site, Float[Tensor, "pos *rest"]]


class Readout(NamedTuple):
    """How a pass is measured. `measure` gets the logits at `columns`, or else the final norm's
    output, which costs less.
    """

    columns: list[int]
    measure: Callable[[Float[Tensor, "batch column d_out"]], Float[Tensor, "batch step"]]
    needs_logits: bool = False

    def after(self, count: int) -> "Readout":
        """The same readout for a pass that leaves out the first `count` tokens."""
        return self._replace(columns=[column - count for column in self.columns])


def along(
    view: ModelView,
    columns: Sequence[int],
    directions: Float[Tensor, "step d_model"],
    bias: Float[Tensor, " step"] | None = None,
) -> Readout:
    """The readout of a difference of logits at each step, before any soft-cap."""

    def measure(normed: Float[Tensor, "*batch step d_model"]) -> Float[Tensor, "*batch step"]:
        scale = view.wiring.logit_scale
        difference = (normed * (directions.to(normed) * scale)).sum(-1)
        return difference if bias is None else difference + bias.to(difference) * scale

    return Readout(list(columns), measure)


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
    """A new `value` for a site: at some `positions`, and for z in some `head`; or else at all."""

    site: Site
    value: Float[Tensor, "pos *rest"]
    head: int | list[int] | None = None
    positions: Bool[Tensor, " pos"] | None = None

    def applied(self, x: Float[Tensor, "1 chunk *rest"], chunk: range) -> Tensor:
        span = slice(chunk.start, chunk.stop)
        tokens = None if self.positions is None else self.positions[None, span]
        heads = None
        if self.head is not None:
            heads = torch.zeros(1, x.shape[2], dtype=torch.bool)
            heads[0, self.head] = True
        return overwritten(x, self.value[None, span], tokens, heads)


Variants = Sequence[Sequence[Edit]]  # each is some edits that are made together


class Replay:
    """The `sequences` that follow the rows of a `prefix`, and the readout of each one's metric.

    `run` takes any hooks, and is all that edges need. The other methods are for a single
    sequence, and run variants of it as the rows of a batch.
    """

    def __init__(
        self, prefix: Batch, sequences: Sequence[Tokens], readouts: Sequence[Readout]
    ) -> None:
        self.prefix = prefix
        self.view = prefix.view
        self.sequences = sequences
        self.readouts = readouts
        self.columns = sorted({column for readout in readouts for column in readout.columns})
        self.length = max(map(len, sequences))

    def run(
        self, hooks: ChunkHooks, batch: Batch | None = None, **options: Any
    ) -> Float[Tensor, "batch step"]:
        """Each row's metric under those hooks. Several sequences each give one mean over steps.

        Args:
            batch: The copy of the prefix to read on in, such as one with a row for each variant.
            options: Those of `Batch.feed`.
        """
        batch = batch or self.prefix.repeat(1)
        fed = [*self.sequences] * (len(batch.per_row) // len(self.sequences))
        unembed = self.readouts[0].needs_logits
        output = batch.feed(fed, self.columns, edit=hooks, unembed=unembed, last=True, **options)
        if len(self.readouts) == 1:
            return self.readouts[0].measure(output)
        metrics = []
        for row, readout in zip(output, self.readouts, strict=True):
            own = [self.columns.index(column) for column in readout.columns]
            metrics.append(readout.measure(row[None, own]).mean(-1, keepdim=True))
        return torch.cat(metrics)

    def from_column(self, column: int, variants: Variants = ((),)) -> "Replay":
        """The same run, with the tokens before `column` read only once under each variant."""
        [tokens] = self.sequences
        prefix = self.prefix.repeat(len(variants))
        if column:
            edit = partial(self._editing, variants) if any(variants) else None
            prefix.feed([tokens[:column]] * len(variants), edit=edit)
        return Replay(prefix, [tokens[column:]], [self.readouts[0].after(column)])

    def _name(self, site: Site) -> str:
        kind, layer = site
        return sites_of(self.view, layer)[kind]

    def _names(self, kinds: Iterable[str]) -> dict[Site, str]:
        every = product(kinds, range(self.view.n_layers))
        return {site: self._name(site) for site in every if site[0] in sites_of(self.view, site[1])}

    def _editing(self, variants: Variants, chunk: range) -> list[Hook]:
        by_site = defaultdict(list)
        for row, edits in enumerate(variants):
            for edit in edits:
                by_site[edit.site].append((row, edit))

        def editor(edits: list[tuple[int, Edit]]) -> Callable[..., Tensor]:
            def overwrite(x: Tensor, hook: Any) -> Tensor:
                x = x.clone()
                for row, edit in edits:
                    x[row] = edit.applied(x[row, None], chunk)[0]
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
        self.run(lambda chunk: hooks + self._editing([edits], chunk))
        seen = joined(pieces)
        return {site: seen[name] for site, name in names.items()}

    @cached_property
    def _unedited(self) -> tuple[Float[Tensor, " step"], dict[int, Tensor]]:
        """The metric, and the input of every layer if the batch can keep those."""
        batch = self.prefix.repeat(1)
        metric = self.run(lambda chunk: [], batch, keep_residuals=range(1, self.view.n_layers + 1))
        return metric[0], batch.residuals if isinstance(batch, CachedBatch) else {}

    @property
    def metric(self) -> Float[Tensor, " step"]:
        return self._unedited[0]

    def in_batches(self, variants: Variants) -> list[Variants]:
        """The variants, as many at a time as memory should hold."""
        view = self.view
        length = self.length
        fit = min(view.cache_tokens // (self.prefix.width + length), view.batch_tokens // length)
        batching = self.prefix.batching
        size = batching.batch_size or max(1, min(_MAX_ROWS, fit))
        if not batching.share:
            size = 1
        return [variants[first : first + size] for first in range(0, len(variants), size)]

    def effects(self, variants: Variants) -> Float[Tensor, "variant step"]:
        """How each variant's edits change the metric, with all that follows them recomputed."""
        view = self.view
        changes = []
        for batch in self.in_batches(variants):
            layer = min((edit.site[1] for edits in batch for edit in edits), default=0)
            start = None
            if layer and view.wiring.shortcuts.skip_layers:
                start = (layer, self._unedited[1][layer].expand(len(batch), -1, -1))
            rows = self.prefix.repeat(len(batch))
            after = self.run(partial(self._editing, batch), rows, start=start)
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
        if view.reads_whole or view.has_users_edits:
            return self._direct_effects_by_freezing(change)
        layers = []
        final = self._unedited[1][view.n_layers][:, self.columns].to(z)

        def metric(residual: Tensor) -> Tensor:
            return self.readouts[0].measure(view.normed(view.wiring.final_norm, residual))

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
        """The direct effects from a pass for each head, as a user's hook may lie on the way to the
        logits.
        """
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
        self, kinds: Iterable[str], variants: Variants = ((),), skip: int = 0
    ) -> Activations:
        """The metric's gradient at sites of any kinds, summed over one batch of edited runs.

        The first `skip` tokens are edited too, but get no gradient.
        """
        view = self.view
        if skip and view.reads_whole:  # where no edit outlasts its pass
            return {site: x[skip:] for site, x in self.gradients_at(kinds, variants).items()}
        names = self._names(kinds)
        rest = self.from_column(skip, variants)

        with torch.inference_mode(False), torch.enable_grad():
            zeros = []
            for kind, _ in names:
                shape = (view.n_heads, view.d_head) if kind == "z" else (view.model.cfg.d_model,)
                zeros.append(torch.zeros(rest.length, *shape, device=view.device))

            def adder(zero: Tensor) -> Callable[..., Tensor]:
                return lambda x, hook: x + zero.to(x)

            def hooks(chunk: range) -> list[Hook]:
                edits = self._editing(variants, range(chunk.start + skip, chunk.stop + skip))
                parts = (zero.requires_grad_()[chunk.start : chunk.stop] for zero in zeros)
                return edits + list(zip(names.values(), map(adder, parts), strict=True))

            metric = rest.run(hooks, rest.prefix, gradients=True).sum()
            gradients = torch.autograd.grad(metric, zeros, materialize_grads=True)
        view.require_finite(torch.stack([x.sum() for x in gradients]), "gradients")
        return dict(zip(names, gradients, strict=True))


class Twins(NamedTuple):
    """A clean sequence, its corrupted twin, and how either is measured."""

    clean: Tokens
    corrupted: Tokens
    readout: Readout
    marks: Marks


class TwinReplays(NamedTuple):
    """The clean runs and the corrupted ones, after one prefix."""

    clean: Replay
    corrupted: Replay


def replays(view: ModelView, batching: Batching, twins: Sequence[Twins], start: int) -> TwinReplays:
    """Both runs from the position `start` on, before which the twins must be the same."""
    prefix = stacked(
        prefill(view, batching, [x.clean[:start] for x in twins], [x.marks for x in twins])
    )
    readouts = [x.readout.after(start) for x in twins]
    return TwinReplays(
        Replay(prefix, [x.clean[start:] for x in twins], readouts),
        Replay(prefix, [x.corrupted[start:] for x in twins], readouts),
    )
