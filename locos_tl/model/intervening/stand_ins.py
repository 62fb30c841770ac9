"""Stand-ins for ablated activations: their means, and the hook that puts them in."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from einops import einsum
from jaxtyping import Bool, Float
from torch import Tensor

from locos_tl.errors import InputError
from locos_tl.heads import token_positions
from locos_tl.model import Hook, Tokens
from locos_tl.model.intervening.head_edits import SITES, overwritten, without_gates
from locos_tl.model.running.batch import Batching
from locos_tl.model.running.decode import new_batch, similar_lengths
from locos_tl.model.view.devices import Sent
from locos_tl.model.view.hook_points import attention_hook, joined, savers
from locos_tl.model.view.model_view import ModelView


def token_means(
    view: ModelView, batching: Batching, sequences: dict[int, Tokens], site: str
) -> Iterator[tuple[int, Float[Tensor, "layer head d_head"]]]:
    """For each sequence, every head's query or output, averaged over its tokens in float32."""
    lengths = {index: len(tokens) for index, tokens in sequences.items()}
    for group in similar_lengths(lengths, view.batch_tokens):
        means = _means(view, batching, [sequences[index] for index in group], site)
        yield from zip(group, means, strict=True)


def _means(
    view: ModelView, batching: Batching, sequences: Sequence[Tokens], site: str
) -> Float[Tensor, "batch layer head d_head"]:
    lengths = torch.tensor([len(tokens) for tokens in sequences])[:, None]
    means = torch.zeros(len(sequences), *view.shape, view.d_head, device=view.device)

    def adder(layer: int, chunk: range) -> Hook:
        shares = (torch.tensor(chunk) < lengths) / lengths  # padding has none

        def add(x: Float[Tensor, "batch pos head d_head"], hook: Any) -> None:
            x = without_gates(x, view.n_heads)
            part = einsum(x.float(), shares.to(x.device), "b pos head d, b pos -> b head d")
            means[:, layer] += part.to(means.device)

        return attention_hook(layer, SITES[site]), add

    cached = new_batch(view, batching, len(sequences))
    cached.feed(sequences, edit=lambda chunk: [adder(i, chunk) for i in view.attention_layers])
    view.require_finite(means, f"{site} activations")
    return means.cpu()


def position_means(
    view: ModelView, batching: Batching, sequences: Sequence[Tokens], names: Sequence[str]
) -> dict[str, Float[Tensor, "pos *rest"]]:
    """The activations at those hooks, averaged over sequences that are all of one length."""
    batching = batching.suited_to(view)
    size = batching.batch_size or max(1, view.batch_tokens // len(sequences[0]))
    totals: dict[str, Any] = dict.fromkeys(names, 0)
    pieces: dict[str, list[Tensor]] = {}
    hooks = savers(names, pieces, lambda x: x.float().sum(0))
    for first in range(0, len(sequences), size):
        some = sequences[first : first + size]
        pieces.clear()
        cached = new_batch(view, batching, len(some))
        with view.pinned(len(some[0])):
            every = range(len(some[0]))  # with no column, a pass ends before the last MLP
            cached.feed(some, every, edit=lambda _: hooks, unembed=False)
        totals = {name: totals[name] + total for name, total in joined(pieces).items()}
    return {name: total / len(sequences) for name, total in totals.items()}


class Padding:
    """The padding of the current pass: that of its attention mask, or else its last pad tokens.

    TransformerLens makes no mask for a batch that is padded on the right, as none is needed.
    """

    def __init__(self, view: ModelView) -> None:
        self._model = view.model
        self._is_token: Bool[Tensor, "batch pos"] | None = None  # None if all are

    @property
    def is_there(self) -> bool:
        return self._is_token is not None

    def token_columns(self, x: Float[Tensor, "batch pos *rest"]) -> list[Sequence[int]]:
        """The columns of each row's own tokens."""
        if self._is_token is None or self._is_token.shape != x.shape[:2]:
            return [range(x.shape[1])] * len(x)
        return [row.nonzero().flatten().tolist() for row in self._is_token]

    def hook(self) -> Hook:
        """The hook that finds the padding of each pass."""

        def find_padding(embeddings: Float[Tensor, "batch pos d_model"], hook: Any) -> None:
            self._is_token = None
            if embeddings.shape[1] == 1:
                return
            self._note(self._before_the_last_pads(embeddings))

            def read_the_mask(block: Any, args: tuple[Any, ...], options: dict[str, Any]) -> None:
                handle.remove()
                is_token = _unmasked(args, options)
                if is_token is not None and not is_token.all():
                    self._note(is_token[:, -embeddings.shape[1] :].expand(len(embeddings), -1))

            first_block = self._model.blocks[0]
            handle = first_block.register_forward_pre_hook(read_the_mask, with_kwargs=True)

        return "hook_embed", find_padding

    def _note(self, is_token: Bool[Tensor, "batch pos"]) -> None:
        self._is_token = None if is_token.all() else is_token.cpu()

    def _before_the_last_pads(self, embeddings: Tensor) -> Bool[Tensor, "batch pos"]:
        """The tokens before each row's last pads. In the longest row, pad tokens are text."""
        pad = getattr(self._model.tokenizer, "pad_token_id", None)
        rows, width, _ = embeddings.shape
        if pad is None or rows == 1:
            return torch.ones(rows, width, dtype=torch.bool)
        pad_embedding = self._model.embed.W_E[pad].to(embeddings)
        # Some models scale their embeddings, which leaves every sign as it is.
        is_pad = (embeddings.sign() == pad_embedding.sign()).all(-1).cpu()
        n_pads = is_pad.flip(1).cumprod(1).sum(1)
        return torch.arange(width) < (width - n_pads + n_pads.min())[:, None]


def _unmasked(args: tuple[Any, ...], options: dict[str, Any]) -> Bool[Tensor, "batch key"] | None:
    """The tokens that a block's mask lets attend to themselves; None if it got no mask."""
    positional = (x for x in args if isinstance(x, Tensor) and x.ndim == 4)
    mask = options.get("attention_mask", next(positional, None))
    if not isinstance(mask, Tensor):
        return None
    if mask.ndim == 2:
        return mask != 0
    n_queries, n_keys = mask.shape[2:]
    own_keys = mask[:, 0].diagonal(max(0, n_keys - n_queries), 1, 2)
    return own_keys if mask.dtype == torch.bool else own_keys == 0


class StandIn:
    """A hook that overwrites an activation with a fixed value.

    Positions count each row's own tokens of the prompt, without its padding. A reply is left alone,
    whether it is read whole or a token at a time; but with no source, a negative position counts
    from the end of each pass.

    Args:
        name: What results call the hook.
        value: A constant, with one position; or a source's activations, for all rows or for each.
        heads: The heads to overwrite. None is for an MLP's output.
    """

    def __init__(
        self,
        name: str,
        value: Float[Tensor, "batch pos *rest"],
        heads: Bool[Tensor, " head"] | None,
        positions: Sequence[int] | None,
        has_source: bool,
        padding: Padding,
    ) -> None:
        self.__name__ = name
        self._value = Sent(value)
        self._heads = None if heads is None else Sent(heads[None])
        self._positions = positions
        self._source_length = value.shape[1] if has_source else None
        self._padding = padding
        self._longest = 0  # of the passes so far

    def __call__(self, x: Float[Tensor, "batch pos *rest"], hook: Any) -> Tensor:
        value = self._value.beside(x)
        if len(value) not in (1, len(x)):
            raise InputError(f"The source has {len(value)} prompts, and the batch {len(x)}.")
        heads = None if self._heads is None else self._heads.beside(x)
        if self._positions is None and self._source_length is None:
            return overwritten(x, value, heads=heads)

        position_at = torch.full(x.shape[:2], -1)  # of each token that is overwritten
        for row, columns in enumerate(self._padding.token_columns(x)):
            chosen = self._chosen(len(columns))
            position_at[row, [columns[at] for at in chosen]] = torch.tensor(
                chosen, dtype=torch.long
            )
        self._longest = max(self._longest, x.shape[1])
        if self._source_length:
            value = value[torch.arange(len(value))[:, None], position_at.clamp(min=0)]
        return overwritten(x, value, position_at >= 0, heads)

    def _chosen(self, length: int) -> list[int]:
        """The positions to overwrite, in a row of that many tokens."""
        source = self._source_length
        if length == 1 and self._longest > 1 and not self._padding.is_there:  # a token of a reply
            return [0] if source is None and -1 in (self._positions or [-1]) else []
        if source is not None and not source <= length <= max(source, self._longest + 1):
            raise InputError(
                f"The prompt has {length} tokens and the source {source}: they must have the same "
                "length."
            )
        return token_positions(self._positions or "all", source or length)
