"""Patching on trials, with a record of each trial's corruption."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from locos_tl.circuits.restoring import Restoring
from locos_tl.data.pair import Pair
from locos_tl.data.prompts import forcing_note
from locos_tl.data.trial import Trial
from locos_tl.errors import warn
from locos_tl.model.running.cached_batch import Batching
from locos_tl.model.text.tokenizer import Tokenizer
from locos_tl.rankings.sample import TrialRecord
from locos_tl.retrieval.scoring.gathering import unscored_records
from locos_tl.runs.runner import Runner

NOTHING_TO_RECOVER = (
    "Corrupting the needle does not lower the answer's logit on average, so patching has nothing "
    "to recover: check that the model can do these trials."
)


class Measurement(NamedTuple):
    """One kind of patching. Its metric is from before any soft-cap, as the direct path's is."""

    name: str
    over: str
    exact: bool
    places: Callable[[Pair], list[list[int]]]  # sets of positions, each restored at once
    shaped: Callable[[Float[Tensor, "place component"]], Tensor]


class Measured(NamedTuple):
    per_trial: Float[Tensor, "trial *shape"]
    records: list[TrialRecord]  # each with its corruption, and the `gap` that it opened
    notes: list[str]


def measure_pairs(
    tokenizer: Tokenizer,
    trials: Sequence[Trial],
    pairs: Sequence[Pair],
    measurement: Measurement,
    runner: Runner,
) -> Measured:
    def measure(index: int, batching: Batching) -> dict[str, Any]:
        pair = pairs[index]
        restoring = Restoring(measurement.over, measurement.exact, Pair.before_the_cap)
        found = restoring.measure(tokenizer.view, batching, pair, measurement.places(pair))
        return found | {"value": measurement.shaped(found["value"]).cpu()}

    prompts = [pair.prompt for pair in pairs]
    results, notes = runner.map(
        measurement.name, tokenizer.view, prompts, measure, inputs=lambda i: pairs[i].content
    )
    records = unscored_records(trials, prompts)
    for index, (record, pair) in enumerate(zip(records, pairs, strict=True)):
        record["corrupted"] = tokenizer.decode(
            [pair.corrupted[i] for i in pair.named["needle"]]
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
