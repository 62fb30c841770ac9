"""The sequences that steering decodes side by side, with the usual cache or the small one."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from locos_tl.heads import Head
from locos_tl.model.intervene import Replacement
from locos_tl.model.network import Network
from locos_tl.model.prefill import prefill
from locos_tl.model.recording import Recording, recording_of
from locos_tl.model.stream import Batching, Stream, Tokens

_ROOM = 256  # tokens that are decoded before the cache is copied to a larger one

Masks = Mapping[int, Bool[Tensor, "layer head"]]  # the heads to boost, for some lanes
Boosts = dict[int, Float[Tensor, " d_vocab"]]
Step = tuple[Float[Tensor, "lane d_vocab"], Boosts]


class Start(NamedTuple):
    """How a lane begins: after one of the prompts, with some heads' queries zeroed from then on."""

    prompt: int
    silenced: Sequence[Head] = ()


class Lanes(Protocol):
    def step(self, tokens: Sequence[int], masks: Masks, keys: Int[Tensor, " position"]) -> Step:
        """Read a token a lane. Returns the logits, and what the masks' heads add from `keys`."""

    def drop(self, finished: Collection[int]) -> list[int]:
        """Returns where each lane that is left was before."""


def open_lanes(
    net: Network, batching: Batching, prompts: Sequence[Tokens], starts: Sequence[Start], room: int
) -> Lanes:
    """Each prompt is read once. `room` is the length that the replies are likely to stay within."""
    if net.small_cache is None:
        return _Batched(net, batching, prompts, starts, min(room, _ROOM))
    return _Compressed(net, batching, prompts, starts)


def _silencing(net: Network) -> Replacement:
    return Replacement("query", torch.zeros(*net.shape, net.d_head))


def _in_logits(net: Network, write: Float[Tensor, " d_model"]) -> Float[Tensor, " d_vocab"]:
    return net.times_W_U(write) * net.wiring.logit_scale


def _unembedded(
    net: Network,
    normed: Float[Tensor, "lane d_model"],
    writes: Mapping[int, Float[Tensor, " d_model"]],
) -> Step:
    """The logits and the boosts, in one product."""
    both = net.times_W_U(torch.stack([*normed, *(write.to(normed) for write in writes.values())]))
    logits = net.given_out(both[: len(normed)] + net.model.unembed.b_U.detach().float())
    boosts = both[len(normed) :] * net.wiring.logit_scale
    return logits, dict(zip(writes, boosts, strict=True))


class _Batched:
    """All lanes in one pass."""

    def __init__(
        self,
        net: Network,
        batching: Batching,
        prompts: Sequence[Tokens],
        starts: Sequence[Start],
        room: int,
    ) -> None:
        self.net = net
        read = prefill(net, batching, prompts, room=room)
        self.batch = Stream.stack([read[start.prompt] for start in starts], room=room)
        self.batch.intervention = _silencing(net)
        self.batch.ablated = [start.silenced for start in starts]

    def step(self, tokens: Sequence[int], masks: Masks, keys: Int[Tensor, " position"]) -> Step:
        if self.net.backend.writes_in_place and not self.batch.room:
            rows = [self.batch.row(lane) for lane in range(len(tokens))]
            self.batch = Stream.stack(rows, room=_ROOM)
        fed = [[token] for token in tokens]
        if not masks:
            return self.batch.feed(fed, [0])[:, 0], {}
        layers = torch.stack(list(masks.values())).any(0).any(-1).nonzero().flatten().tolist()
        if self.net.reads_whole:
            return self._step_by_lane(fed, masks, keys, layers)
        recording = Recording(self.batch, fed, [0], [0], layers=layers, unembed=False)
        writes = {}
        for lane, mask in masks.items():
            n_keys = int(self.batch.real[lane].sum())
            in_context = torch.isin(torch.arange(n_keys), keys)
            writes[lane] = recording.rows(lane, [0], n_keys).write_from(in_context, mask)[0]
        return _unembedded(self.net, recording.logits[:, 0], writes)

    def _step_by_lane(
        self, fed: list[list[int]], masks: Masks, keys: Int[Tensor, " position"], layers: list[int]
    ) -> Step:
        """Under a hook of the user's."""
        boosts = {}
        for lane, mask in masks.items():
            stream = self.batch.row(lane)
            recording = recording_of(stream, [fed[lane]], [0], layers=layers)
            in_context = torch.isin(torch.arange(stream.width), keys)
            write = recording.rows(0, [0], stream.width).write_from(in_context, mask)[0]
            boosts[lane] = _in_logits(self.net, write)
        return self.batch.feed(fed, [0])[:, 0], boosts

    def drop(self, finished: Collection[int]) -> list[int]:
        return self.batch.drop_rows(finished)


class _Compressed:
    """A pass and a small cache for each lane."""

    def __init__(
        self, net: Network, batching: Batching, prompts: Sequence[Tokens], starts: Sequence[Start]
    ) -> None:
        from locos_tl.model.small_cache.reader import Reader  # which imports `transformers`

        self.net = net
        read = [Reader(net, net.small_cache) for _ in prompts]
        for reader, prompt in zip(read, prompts, strict=True):
            reader.read(prompt, batching.chunk_size)
        self.readers: list[Reader] = []
        for start in starts:
            reader = read[start.prompt]
            self.readers.append(reader.copied() if reader in self.readers else reader)
        for reader, start in zip(self.readers, starts, strict=True):
            reader.hooks = _silencing(net).hooks([start.silenced])

    def step(self, tokens: Sequence[int], masks: Masks, keys: Int[Tensor, " position"]) -> Step:
        small = self.net.small_cache
        logits = []
        boosts = {}
        held: Counter[int] = Counter()
        for lane, (reader, token) in enumerate(zip(self.readers, tokens, strict=True)):
            if lane in masks:
                output, write = reader.step_with_write(token, keys, masks[lane])
                boosts[lane] = _in_logits(self.net, write)
            else:
                output = reader.step(token)
            logits.append(output)
            held.update(small.held)
        small.held = dict(held)
        return torch.stack(logits), boosts

    def drop(self, finished: Collection[int]) -> list[int]:
        left = [lane for lane in range(len(self.readers)) if lane not in finished]
        self.readers = [self.readers[lane] for lane in left]
        return left
