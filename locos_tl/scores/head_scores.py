"""A score for every head, with its uncertainty and its origin."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from plotly.graph_objects import Figure
from torch import Tensor

from locos_tl.errors import InputError, first_line, one_of, warn, whole_number
from locos_tl.heads import Head, HeadLike, KVGroup, as_head
from locos_tl.io.display import Shown, Summary
from locos_tl.io.files import PathLike
from locos_tl.maths.contribution import pool
from locos_tl.maths.statistics import bootstrap_interval, ranking, split_half_overlap
from locos_tl.plots import figures


class HeadScores(Shown):
    """One method's scores. Wrap your own with `HeadScores(layer_by_head_tensor)`.

    Attributes:
        values: The scores, layer × head.
        per_trial: Each scored trial's own mean, trial × layer × head; None without trials.
        steps: Each scored trial's number of answer steps; None without trials.
        weighting: "steps" pools all answer steps; "trials" counts every trial once.
        meta: The model, settings and library versions behind the scores.
    """

    def __init__(
        self,
        values: Float[Tensor, "layer head"],
        *,
        method: str = "custom",
        meta: Mapping[str, Any] | None = None,
    ) -> None:
        self.values = _finite(values, f"The scores of {method!r}", "layer × head")
        self.method, self.meta = method, dict(meta or {})
        self.per_trial: Float[Tensor, "trial layer head"] | None = None
        self.steps: Float[Tensor, " trial"] | None = None
        self.weighting = "trials"
        self._records: Sequence[Mapping[str, Any]] = ()

    @classmethod
    def _from_trials(
        cls,
        per_trial: Float[Tensor, "trial layer head"],
        records: Sequence[Mapping[str, Any]],
        weighting: str,
        method: str,
        meta: Mapping[str, Any],
    ) -> HeadScores:
        """`records` covers every trial; `per_trial` those whose record has answer steps."""
        one_of("weighting", weighting, ("steps", "trials"))
        per_trial = _finite(per_trial, f"The scores of {method!r}", "trial × layer × head")
        steps = torch.tensor([record["steps"] for record in records if record["steps"] > 0])
        if len(steps) != len(per_trial):
            raise InputError(f"{len(per_trial)} rows of scores for {len(steps)} scored trials.")
        scores = cls(per_trial[0], method=method, meta=meta)
        scores.per_trial, scores.steps = per_trial, steps
        scores.weighting, scores._records = weighting, records
        scores.values = pool(*scores._sample())
        return scores

    def _sample(self) -> tuple[Float[Tensor, "trial layer head"], Float[Tensor, " trial"]]:
        if self.per_trial is None or self.steps is None:
            return self.values[None], torch.ones(1)
        pooled = self.weighting == "steps"
        return self.per_trial, self.steps.float() if pooled else torch.ones(len(self.steps))

    @property
    def _seed(self) -> int:
        return whole_number("seed", self.meta.get("seed", 0))

    @property
    def trials(self) -> pd.DataFrame:
        """Every trial's generation and verdict, scored or not."""
        columns = ["id", "answer", "generation", "verdict", "steps", "prompt_tokens"]
        more = [
            key for record in self._records[:1] for key in record if key not in (*columns, "ties")
        ]
        return pd.DataFrame(list(self._records), columns=columns + more)

    def reweight(self, weighting: str) -> HeadScores:
        """The same trials, weighted by "steps" as in the paper or by "trials" as in its files."""
        if self.per_trial is None:
            raise InputError("These scores have no per-trial values to reweight.")
        return self._from_trials(self.per_trial, self._records, weighting, self.method, self.meta)

    def __getitem__(self, head: HeadLike) -> float:
        pair = tuple(head) if self._grouped and isinstance(head, KVGroup) else head
        return float(self.values[as_head(pair, self.values.shape)])

    # KV groups

    @property
    def _grouped(self) -> bool:
        return self.meta.get("unit") == "KV group"

    @property
    def _unit(self) -> str:
        return "KV group" if self._grouped else "head"

    def by_kv_group(self, kv_heads: int | None = None, *, pool: str = "mean") -> HeadScores:
        """Layer × KV head: the "mean" or the "max" of the heads that share each.

        `kv_heads` is needed only if the scores do not record it.
        """
        one_of("pool", pool, ("mean", "max"))
        n_heads = self.values.shape[1]
        count = n_heads if self._grouped else self.meta.get("kv_heads", kv_heads)
        if count is None:
            raise InputError(
                "These scores do not record their model's KV heads: give kv_heads (--kv-heads)."
            )
        if kv_heads not in (None, count) or n_heads % whole_number("kv_heads", count, 1):
            raise InputError(
                f"These {n_heads} columns do not fall into {kv_heads or count} KV groups: check "
                f"kv_heads."
            )
        if self._grouped:
            return self
        meta = self.meta | {"unit": "KV group", "kv_heads": count, "n_heads": n_heads}
        if pool == "mean":
            return self._mapped(lambda x: x.unflatten(-1, (count, -1)).mean(-1), meta)
        return HeadScores(
            self.values.unflatten(-1, (count, -1)).amax(-1), method=self.method, meta=meta
        )

    def by_head(self, n_heads: int | None = None) -> HeadScores:
        """Scores by KV group as layer × head: every head takes its group's."""
        if not self._grouped:
            return self
        groups, count = self.values.shape[1], n_heads or self.meta.get("n_heads")
        if count is None or whole_number("n_heads", count, 1) % groups:
            raise InputError(
                f"These scores are by KV group: give n_heads (--n-heads), a multiple of {groups}."
            )
        meta = self.meta | {"unit": "head", "kv_heads": groups}
        return self._mapped(lambda x: x.repeat_interleave(count // groups, dim=-1), meta)

    def _mapped(self, linear: Callable[[Tensor], Tensor], meta: Mapping[str, Any]) -> HeadScores:
        if self.per_trial is None:
            return HeadScores(linear(self.values), method=self.method, meta=meta)
        return self._from_trials(
            linear(self.per_trial), self._records, self.weighting, self.method, meta
        )

    # Ranks

    def _ranking(self) -> list[Head]:
        order = ranking(self.values.flatten(), self._seed).tolist()
        kind = KVGroup if self._grouped else Head
        return [kind(*divmod(index, self.values.shape[1])) for index in order]

    def _count(self, k: int, minimum: int = 0) -> int:
        if whole_number("k", k, minimum) > self.values.numel():
            raise InputError(f"k={k} is more than the model's {self.values.numel()} heads.")
        return k

    def _first(self, heads: list[Head], k: int) -> list[Head]:
        if self._count(k) and self._all_tied:
            warn(self._notes()[0])
        return heads[:k]

    def top(self, k: int) -> list[Head]:
        """The k highest heads, best first. A seeded draw breaks ties."""
        return self._first(self._ranking(), k)

    def bottom(self, k: int) -> list[Head]:
        """The k lowest heads, lowest first."""
        return self._first(self._ranking()[::-1], k)

    def stability(self, k: int) -> float:
        """The share of the top k that two random halves of the trials agree on."""
        per_trial, weights = self._sample()
        return split_half_overlap(per_trial.flatten(1), weights, self._count(k, 1), self._seed)

    # Tables

    def to_frame(self) -> pd.DataFrame:
        """A row a head, best first: `layer, head, score, low, high`, a 95% interval over trials."""
        layers, heads = (list(part) for part in zip(*self._ranking(), strict=True))
        low, high = bootstrap_interval(*self._sample(), self._seed)
        columns = {"score": self.values, "low": low, "high": high}
        numbers = {name: grid[layers, heads].tolist() for name, grid in columns.items()}
        return pd.DataFrame(
            {"layer": layers, "kv_group" if self._grouped else "head": heads, **numbers}
        )

    def layer_profile(self) -> pd.DataFrame:
        """A row a layer: its heads' mean `score`, that mean's `low` and `high`, and the `max`."""
        per_trial, weights = self._sample()
        low, high = bootstrap_interval(per_trial.mean(-1), weights, self._seed)
        mean, best = self.values.mean(-1), self.values.amax(-1)
        columns = {"score": mean, "low": low, "high": high, "max": best}
        numbers = {name: column.tolist() for name, column in columns.items()}
        return pd.DataFrame({"layer": range(len(mean)), **numbers})

    @property
    def _all_tied(self) -> bool:
        return self.values.numel() > 1 and bool(self.values.min() == self.values.max())

    def _notes(self) -> list[str]:
        if not self._all_tied:
            return []
        reason = ", as it is when the answer is not in the needle" if self.method == "wu" else ""
        return [
            f"{self.method} is {self[0, 0]:g} for every head{reason}: its ranking is a seeded "
            "random draw."
        ]

    def _summary(self) -> Summary:
        k = min(10, self.values.numel())
        table = self.to_frame().head(k).dropna(axis=1)
        table[table.columns[1]] = [str(head) for head in self._ranking()[:k]]
        title, notes = f"Top {self._unit}s by {self.method}", self._notes()
        if self.per_trial is not None:
            scored = f"{len(self.per_trial)} of {len(self._records)} trials scored"
            title += f": {self.meta.get('model', 'unnamed model')}, {scored}"
            if len(self.per_trial) > 1 and not notes:
                notes = [
                    "low, high: 95% interval over trials. Random halves of the trials agree on "
                    f"{self.stability(k):.0%} of the top {k}."
                ]
        return Summary(title, table.drop(columns="layer"), notes)

    # Figures

    def plot(self) -> Figure:
        """The layer × head map, centred on zero."""
        return figures.head_map(
            self.values.numpy(), self.method, " ".join(self._notes()), self._unit
        )

    def plot_layers(self) -> Figure:
        """The layer profile: every head's score, and each layer's mean with its interval."""
        return figures.layer_profile(self.values.numpy(), self.layer_profile(), self.method)

    # Files

    def save(self, path: PathLike) -> None:
        """Write JSON that `HeadScores.load` reads back exactly."""
        from locos_tl.scores import convert

        convert.save(self, path)

    @classmethod
    def load(cls, path: PathLike) -> HeadScores:
        """Read a file of ours, of the LOCOS authors, Wu et al., HeadKV or DuoAttention, or CSV."""
        from locos_tl.scores import convert

        return convert.load(path)

    def export(
        self,
        path: PathLike,
        format: str,
        *,
        kv_heads: int | None = None,
        n_heads: int | None = None,
        sink: int | None = None,
        recent: int | None = None,
    ) -> list[str]:
        """Write "csv", "locos" (the authors'), "wu", "headkv" or "duo" (a folder), and return a
        sentence for each thing that had to change.

        Args:
            kv_heads: For "duo", if the scores do not record it. `n_heads` is the converse: for
                scores by KV group, in a format that is by head.
            sink: For "duo", with `recent`: by default the scores' own, or else 128 and 256.
        """
        from locos_tl.scores import convert

        return convert.export(self, path, format, kv_heads, n_heads, sink, recent)


def _finite(values: Any, what: str, layout: str) -> Tensor:
    try:
        tensor = torch.as_tensor(values).detach().to("cpu", torch.float32, copy=True)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{what} must be numbers, {layout}: {first_line(error)}.") from error
    if tensor.ndim != len(layout.split("×")) or not tensor.numel():
        raise InputError(f"{what} must be {layout}, not of shape {tuple(tensor.shape)}.")
    if not tensor.isfinite().all():
        raise InputError(f"{what} hold NaN or infinity.")
    return tensor
