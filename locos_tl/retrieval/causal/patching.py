"""Activation patching: corrupt the needle, restore one part of the clean run, see what returns."""

from collections.abc import Callable, Iterable, Iterator
from itertools import product
from typing import Any

import pandas as pd
import torch
from einops import einsum
from jaxtyping import Float
from plotly.graph_objects import Figure
from torch import Tensor

from locos_tl.errors import one_of, warn, whole_number
from locos_tl.io.display import Shown, Summary
from locos_tl.maths.statistics import interval, resampled_means
from locos_tl.model.check import connect
from locos_tl.model.network import Network
from locos_tl.model.prefill import prefill
from locos_tl.model.replay import Edit, Replay, warn_if_coarse
from locos_tl.model.stream import Plan
from locos_tl.model.text import Codec
from locos_tl.plots import figures
from locos_tl.retrieval.data.corruption import Corruption, Pair, pairs
from locos_tl.retrieval.data.trials import Trial, Trials, some_trials
from locos_tl.retrieval.score.scoring import provenance, trial_record
from locos_tl.runs.runner import Cell, Work, report_out_of_memory
from locos_tl.scores.head_scores import HeadScores

POSITIONS = ("answer", "all")
Records = list[dict[str, Any]]


def replays(net: Network, plan: Plan, pair: Pair, start: int) -> tuple[Replay, Replay]:
    """The clean run and the corrupted one, from position `start` on."""
    against = (
        net.mean_unembedding if pair.rival is None else net.unembedding(torch.tensor(pair.rival))
    )
    directions = net.unembedding(torch.tensor(pair.targets)) - against
    sequences, columns = (pair.clean, pair.corrupted), [step - start for step in pair.steps]
    prefixes = prefill(net, plan, [tokens[:start] for tokens in sequences])
    clean, corrupted = (
        Replay(prefix, tokens[start:], columns, directions)
        for prefix, tokens in zip(prefixes, sequences, strict=True)
    )
    return clean, corrupted


def _over_pairs(
    net: Network,
    trials: Trials,
    corruption: Corruption,
    seed: int,
    work: Work,
    stage: str,
    start: Callable[[Pair], int],
    measure: Callable[[Pair, Replay, Replay], Tensor],
) -> tuple[Float[Tensor, "trial *shape"], Records]:
    """Each trial's measurement, and a record of its corruption and of the `gap` that it opened."""
    codec = Codec(net)
    both = pairs(codec, trials, corruption, whole_number("seed", seed))

    def compute(cells: list[Cell], plan: Plan) -> Iterator[dict[Cell, Any]]:
        for cell in cells:
            pair = both[cell[0]]
            clean, corrupted = replays(net, plan, pair, start(pair))
            gap = float((clean.metric - corrupted.metric).mean())
            yield {cell: {"gap": gap, "value": measure(pair, clean, corrupted).cpu()}}

    done = work.run(stage, net, [pair.prompt.tokens for pair in both], compute)
    report_out_of_memory(
        [p.prompt.label for i, p in enumerate(both) if (i, "") not in done], len(both)
    )
    records = []
    for index, (trial, pair) in enumerate(zip(trials, both, strict=True)):
        result = done.get((index, ""))
        verdict = {"verdict": "forced" if result else "out of memory", "generation": ""}
        record = trial_record(
            trial, pair.prompt, verdict | {"steps": len(pair.steps) * bool(result)}
        )
        record["corrupted"] = codec.decode([pair.corrupted[i] for i in pair.prompt.needle]).strip()
        record["against"] = "the mean logit" if pair.rival is None else codec.decode([pair.rival])
        records.append(record | {"gap": result and result["gap"]})
    if sum(result["gap"] for result in done.values()) <= 0:
        warn(
            "Corrupting the needle does not lower the answer's logit on average, so patching has "
            "nothing to recover: check that the model can do these trials."
        )
    return torch.stack([torch.as_tensor(done[cell]["value"]) for cell in sorted(done)]), records


def patch_heads(
    model: Any,
    trials: Iterable[Trial],
    *,
    positions: str = "answer",
    exact: bool = True,
    corruption: Corruption = "fact",
    seed: int = 0,
    progress: bool = True,
) -> HeadScores:
    """The logit difference that each head's clean output recovers in a corrupted run.

    Every trial counts, with its expected answer. `.trials` shows each corruption, and the `gap`
    between the clean and the corrupted run.

    Args:
        positions: Restore the head at the "answer" positions, or at "all".
        exact: If False, estimate every head from one gradient (attribution patching).
        corruption: "fact" puts another fact of the same token length into a built-in needle, and
            sets the two answers against each other. Where there is none, and with "filler", prose
            overwrites the needle and the answer is set against the mean logit. Or give trials of
            your own that differ from `trials` in the needle alone.
    """
    return heads(model, trials, positions, exact, corruption, seed, Work(Plan(), progress))


def heads(
    model: Any,
    trials: Iterable[Trial],
    positions: str,
    exact: bool,
    corruption: Corruption,
    seed: int,
    work: Work,
) -> HeadScores:
    one_of("positions", positions, POSITIONS)
    net, trials = connect(model), some_trials(trials)
    warn_if_coarse(net)

    def start(pair: Pair) -> int:
        return pair.steps[0] if positions == "answer" else pair.changed[0]

    def measure(pair: Pair, clean: Replay, corrupted: Replay) -> Float[Tensor, "layer head"]:
        z = clean.record(["z"])
        if exact:
            edits = [[Edit(site, z[site], head)] for site, head in product(z, range(net.n_heads))]
            return corrupted.effects(edits).mean(-1).unflatten(0, (net.n_layers, -1))
        gradients, before = corrupted.gradients(), corrupted.record(["z"])
        change = torch.stack([(z[site].float() - before[site]).to(gradients) for site in z])
        return einsum(gradients, change, "l pos h d, l pos h d -> l h") / len(pair.steps)

    method = "attribution_" * (not exact) + "patching" + "_all" * (positions == "all")
    per_trial, records = _over_pairs(net, trials, corruption, seed, work, method, start, measure)
    kind = corruption if isinstance(corruption, str) else "given"
    meta = provenance(net, trials, seed) | {"positions": positions, "corruption": kind}
    return HeadScores._from_trials(per_trial, records, "trials", method, meta)


class ResidualPatching(Shown):
    """Where the needle's content is, layer by layer.

    Attributes:
        trials: Each trial's corruption, and the `gap` that it opened.
    """

    _SITES = ("needle", "answer")

    def __init__(
        self, effects: Float[Tensor, "trial 2 layer"], records: Records, seed: int
    ) -> None:
        self.trials = pd.DataFrame(records).drop(columns=["ties", "generation"])
        self._effects, self._seed = effects, seed

    def to_frame(self) -> pd.DataFrame:
        """`site, layer, recovered, low, high`: the share of the mean gap that returns when the
        layer's input is restored at the needle or at the answer, with a 95% interval."""
        gaps = torch.tensor(self.trials["gap"].dropna().tolist())[:, None, None]
        means = [resampled_means(x, self._seed) for x in (self._effects, gaps)]
        table = torch.cat(
            [(self._effects.mean(0) / gaps.mean())[None], interval(means[0] / means[1])]
        )
        rows = [
            (site, layer, *table[:, i, layer].tolist())
            for i, site in enumerate(self._SITES)
            for layer in range(table.shape[2])
        ]
        return pd.DataFrame(rows, columns=["site", "layer", "recovered", "low", "high"])

    def plot(self) -> Figure:
        """Where the two lines cross, the content has moved from the needle to the answer."""
        title, subtitle = "Residual patching", "Bands: 95% intervals over trials"
        return figures.curves(self.to_frame(), title, subtitle, "input of layer", "share recovered")

    def _summary(self) -> Summary:
        table = self.to_frame().pivot(index="layer", columns="site", values="recovered")
        ahead = table.index[table["answer"] > table["needle"]]
        note = (
            f"The answer position first recovers more than the needle at the input of layer "
            f"{ahead[0]}."
            if len(ahead)
            else "The needle recovers more than the answer position at every layer's input."
        )
        shown = table[list(self._SITES)].rename_axis(columns=None).reset_index()
        title = "Share of the logit difference that a layer's input recovers"
        return Summary(title, shown[:: -(-len(shown) // 10)], [note])


def patch_residual(
    model: Any,
    trials: Iterable[Trial],
    *,
    corruption: Corruption = "fact",
    seed: int = 0,
    progress: bool = True,
) -> ResidualPatching:
    """Restore each layer's input at the needle, and at the answer. Options as in `patch_heads`."""
    return residual(model, trials, corruption, seed, Work(Plan(), progress))


def residual(
    model: Any, trials: Iterable[Trial], corruption: Corruption, seed: int, work: Work
) -> ResidualPatching:
    net, trials = connect(model), some_trials(trials)

    def start(pair: Pair) -> int:
        return pair.changed[0]

    def measure(pair: Pair, clean: Replay, corrupted: Replay) -> Float[Tensor, "2 layer"]:
        inputs, at = clean.record(["input"]), torch.arange(start(pair), len(pair.clean))
        needle = torch.isin(at, torch.tensor(pair.prompt.needle))
        at_needle = corrupted.effects([[Edit(s, x, positions=needle)] for s, x in inputs.items()])
        skip = pair.steps[0] - start(pair)
        at_answer = corrupted.from_column(skip).effects(
            [[Edit(s, x[skip:])] for s, x in inputs.items()]
        )
        return torch.stack([at_needle, at_answer]).mean(-1)

    found = _over_pairs(net, trials, corruption, seed, work, "residual_patching", start, measure)
    return ResidualPatching(*found, seed)
