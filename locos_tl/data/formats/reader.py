"""What every format's reader is given, and the fields that many of them share."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from locos_tl.data.haystack import Needle
from locos_tl.data.trial import Trial
from locos_tl.io.fields import Fields, Remarks, is_blank


@dataclass(frozen=True)
class NeedleChoice:
    """One reading of one file."""

    seed: int = 0
    first_name: bool = False  # of NoLiMa's characters, in place of a drawn one
    remarks: Remarks = field(default_factory=Remarks)


class Format(NamedTuple):
    name: str
    fields: tuple[str, ...]  # those that it is recognised by
    read: Callable[[Fields, NeedleChoice], Iterator[Trial] | Iterator[Needle]]


def id_of(fields: Fields) -> str | None:
    if is_blank(fields.get("id")):
        return None
    return str(getattr(fields["id"], "text", fields["id"]))


def one_or_several(aliases: list[str]) -> str | list[str]:
    """Without repeats, and a lone answer as plain text."""
    unique = list(dict.fromkeys(aliases))
    return unique[0] if len(unique) == 1 else unique
