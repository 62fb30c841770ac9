"""`HeadScores`: a score for every head, with its uncertainty and the model that it came from."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from copy import copy
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float, Int
from plotly.graph_objects import Figure
from torch import Tensor

from locos_tl.errors import InputError, counted, one_of, warn, whole_number
from locos_tl.heads import Head, HeadLike, KVGroup, as_head
from locos_tl.io.display import Result, Summary, model_name, origin_of, with_origin
from locos_tl.io.files import PathLike, write_csv
from locos_tl.maths import statistics
from locos_tl.model.view.identity import ModelInfo, changed_parts, describe, is_related
from locos_tl.model.view.model_view import ModelView
from locos_tl.plots import figures
from locos_tl.rankings.files import (
    FORMATS,
    load_scores,
    save_scores,
    write_authors,
    write_duo,
    write_headkv,
    write_wu,
)
from locos_tl.rankings.ranking import DELTANET_HEAD, KV_GROUP, Ranking, Sample

_TRIAL_COLUMNS = ["id", "answer", "generation", "verdict", "steps", "prompt_tokens"]
_HIDDEN_COLUMNS = ("ties", "group")
_NEGATIVE_SHOWN = 5


class HeadScores(Ranking, Result):
    """One method's score for every head.

    Wrap your own with `HeadScores(layer_by_head_tensor, method="name")`.

    Attributes:
        values: The scores, layer × head. A layer with no heads holds 0, and is never ranked.
        meta: The model, settings and library versions behind the scores.
        sample: The trials behind them, if any: `per_trial`, `steps`, `weighting` and `trials`.
    """

    @property
    def per_trial(self) -> Float[Tensor, "trial layer head"] | None:
        """Each scored trial's own scores, as trial × layer × head; None without trials."""
        return self.sample.per_trial if self.sample else None

    @property
    def steps(self) -> Int[Tensor, " trial"] | None:
        """Each scored trial's number of answer steps; None without trials."""
        return self.sample.steps if self.sample else None

    @property
    def weighting(self) -> str:
        """How scores are averaged: "steps" pools all answer steps, "trials" counts each once."""
        return self.sample.weighting if self.sample else "trials"

    @property
    def trials(self) -> pd.DataFrame:
        """A table of every trial's generation and verdict, scored or not."""
        records = list(self.sample.records) if self.sample else []
        known = (*_TRIAL_COLUMNS, *_HIDDEN_COLUMNS)
        more = [key for record in records[:1] for key in record if key not in known]
        return pd.DataFrame(records, columns=_TRIAL_COLUMNS + more)

    def reweight(self, weighting: str) -> HeadScores:
        """New scores from the same trials: by "steps" as in the paper, or "trials" as in its
        files.
        """
        if self.sample is None:
            raise InputError("These scores have no per-trial values to reweight.")
        return from_sample(replace(self.sample, weighting=weighting), self.method, self.meta)

    def __getitem__(self, head: HeadLike) -> float:
        if self.unit == KV_GROUP and isinstance(head, KVGroup):
            head = tuple(head)
        return float(self.values[as_head(head, self.values.shape)])

    # KV groups

    def by_kv_group(self, kv_heads: int | None = None, *, pool: str = "mean") -> HeadScores:
        """Scores as layer × KV head: the "mean" or the "max" of each group's heads.

        `kv_heads` is needed only if the scores do not record it.
        """
        one_of("pool", pool, ("mean", "max"))
        if self.unit == DELTANET_HEAD:
            raise InputError("DeltaNet heads have no KV cache, and so no KV groups.")
        n_heads = self.values.shape[1]
        grouped = self.unit == KV_GROUP
        count = n_heads if grouped else self.meta.get("kv_heads", kv_heads)
        if count is None:
            raise InputError(
                "These scores do not record their model's KV heads: give kv_heads (--kv-heads)."
            )
        if kv_heads not in (None, count) or n_heads % whole_number("kv_heads", count, 1):
            raise InputError(
                f"These {n_heads} columns do not fall into {kv_heads or count} KV groups: check "
                "kv_heads."
            )
        if grouped:
            return self
        meta = {**self.meta, "unit": KV_GROUP, "kv_heads": count, "n_heads": n_heads}
        if pool == "mean":
            return self._mapped(lambda x: x.unflatten(-1, (count, -1)).mean(-1), meta)
        largest = self.values.unflatten(-1, (count, -1)).amax(-1)
        return HeadScores(largest, method=self.method, meta=meta)

    def by_head(self, n_heads: int | None = None) -> HeadScores:
        """Scores by KV group as layer × head: every head takes its group's."""
        if self.unit != KV_GROUP:
            return self
        groups = self.values.shape[1]
        count = n_heads or self.meta.get("n_heads")
        if count is None or whole_number("n_heads", count, 1) % groups:
            raise InputError(
                f"These scores are by KV group: give n_heads (--n-heads), a multiple of {groups}."
            )
        meta = {**self.meta, "unit": "head", "kv_heads": groups}
        return self._mapped(lambda x: x.repeat_interleave(count // groups, dim=-1), meta)

    def _mapped(self, linear: Callable[[Tensor], Tensor], meta: Mapping[str, Any]) -> HeadScores:
        if self.sample is None:
            return HeadScores(linear(self.values), method=self.method, meta=meta)
        return from_sample(
            replace(self.sample, per_trial=linear(self.sample.per_trial)), self.method, meta
        )

    # Ranks

    def top(self, k: int) -> list[Head]:
        """The k highest heads, best first. A seeded draw breaks ties, with a warning."""
        for note in self.tie_notes([self.checked_k(k)]):
            warn(note)
        return self.order[:k]

    def bottom(self, k: int) -> list[Head]:
        """The k lowest heads, lowest first."""
        for note in self.tie_notes([self.checked_k(k)], bottom=True):
            warn(note)
        return self.order[::-1][:k]

    def stability(self, k: int) -> float:
        """The share of the top k that two random halves of the trials agree on."""
        k = self.checked_k(k, 1)
        sample = self.sample
        if sample is None:
            return float("nan")
        per_trial = sample.per_trial[:, self.layers].flatten(1)
        return statistics.split_half_overlap(per_trial, sample.weights, k, self.seed, sample.groups)

    # Tables

    def _interval(self, linear: Callable[[Tensor], Tensor]) -> Float[Tensor, "2 *shape"]:
        """The 95% interval of some linear function of the scores; NaN without trials."""
        sample = self.sample
        if sample is None:
            return torch.full((2, *linear(self.values).shape), torch.nan)
        per_trial = linear(sample.per_trial)
        seed = self.seed
        if self.method == "wu" and per_trial.min() >= 0 and per_trial.max() <= 1:  # a share
            return statistics.share_interval(
                per_trial, seed, weights=sample.weights, groups=sample.groups
            )
        return statistics.bootstrap_interval(per_trial, sample.weights, seed, sample.groups)

    def to_frame(self) -> pd.DataFrame:
        """A table with a row for each head, best first: `layer, head, score, low, high`, a 95%
        interval over trials.
        """
        layers, heads = map(list, zip(*self.order, strict=True))
        low, high = self._interval(lambda x: x)
        return pd.DataFrame(
            {
                "layer": layers,
                "kv_group" if self.unit == KV_GROUP else "head": heads,
                "score": self.values[layers, heads].tolist(),
                "low": low[layers, heads].tolist(),
                "high": high[layers, heads].tolist(),
            }
        )

    def layer_profile(self) -> pd.DataFrame:
        """A table with a row for each layer: its heads' mean `score`, that mean's `low` and `high`,
        and the `max`.
        """
        low, high = self._interval(lambda x: x.mean(-1))
        frame = pd.DataFrame(
            {
                "layer": range(len(self.values)),
                "score": self.values.mean(-1).tolist(),
                "low": low.tolist(),
                "high": high.tolist(),
                "max": self.values.amax(-1).tolist(),
            }
        )
        return frame.loc[self.layers].reset_index(drop=True)

    def _origin(self) -> str:
        return origins_of([self])

    def _summary(self) -> Summary:
        k = min(10, len(self.ranked_values))
        table = self.to_frame().dropna(axis=1)
        table[table.columns[1]] = [str(head) for head in self.order]
        # A head that works against the answer is shown if it is as strong as the last on top.
        rest = table[k:]
        against = rest[rest["score"] < -abs(table["score"].iloc[k - 1])].tail(_NEGATIVE_SHOWN)
        table = pd.concat([table[:k], against])
        title = f"Top {self.unit}s by {self.method}"
        if len(against):
            count = f" {len(against)}" if len(against) > 1 else ""
            title += f", and the{count} most negative"
        notes = self.tie_notes([k])
        if self.sample:
            scored = len(self.sample.scored)
            title += f": {scored} of {counted(len(self.sample.records), 'trial')} scored"
            if scored > 1 and not self.all_tied:
                notes.append(
                    "low, high: 95% interval over trials. Random halves of the trials agree on "
                    f"{self.stability(k):.0%} of the top {k}."
                )
        return Summary(title, table.drop(columns="layer"), notes + self.meta.get("notes", []))

    # Figures

    @with_origin
    def plot(self) -> Figure:
        """The layer × head map, centred on zero."""
        note = self.tie_notes([1])[0] if self.all_tied else ""
        return figures.head_map(self.blanked.numpy(), self.method, note, self.unit)

    @with_origin
    def plot_layers(self) -> Figure:
        """The layer profile: every head's score, and each layer's mean with its interval."""
        return figures.layer_profile(self.blanked.numpy(), self.layer_profile(), self.method)

    # Files

    def save(self, path: PathLike) -> None:
        """Write JSON that `HeadScores.load` reads back exactly."""
        save_scores(self, path)

    @classmethod
    def load(cls, path: PathLike, *, encoding: str | None = None) -> HeadScores:
        """Read a file of ours, of the LOCOS authors, Wu et al., HeadKV or DuoAttention, or CSV."""
        return cls(**vars(load_scores(path, encoding)))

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
        one_of("format", format, FORMATS)
        target = Path(path).expanduser()
        notes = _headless_note(self, format)
        if format == "csv":
            write_csv(target, _with_blank_rows(self))
            if self.sample:
                notes.append("Kept each score and its interval, and no per-trial values.")
            return notes
        if format == "duo":
            groups = self.by_kv_group(kv_heads)
            size = self.values.shape[1] // groups.values.shape[1]
            if size > 1:
                notes.append(f"Pooled every {size} heads into their KV group, by the mean.")
            return notes + write_duo(target, groups, sink, recent)
        if self.unit == KV_GROUP:
            note = "Gave every head its KV group's score."
            return [note, *self.by_head(n_heads).export(path, format)]
        if format == "headkv":
            return notes + write_headkv(target, self)
        if format == "wu":
            return notes + write_wu(target, self)
        return notes + write_authors(target, self, self._interval(lambda x: x))


def _with_blank_rows(scores: HeadScores) -> pd.DataFrame:
    """The table with blank rows for layers without heads, so it keeps the model's shape."""
    frame = scores.to_frame()
    blanks = product(scores.meta.get("headless_layers", []), range(scores.values.shape[1]))
    rows = pd.DataFrame(list(blanks), columns=frame.columns[:2])
    return pd.concat([frame, rows]) if len(rows) else frame


def _headless_note(scores: HeadScores, format: str) -> list[str]:
    headless = scores.meta.get("headless_layers")
    if not headless:
        return []
    done = "have blank scores" if format == "csv" else "hold 0, which another tool would rank"
    return [f"The layers with no heads ({', '.join(map(str, headless))}) {done}."]


def from_sample(sample: Sample, method: str, meta: Mapping[str, Any]) -> HeadScores:
    return HeadScores(sample.mean, method=method, meta=meta, sample=sample)


def load_several(paths: list[Path]) -> dict[str, HeadScores]:
    """Scores from several files, named by method, or by path where two methods are the same."""
    loaded = [HeadScores.load(path) for path in paths]
    methods = [scores.method for scores in loaded]
    return {
        scores.method if methods.count(scores.method) == 1 else str(path): scores
        for path, scores in zip(paths, loaded, strict=True)
    }


def without_layers(scores: HeadScores, headless: list[int]) -> HeadScores:
    """The scores, with some layers marked as headless. Other tools' files do not mark them."""
    known = copy(scores)
    if unscored := set(scores.meta.get("headless_layers", [])) - set(headless):
        raise InputError(
            f"{scores.method} has no scores in layer {min(unscored)}, which has heads in this "
            "model: score them all, or pass scores.top(k)."
        )
    known.meta = scores.meta | {"headless_layers": headless}
    return known


def origins_of(several: Iterable[HeadScores]) -> str:
    return "; ".join(filter(None, dict.fromkeys(map(_origin_of, several))))


def _origin_of(scores: HeadScores) -> str:
    """The model and the data, with the number of trials that were scored if not all were."""
    sample = scores.sample
    if sample and "data" in scores.meta and len(sample.scored) < len(sample.records):
        return origin_of({**scores.meta, "data": f"{len(sample.scored)} of {scores.meta['data']}"})
    return origin_of(scores.meta)


def require_fit(view: ModelView, name: str, scores: HeadScores) -> list[str]:
    """Refuse scores from another model. Returns a note if the model has only been changed."""
    now = describe(view)
    if scores.unit == DELTANET_HEAD:
        raise InputError(
            f"The {name!r} scores are of DeltaNet heads, and only attention heads can be edited."
        )
    layers, columns = scores.values.shape
    width = view.n_kv_heads if scores.unit == KV_GROUP else view.n_heads
    if (layers, columns) != (view.n_layers, width) or not is_related(scores.meta, now):
        raise InputError(
            f"The {name!r} scores are from another model: from {model_name(scores.meta)} with "
            f"{layers} × {columns} {scores.unit}s, and this is {model_name(now)} with "
            f"{view.n_layers} × {width}. Score this one, or pass scores.top(k) to transfer heads "
            "on purpose."
        )
    return warn_of_changes(now, scores.meta, f"the {name!r} scores were")


def warn_of_changes(now: ModelInfo, then: ModelInfo, what: str) -> list[str]:
    """Warn if a result was made with a related model, such as the base of a fine-tune."""
    changed = changed_parts(then, now)
    if not changed:
        return []
    note = (
        f"{model_name(now)} differs in its {' and '.join(changed)} from the model that {what} "
        f"made with: {model_name(then)}."
    )
    warn(note)
    return [note]
