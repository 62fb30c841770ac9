"""The edges into one head: what an earlier head adds to its query, its keys and its values."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from einops import einsum
from jaxtyping import Bool, Float
from torch import Tensor

from locos_tl.heads import Head
from locos_tl.maths.contribution import phi
from locos_tl.model.intervening.replay import Replay
from locos_tl.model.running.cached_batch import Batching, CachedBatch
from locos_tl.model.view.hook_points import attention_hook, block_hook
from locos_tl.model.view.model_view import ModelView
from locos_tl.model.view.protocol import Hook

PATHS = ("q", "k", "v")

Residual = Float[Tensor, "1 pos d_model"]
Change = Callable[[Tensor], Tensor]


class _LayerDone(Exception):
    """Ends a pass once the receiver has attended."""


class Receiver:
    """One head on one sequence. Its `write` is its φ from some keys, averaged over some steps."""

    def __init__(
        self,
        view: ModelView,
        head: Head,
        tokens: list[int],
        positions: Sequence[int],
        keys: Bool[Tensor, " key"],
        directions: Float[Tensor, "step d_model"],
    ) -> None:
        self.view = view
        self.head = head
        self.tokens = tokens
        self.positions = list(positions)
        self.keys = keys
        self.directions = directions
        whole = Replay(CachedBatch.empty(view, Batching()), tokens, self.positions, directions)
        recorded = whole.record(["input", "z"])
        self._input = recorded["input", head.layer][None]
        self._senders = [layer for layer in view.attention_layers if layer < head.layer]
        self._z = {layer: recorded["z", layer].float() for layer in self._senders}

    def estimates(self) -> Float[Tensor, "layer head path"]:
        """To first order, what the write loses without each earlier head, on each path."""
        view = self.view
        result = torch.zeros(*view.shape, len(PATHS))
        with torch.inference_mode(False), torch.enable_grad():
            x = self._input.clone().requires_grad_()
            write, seen = self._run(x, dict.fromkeys(PATHS, torch.clone), gradients=True)
            for index, path in enumerate(PATHS):
                [at_hook] = torch.autograd.grad(write, seen[path], retain_graph=True)
                [at_input] = torch.autograd.grad(seen[path], x, at_hook, retain_graph=True)
                for layer in self._senders:
                    result[layer, :, index] = self._by_head(layer, at_input).cpu()
        view.require_finite(result, "gradients")
        return result

    def _by_head(self, layer: int, gradient: Residual) -> Float[Tensor, " head"]:
        z = self._z[layer].clone().requires_grad_()
        with self.view.hooks_set_aside():
            written = self.view.written(layer, self.view.attention_output(layer, z)[None])
        [at_z] = torch.autograd.grad(written, z, gradient.to(written))
        return einsum(at_z, z.detach(), "pos head d, pos head d -> head")

    def patched(self, sender: Head, path: str) -> float:
        """The same for one edge, exactly: only that path sees the input without the sender."""
        view = self.view
        z = self._z[sender.layer]
        without = z.clone()
        without[:, sender.head] = 0
        with view.hooks_set_aside(), view.inference():
            before = view.written(sender.layer, view.attention_output(sender.layer, z)[None])
            after = view.written(sender.layer, view.attention_output(sender.layer, without)[None])
        _, seen = self._run(self._input + (after - before).to(self._input), {})
        write, _ = self._run(self._input, {})
        patched, _ = self._run(self._input, {path: lambda _: seen[path]})
        return float(write - patched)

    def _run(
        self, x: Residual, changes: dict[str, Change], gradients: bool = False
    ) -> tuple[Float[Tensor, ""], dict[str, Tensor]]:
        """The receiver's layer on the input x: the write, and what its hook points held."""
        view = self.view
        layer, head = self.head
        seen = {}

        def keeper(name: str) -> Hook:
            def keep(activation: Tensor, hook: Any) -> Tensor:
                seen[name] = changes[name](activation) if name in changes else activation
                return seen[name]

            return attention_hook(layer, name), keep

        def stop(z: Tensor, hook: Any) -> None:
            raise _LayerDone

        names = [*PATHS, "pattern", "q_gate"] if view.is_gated else [*PATHS, "pattern"]
        hooks = [(block_hook(layer, "resid_pre"), lambda _, hook: x.clone()), *map(keeper, names)]
        hooks.append((attention_hook(layer, "z"), stop))
        start = (layer, x) if layer and view.wiring.shortcuts.skip_layers else None
        cached = CachedBatch.empty(view, Batching(chunk_size=len(self.tokens), fuse=False))
        with suppress(_LayerDone):
            cached.feed([self.tokens], edit=lambda _: hooks, start=start, gradients=gradients)
        gate = None
        if view.is_gated:
            gate = seen["q_gate"][0, self.positions].sigmoid().unflatten(-1, (view.n_heads, -1))
        v = seen["v"][0]
        u = self.directions.to(v.device, copy=True)
        values = phi(seen["pattern"][0][:, self.positions], v, view.W_O(layer), u, gate=gate)
        return values[head][:, self.keys.to(v.device, copy=True)].sum(-1).mean(), seen
