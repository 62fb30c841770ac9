"""Patching on trials, with a record of each trial's corruption."""

from collections.abc import Sequence

from locos_tl.circuits.restoring import Restored
from locos_tl.data.pair import Pair
from locos_tl.data.trial import Trial
from locos_tl.model.text.tokenizer import Tokenizer
from locos_tl.rankings.sample import TrialRecord
from locos_tl.retrieval.scoring.gathering import unscored_records


def corruption_records(
    tokenizer: Tokenizer, trials: Sequence[Trial], pairs: Sequence[Pair], restored: Restored
) -> list[TrialRecord]:
    """Each trial's corruption, and the gap that it opened."""
    gaps = dict(zip(restored.indices, restored.gaps.tolist(), strict=True))
    records = unscored_records(trials, [pair.prompt for pair in pairs])
    for index, (record, pair) in enumerate(zip(records, pairs, strict=True)):
        needle = [pair.corrupted[position] for position in pair.named["needle"]]
        record["corrupted"] = tokenizer.decode(needle).strip()
        record["against"] = "the mean logit"
        if pair.rival is not None:
            record["against"] = tokenizer.decode([pair.rival])
        record["corruption"] = pair.kind
        record["gap"] = gaps.get(index)
        if index in gaps:
            record["verdict"] = "forced"
            record["steps"] = len(pair.steps)
    return records
