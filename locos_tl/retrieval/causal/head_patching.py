"""Activation patching: corrupt the needle, restore one head's clean output, see what returns."""

from collections.abc import Iterable

from locos_tl.circuits.restoring import Restoring
from locos_tl.data.corruption import Corruption, pairs
from locos_tl.data.pair import Pair
from locos_tl.data.prompts import forcing_note
from locos_tl.data.trial import Trial
from locos_tl.data.trials import some_trials
from locos_tl.errors import checked_seed, one_of
from locos_tl.model.checking.self_check import checked_view
from locos_tl.model.text.tokenizer import Tokenizer
from locos_tl.model.view.protocol import Model
from locos_tl.model.view.undo import borrows_model
from locos_tl.rankings.head_scores import HeadScores, from_sample
from locos_tl.rankings.sample import Sample
from locos_tl.retrieval.causal.pairs import corruption_records
from locos_tl.retrieval.scoring.gathering import provenance
from locos_tl.runs.runner import Runner

POSITIONS = ("answer", "all")


@borrows_model
def patch_heads(
    model: Model,
    trials: Iterable[Trial],
    *,
    positions: str = "answer",
    exact: bool = True,
    corruption: Corruption = "fact",
    seed: int = 0,
    batch_size: int | None = None,
    chunk_size: int | None = None,
    progress: bool = True,
) -> HeadScores:
    """The logit difference that each head's clean output recovers in a corrupted run.

    Every trial counts, with its expected answer teacher-forced. `.trials` shows each corruption,
    and the `gap` between the clean and the corrupted run.

    Args:
        positions: Restore the head at the "answer" positions, or at "all".
        exact: If False, estimate all heads at once, as `patch` does.
        corruption: "fact" puts another fact of the same token length into a built-in needle, and
            sets the two answers against each other. Where there is none, and with "filler", prose
            overwrites the needle and the answer is set against the mean logit. Or give trials of
            your own that differ from `trials` in the needle alone.
    """
    runner = Runner(batch_size, chunk_size, progress, in_float32=True)
    one_of("positions", positions, POSITIONS)
    seed = checked_seed(seed)
    trials = some_trials(trials)
    tokenizer = Tokenizer(checked_view(model))
    method = "patching" if exact else "attribution_patching"
    if positions == "all":
        method += "_all"

    both = pairs(tokenizer, trials, corruption, seed)
    places = [
        [x.named["answer"] if positions == "answer" else list(range(len(x.clean)))] for x in both
    ]
    restoring = Restoring("heads", exact, Pair.before_the_cap)
    restored = restoring.run(method, tokenizer.view, runner, both, places)
    notes = restored.notes + forcing_note([pair.prompt for pair in both])
    meta = provenance(tokenizer.view, trials, seed, notes)
    meta["positions"] = positions
    meta["corruption"] = ", ".join(sorted({pair.kind for pair in both}))
    records = corruption_records(tokenizer, trials, both, restored)
    return from_sample(Sample(restored.effects[:, 0], records, "trials"), method, meta)
