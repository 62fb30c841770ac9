"""What both kinds of patching share: a clean run and a corrupted one of each trial."""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from locos_tl.errors import warn
from locos_tl.model.intervening.replay import Replay
from locos_tl.model.running.cached_batch import Batching
from locos_tl.model.running.prefill import prefill
from locos_tl.model.running.whole import by_pass
from locos_tl.model.text.tokenizer import Tokenizer
from locos_tl.model.view.model_view import ModelView
from locos_tl.rankings.sample import TrialRecord
from locos_tl.retrieval.data.corruption import Pair
from locos_tl.retrieval.data.prompts import forcing_note
from locos_tl.retrieval.data.trial import Trial
from locos_tl.retrieval.scoring.gathering import unscored_records
from locos_tl.runs.runner import Runner

NOTHING_TO_RECOVER = (
    "Corrupting the needle does not lower the answer's logit on average, so patching has nothing "
    "to recover: check that the model can do these trials."
)


class Measurement(NamedTuple):
    """One kind of patching."""

    name: str
    start: Callable[[Pair], int]  # the first position that it may edit
    measure: Callable[[Pair, Replay, Replay], Tensor]  # of the clean and the corrupted run


class Measured(NamedTuple):
    per_trial: Float[Tensor, "trial *shape"]
    records: list[TrialRecord]  # each with its corruption, and the `gap` that it opened
    notes: list[str]


def replays(view: ModelView, batching: Batching, pair: Pair, start: int) -> tuple[Replay, Replay]:
    """The clean run and the corrupted one, from position `start` on."""
    if pair.rival is None:
        against = view.mean_unembedding
    else:
        against = view.unembedding(torch.tensor(pair.rival))
    directions = view.unembedding(torch.tensor(pair.targets)) - against
    columns = [step - start for step in pair.steps]
    clean, corrupted = prefill(view, batching, [pair.clean[:start], pair.corrupted[:start]])
    return (
        Replay(clean, pair.clean[start:], columns, directions),
        Replay(corrupted, pair.corrupted[start:], columns, directions),
    )


def measure_pairs(
    tokenizer: Tokenizer,
    trials: Sequence[Trial],
    pairs: Sequence[Pair],
    measurement: Measurement,
    runner: Runner,
) -> Measured:
    def measure(index: int, batching: Batching) -> dict[str, Any]:
        pair = pairs[index]
        gaps = []
        values = []
        for steps in by_pass(tokenizer.view, pair.steps):
            part = pair.at_steps(steps)
            clean, corrupted = replays(tokenizer.view, batching, part, measurement.start(pair))
            gaps.append(float((clean.metric - corrupted.metric).mean()))
            values.append(measurement.measure(pair, clean, corrupted).cpu())
        return {"gap": fmean(gaps), "value": torch.stack(values).mean(0)}

    prompts = [pair.prompt for pair in pairs]
    results, notes = runner.map(
        measurement.name, tokenizer.view, prompts, measure, inputs=lambda i: pairs[i].content
    )
    records = unscored_records(trials, prompts)
    for index, (record, pair) in enumerate(zip(records, pairs, strict=True)):
        record["corrupted"] = tokenizer.decode(
            [pair.corrupted[i] for i in pair.prompt.needle]
        ).strip()
        record["against"] = (
            "the mean logit" if pair.rival is None else tokenizer.decode([pair.rival])
        )
        record["corruption"] = pair.kind
        record["gap"] = None
        if index in results:
            record["gap"] = results[index]["gap"]
            record["verdict"] = "forced"
            record["steps"] = len(pair.steps)
    if sum(result["gap"] for result in results.values()) <= 0:
        warn(NOTHING_TO_RECOVER)
        notes.append(NOTHING_TO_RECOVER)
    per_trial = torch.stack([torch.as_tensor(result["value"]) for result in results.values()])
    return Measured(per_trial, records, notes + forcing_note(prompts))
