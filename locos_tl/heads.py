"""The names of heads, of the other parts of a model, and of positions in a prompt."""

import operator
import re
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, Literal, NamedTuple

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from locos_tl.errors import InputError, as_list

HeadLike = str | Sequence[int]

_NAME = re.compile(r"L(\d+)\.?H(\d+)|(\d+)[.-](\d+)", re.IGNORECASE)


class Head(NamedTuple):
    """An attention head, counted from zero. Prints as `L23H4`."""

    layer: int
    head: int

    def __repr__(self) -> str:
        return f"L{self.layer}H{self.head}"


class KVGroup(Head):
    """The heads that share one KV head, whose index `head` is. Prints as `L23KV1`."""

    def __repr__(self) -> str:
        return f"L{self.layer}KV{self.head}"


class MLP(Head):
    """An MLP in a ranking of heads. Its `head` is −1, and it prints as `MLP3`."""

    def __repr__(self) -> str:
        return f"MLP{self.layer}"


def as_head(head: Any, shape: Sequence[int], headless: Collection[int] = ()) -> Head:
    """The `Head` for `"L23H4"`, `"23.4"`, `"23-4"` or `(23, 4)`, checked against `shape`."""
    if isinstance(head, KVGroup):
        raise InputError(f"{head} is a KV group, not a head: take scores.by_head(n_heads) first.")
    try:
        if isinstance(head, str):
            match = _NAME.fullmatch(head.strip())
            numbers = [int(part) for part in match.groups() if part] if match else []
        else:
            numbers = [operator.index(part) for part in head]
        found = Head(*numbers)
    except TypeError:
        raise InputError(
            f"Cannot read {head!r} as a head: write 'L23H4', '23.4', '23-4' or (23, 4)."
        ) from None
    if not (0 <= found.layer < shape[0] and 0 <= found.head < shape[1]):
        raise InputError(
            f"Head {found} is out of range: the model has layers 0 to {shape[0] - 1} "
            f"and heads 0 to {shape[1] - 1}."
        )
    if found.layer in headless:
        layers = ", ".join(str(layer) for layer in range(shape[0]) if layer not in headless)
        raise InputError(f"There is no head {found}: only the layers {layers} have heads.")
    return found


def as_heads(
    heads: HeadLike | Iterable[HeadLike], shape: Sequence[int], headless: Collection[int] = ()
) -> list[Head]:
    """One head or several, in order and without repeats."""
    if isinstance(heads, str) or not isinstance(heads, Iterable):
        return [as_head(heads, shape, headless)]
    items = list(heads)
    if items and all(isinstance(item, Integral) for item in items):
        return [as_head(items, shape, headless)]
    return list(dict.fromkeys(as_head(item, shape, headless) for item in items))


def head_mask(
    heads: HeadLike | Iterable[HeadLike], shape: Sequence[int]
) -> Bool[Tensor, "layer head"]:
    """A layer × head mask that is true at those heads."""
    mask = torch.zeros(shape[0], shape[1], dtype=torch.bool)
    for head in as_heads(heads, shape):
        mask[head] = True
    return mask


NodeKind = Literal["embed", "KV", "head", "mixer", "MLP", "logits"]  # in the order of a pass


@dataclass(frozen=True)
class Node:
    """A part of a model that writes to the residual stream, or reads it.

    It prints as `embed`, `L23H4`, `L23KV1`, `mixer3`, `MLP0` or `logits`. The embedding is in layer
    −1, and the logits are in the layer after the last.
    """

    kind: NodeKind
    layer: int
    index: int = 0  # of a head or a KV group in its layer

    def __repr__(self) -> str:
        if self.kind == "head":
            return repr(Head(self.layer, self.index))
        if self.kind == "KV":
            return repr(KVGroup(self.layer, self.index))
        return self.kind if self.kind in ("embed", "logits") else f"{self.kind}{self.layer}"


def as_node(given: Any, known: Mapping[str, Node]) -> Node:
    """The node that a user means. `known` has a model's nodes, under their names in lower case."""
    name = str(given).replace(" ", "").lower()
    if name not in known:
        with suppress(InputError):
            name = str(as_head(given, (sys.maxsize, sys.maxsize))).lower()
    if name not in known:
        last_of_a_kind = {node.kind: str(node) for node in known.values()}
        raise InputError(
            f"The model has no {given!r:.40}. Its parts are named like "
            f"{', '.join(last_of_a_kind.values())}, which are the last of their kinds."
        )
    return known[name]


def token_positions(
    given: Any, length: int, named: Mapping[str, list[int]] | None = None
) -> list[int]:
    """The positions that a user means, in a sequence of that many tokens.

    `given` is one item or several. An item is an index, which counts from the end if it is
    negative; a name in `named`; or "all".
    """
    names = {"all": list(range(length)), **(named or {})}
    positions = []
    for item in as_list(given):
        if isinstance(item, str) and item not in names:
            raise InputError(f"There is no position {item!r}: the names are {', '.join(names)}.")
        if isinstance(item, str):
            positions += names[item]
        elif type(item) is int and -length <= item < length:
            positions.append(item % length)
        else:
            raise InputError(f"Position {item!r} is not among the prompt's {length} tokens.")
    if not as_list(given):
        raise InputError("positions is empty: give some, or leave it out.")
    return positions


Choice = tuple[int | str, ...]  # of positions, each an index of the prompt or a name


def as_choice(positions: Any) -> Choice | None:
    """The positions that a user chose, whatever the prompt will be. None stays None."""
    if positions is None:
        return None
    items = as_list(positions)
    if not items or not all(type(item) in (int, str) for item in items):
        raise InputError(
            f"positions must be some indices or names of tokens, not {positions!r:.40}."
        )
    return tuple(items)


def in_words(choice: Choice | None) -> str:
    """The end of an edit's name, which says where it applies."""
    return f" on {', '.join(map(str, choice))}" if choice else ""


@dataclass(frozen=True)
class Marks:
    """What an edit knows of one prompt: its number of tokens, and the names of some."""

    length: int
    named: Mapping[str, list[int]] = field(default_factory=dict)

    def holds(self, choice: Choice, positions: Int[Tensor, " token"]) -> Bool[Tensor, " token"]:
        """Which positions are chosen. "all" and "answer" go on past the prompt, into any reply."""
        firsts = {"all": 0, "answer": self.length - 1}
        named = {"answer": [], **self.named}
        if "needle" in choice and "needle" not in named:
            raise InputError(
                "This prompt has no needle, as it is no trial of an experiment: give the indices "
                "of the tokens, or run it as a Trial."
            )
        listed = torch.tensor(token_positions(choice, self.length, named), dtype=torch.long)
        onward = [
            first for name, first in firsts.items() if name in choice and name not in self.named
        ]
        return torch.isin(positions, listed) | (positions >= min(onward, default=sys.maxsize))
