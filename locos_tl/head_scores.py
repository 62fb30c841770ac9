"""A score for every head, with its uncertainty and its origin."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from plotly.graph_objects import Figure
from torch import Tensor

from locos_tl.display import Shown, Summary
from locos_tl.errors import InputError, first_line, one_of, warn, whole_number
from locos_tl.files import PathLike, parse_json, read_text, require_version, write_text
from locos_tl.heads import Head, HeadLike, as_head
from locos_tl.maths.contribution import pool
from locos_tl.maths.statistics import bootstrap_interval, ranking, split_half_overlap
from locos_tl.plots import figures

_FORMAT, _VERSION = "locos_tl.head_scores", 1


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
        return pd.DataFrame(list(self._records), columns=columns)

    def reweight(self, weighting: str) -> HeadScores:
        """The same trials, weighted by "steps" as in the paper or by "trials" as in its files."""
        if self.per_trial is None:
            raise InputError("These scores have no per-trial values to reweight.")
        return self._from_trials(self.per_trial, self._records, weighting, self.method, self.meta)

    def __getitem__(self, head: HeadLike) -> float:
        return float(self.values[as_head(head, self.values.shape)])

    # Ranks

    def _ranking(self) -> list[Head]:
        order = ranking(self.values.flatten(), self._seed).tolist()
        return [Head(*divmod(index, self.values.shape[1])) for index in order]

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
        return pd.DataFrame({"layer": layers, "head": heads, **numbers})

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
        table["head"] = [str(head) for head in self._ranking()[:k]]
        title, notes = f"Top heads by {self.method}", self._notes()
        if self.per_trial is not None:
            scored = f"{len(self.per_trial)} of {len(self._records)} trials scored"
            title += f": {self.meta.get('model')}, {scored}"
            if len(self.per_trial) > 1 and not notes:
                notes = [
                    "low, high: 95% interval over trials. Random halves of the trials agree on "
                    f"{self.stability(k):.0%} of the top {k}."
                ]
        return Summary(title, table.drop(columns="layer"), notes)

    # Figures

    def plot(self) -> Figure:
        """The layer × head map, centred on zero."""
        return figures.head_map(self.values.numpy(), self.method, " ".join(self._notes()))

    def plot_layers(self) -> Figure:
        """The layer profile: every head's score, and each layer's mean with its interval."""
        return figures.layer_profile(self.values.numpy(), self.layer_profile(), self.method)

    # Files

    def save(self, path: PathLike) -> None:
        """Write JSON that `HeadScores.load` reads back exactly."""
        data = {
            "format": _FORMAT,
            "version": _VERSION,
            "method": self.method,
            "meta": self.meta,
            "weighting": self.weighting,
            "values": self.values.tolist(),
            "trials": list(self._records),
            "per_trial": None if self.per_trial is None else self.per_trial.tolist(),
        }
        try:
            text = json.dumps(data, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise InputError(f"Cannot save these scores as JSON: {first_line(error)}.") from error
        write_text(path, text + "\n")

    @classmethod
    def load(cls, path: PathLike) -> HeadScores:
        """Read a file written by `save`."""
        data = parse_json(read_text(path), str(path))
        require_version(data, _FORMAT, _VERSION, str(path))
        try:
            scores = cls(data["values"], method=data["method"], meta=data["meta"])
            if data["per_trial"] is None:
                return scores
            full = cls._from_trials(
                data["per_trial"], data["trials"], data["weighting"], scores.method, scores.meta
            )
            if not torch.allclose(
                full.values, scores.values, atol=1e-6 * float(full.values.abs().max())
            ):
                raise InputError("its values are not the mean of its per-trial values")
        except (KeyError, TypeError, ValueError, RuntimeError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
            raise InputError(f"{path} is damaged ({cause}): restore it or score again.") from error
        full.values = scores.values
        return full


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
