"""Stand-ins for ablated activations: their means, and those of a source prompt."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from einops import einsum
from jaxtyping import Bool, Float, Int
from torch import Tensor

from locos_tl.errors import InputError
from locos_tl.heads import Choice
from locos_tl.model import Hook, Tokens
from locos_tl.model.intervening.head_edits import SITES, overwritten, without_gates
from locos_tl.model.intervening.places import Places, PlainPasses
from locos_tl.model.intervening.token_edits import Activations, TokenEdit
from locos_tl.model.running.batch import Batching
from locos_tl.model.running.decode import new_batch, similar_lengths
from locos_tl.model.text.prompt import Prompt
from locos_tl.model.view.devices import Sent
from locos_tl.model.view.hook_points import attention_hook, joined, savers
from locos_tl.model.view.identity import bytes_digest
from locos_tl.model.view.model_view import ModelView


def token_means(
    view: ModelView, batching: Batching, prompts: dict[int, Prompt], site: str
) -> Iterator[tuple[int, Float[Tensor, "layer head d_head"]]]:
    """For each prompt, every head's query or output, averaged over its tokens in float32."""
    lengths = {index: len(prompt.tokens) for index, prompt in prompts.items()}
    for group in similar_lengths(lengths, view.batch_tokens):
        means = _means(view, batching, [prompts[index] for index in group], site)
        yield from zip(group, means, strict=True)


def _means(
    view: ModelView, batching: Batching, prompts: Sequence[Prompt], site: str
) -> Float[Tensor, "batch layer head d_head"]:
    sequences = [prompt.tokens for prompt in prompts]
    lengths = torch.tensor([len(tokens) for tokens in sequences])[:, None]
    means = torch.zeros(len(sequences), *view.shape, view.d_head, device=view.device)

    def adder(layer: int, chunk: range) -> Hook:
        shares = (torch.tensor(chunk) < lengths) / lengths  # padding has none

        def add(x: Float[Tensor, "batch pos head d_head"], hook: Any) -> None:
            x = without_gates(x, view.n_heads)
            part = einsum(x.float(), shares.to(x.device), "b pos head d, b pos -> b head d")
            means[:, layer] += part.to(means.device)

        return attention_hook(layer, SITES[site]), add

    cached = new_batch(view, batching, [prompt.marks for prompt in prompts])
    cached.feed(sequences, edit=lambda chunk: [adder(i, chunk) for i in view.attention_layers])
    view.require_finite(means, f"{site} activations")
    return means.cpu()


def position_means(
    view: ModelView,
    batching: Batching,
    prompts: Sequence[Prompt],
    names: Sequence[str],
    then: Tokens = (),
) -> dict[str, Float[Tensor, "pos *rest"]]:
    """The activations at those hooks, averaged over prompts that are all of one length, and
    that `then` go on with the same tokens.
    """
    sequences = [[*prompt.tokens, *then] for prompt in prompts]
    batching = batching.suited_to(view)
    size = batching.batch_size or max(1, view.batch_tokens // len(sequences[0]))
    totals: dict[str, Any] = dict.fromkeys(names, 0)
    pieces: dict[str, list[Tensor]] = {}
    hooks = savers(names, pieces, lambda x: x.float().sum(0))
    for first in range(0, len(sequences), size):
        some = sequences[first : first + size]
        pieces.clear()
        cached = new_batch(view, batching, [x.marks for x in prompts[first : first + size]])
        with view.pinned(len(some[0])):
            every = range(len(some[0]))  # with no column, a pass ends before the last MLP
            cached.feed(some, every, edit=lambda _: hooks, unembed=False)
        totals = {name: totals[name] + total for name, total in joined(pieces).items()}
    return {name: total / len(sequences) for name, total in totals.items()}


class Resampling(TokenEdit):
    """An edit that gives each chosen token the activation of a source prompt's at that position.
    It leaves a reply alone.

    Args:
        source: The activations, for all rows or for each.
        heads: The heads to overwrite. None is for an MLP's output.
    """

    def __init__(
        self,
        name: str,
        source: Float[Tensor, "batch pos *rest"],
        heads: Bool[Tensor, "1 head"] | None,
        passes: PlainPasses,
        choice: Choice | None,
    ) -> None:
        super().__init__(name, torch.clone, passes, choice or ("all",), bytes_digest(source.cpu()))
        self._source = Sent(source)
        self._heads = heads

    def _edited(
        self, x: Activations, places: Places, rows: Int[Tensor, " token"], positions: Tensor
    ) -> Activations:
        source = self._source.beside(x)
        n_prompts, length = source.shape[:2]
        if n_prompts > 1 and (n_prompts != len(places.marks) or not places.is_plain):
            raise InputError(f"The source has {n_prompts} prompts: give one, or one for each row.")
        if others := {marks.length for marks in places.marks} - {length}:
            raise InputError(
                f"The prompt has {min(others)} tokens and the source {length}: they must have the "
                "same length."
            )
        value = source[rows % n_prompts, positions.clamp(max=length - 1)]
        return overwritten(x[None], value[None], (positions < length)[None], self._heads)[0]
