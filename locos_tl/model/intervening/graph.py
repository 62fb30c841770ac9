"""A model as a graph: who writes into the residual stream, and who reads it.

The *senders* are the embedding, each head and each MLP. The *receivers* are each head's query, each
KV group's keys and values, each MLP, and the logits. Every receiver has a copy of the stream of its
own, taken before its norm, and an *edge* is one sender's write in one receiver's copy. A hybrid's
mixer is a sender and a receiver, as an MLP is.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from einops import einsum
from jaxtyping import Bool, Float, Int
from torch import Tensor

from locos_tl.heads import Node
from locos_tl.model import Hook
from locos_tl.model.view import internals
from locos_tl.model.view.hook_points import block_hook
from locos_tl.model.view.model_view import ModelView
from locos_tl.model.view.wiring import Norm

EMBEDDING = block_hook(0, "resid_pre")

# By hook name. A row is one position of one sequence.
Seen = Mapping[str, Float[Tensor, "row *rest"]]


class Senders(NamedTuple):
    """The embedding, an MLP, a mixer, or a layer's heads."""

    layer: int
    hooks: list[str]  # for heads, their z; or else the outputs that add up to the write
    numbers: range  # among all senders
    are_heads: bool = False


class Receivers(NamedTuple):
    """The logits, an MLP, a mixer, or a layer's queries, keys or values."""

    layer: int
    input: str  # "q", "k" or "v" for attention, and else ""
    hooks: list[str]  # where they take in what they have read
    stream: str  # the hook of the residual stream that they read
    norm: Norm | None  # on the way
    numbers: range  # among all receivers
    n_senders: int  # those that come before them


@dataclass(frozen=True)
class Graph:
    """A model's senders and receivers, from `checked_graph`. An edge is a cell in their table."""

    senders: list[Senders]
    receivers: list[Receivers]
    sender_nodes: list[Node]
    receiver_nodes: list[tuple[Node, str]]  # each with its input

    @cached_property
    def edges(self) -> Bool[Tensor, "receiver sender"]:
        """A receiver × sender mask that is true where there is an edge."""
        exists = torch.zeros(len(self.receiver_nodes), len(self.sender_nodes), dtype=torch.bool)
        for group in self.receivers:
            exists[list(group.numbers), : group.n_senders] = True
        return exists

    @cached_property
    def nodes(self) -> dict[str, Node]:
        """Every node, under its name in lower case."""
        every = [*self.sender_nodes, *(node for node, _ in self.receiver_nodes)]
        return {str(node).lower(): node for node in every}

    @cached_property
    def inputs_of(self) -> dict[Node, dict[str, int]]:
        """For each node, the number of the receiver at each of its inputs. A head's keys and
        values may be those of its KV group.
        """
        inputs: dict[Node, dict[str, int]] = {node: {} for node in self.nodes.values()}
        for number, (node, path) in enumerate(self.receiver_nodes):
            inputs[node][path] = number
        sizes = Counter((node.kind, node.layer) for node in inputs)
        for node in self.sender_nodes:
            if node.kind == "head" and (n_groups := sizes["KV", node.layer]):
                group = node.index * n_groups // sizes["head", node.layer]
                inputs[node] |= inputs[Node("KV", node.layer, group)]
        return inputs

    def receivers_of(self, node: Node) -> list[Receivers]:
        """The groups of receivers that hold a node's inputs."""
        own = self.inputs_of[node].values()
        return [group for group in self.receivers if any(x in group.numbers for x in own)]

    def mask_of(self, edges: Int[Tensor, "edge 2"]) -> Bool[Tensor, "receiver sender"]:
        """The mask of some edges, each a receiver's number and a sender's."""
        mask = torch.zeros(self.edges.shape, dtype=torch.bool)
        mask[edges[:, 0], edges[:, 1]] = True
        return mask

    @property
    def input_hooks(self) -> list[str]:
        return [name for group in self.receivers for name in group.hooks]

    @property
    def write_hooks(self) -> list[str]:
        return [name for group in self.senders for name in group.hooks]

    @property
    def stream_hooks(self) -> list[str]:
        return [group.stream for group in self.receivers]


def through_norm(
    view: ModelView,
    norm: Norm | None,
    x: Float[Tensor, "*row d_model"],
    scale_of: Float[Tensor, "*row d_model"] | None = None,
) -> Float[Tensor, "*row d_model"]:
    """A norm without its bias, which cancels in a difference. With a given scale it is linear."""
    if norm is None:
        return x

    def centred(y: Tensor) -> Tensor:
        return y - y.mean(-1, keepdim=True) if norm.centres else y

    x = centred(x)
    reference = x if scale_of is None else centred(scale_of)
    variance = reference.square().mean(-1, keepdim=True)
    return x * (variance + view.model.cfg.eps).rsqrt() * view.gain(norm).to(x)


def writes(
    view: ModelView, senders: Senders, seen: Seen, which: Int[Tensor, " sender"] | None = None
) -> Float[Tensor, "sender row d_model"]:
    """What each of these senders adds to the residual stream, or only `which` of them."""
    if senders.are_heads:
        z = seen[senders.hooks[0]]
        return head_writes(view, senders.layer, z, z, which)
    is_scaled = senders.hooks[0].endswith(("hook_resid_pre", "hook_mlp_out"))
    total = torch.stack([seen[name] for name in senders.hooks]).sum(0, keepdim=True)
    return total if is_scaled else total * view.wiring.write_scale


def change_of(
    view: ModelView,
    senders: Senders,
    now: Seen,
    before: Seen,
    which: Int[Tensor, " sender"] | None = None,
) -> Float[Tensor, "sender row d_model"]:
    """Those senders' writes in one run, less their writes in another."""
    if senders.are_heads and view.wiring.attention_norms[senders.layer]:  # which is not linear
        return writes(view, senders, now, which) - writes(view, senders, before, which)
    return writes(view, senders, {x: now[x] - before[x] for x in senders.hooks}, which)


def head_writes(
    view: ModelView,
    layer: int,
    z: Float[Tensor, "row head d_head"],
    scale_of: Float[Tensor, "row head d_head"],
    which: Int[Tensor, " sender"] | None = None,
) -> Float[Tensor, "sender row d_model"]:
    """What each head adds to the residual stream. A norm after attention divides all heads by one
    scale, here that of the z `scale_of`. Each head then takes an equal share of the bias b_O too,
    so that the writes add up to the layer's.
    """
    heads: Any = slice(None) if which is None else which
    W_O = view.W_O(layer)[heads].to(z)
    output = einsum(z[:, heads], W_O, "row head d, head d model -> head row model")
    if norm := view.wiring.attention_norms[layer]:
        bias = view.attention_output(layer, torch.zeros_like(z[:1]))
        whole = view.attention_output(layer, scale_of)
        output = through_norm(view, norm, output + bias / view.n_heads, whole)
    return output * view.wiring.write_scale


def taken_in(
    view: ModelView,
    receivers: Receivers,
    normed: Float[Tensor, "receiver row d_model"],
    which: Int[Tensor, " receiver"] | None = None,
) -> Float[Tensor, "receiver row width"]:
    """The receivers' input, without any bias, from their normed copies of the stream."""
    if not receivers.input:
        return normed
    attention = view.model.blocks[receivers.layer].attn
    count = len(receivers.numbers)
    if receivers.input == "q" and view.is_gated:  # a head's query and its gate
        weights = attention.q.weight.detach().unflatten(0, (count, -1)).mT
    else:
        weights = getattr(attention, f"W_{receivers.input.upper()}").detach()
        weights = weights[:: len(weights) // count]  # a group's may be there for each of its heads
    return normed @ (weights if which is None else weights[which]).to(normed)


def by_receiver(
    receivers: Receivers, x: Float[Tensor, "row *rest"]
) -> Float[Tensor, "receiver row width"]:
    """The activation at one of the receivers' hooks, with an axis for the receivers."""
    return x.reshape(len(x), len(receivers.numbers), -1).transpose(0, 1)


@contextmanager
def at_inputs(view: ModelView, hooks: Iterable[Hook]) -> Iterator[None]:
    """Hooks that run before the user's own. An MLP with no `hook_in` is hooked as a module."""

    def before(function: Any, module: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        edited = function(inputs[0], hook=None)
        return inputs if edited is None else (edited, *inputs[1:])

    with ExitStack() as stack:
        for name, function in hooks:
            if name in view.hooks:
                stack.enter_context(view.hooks.attached([(name, function)], first=True))
            else:
                module = view.module(name.removesuffix(".hook_in"))
                stack.enter_context(internals.before_module(module, partial(before, function)))
        yield
