"""Activation patching: corrupt the needle, restore one head's clean output, see what returns."""

from collections.abc import Iterable

from jaxtyping import Float
from torch import Tensor

from locos_tl.data.corruption import Corruption, pairs
from locos_tl.data.pair import Pair
from locos_tl.data.trial import Trial
from locos_tl.data.trials import some_trials
from locos_tl.errors import checked_seed, one_of
from locos_tl.model.checking.self_check import checked_view
from locos_tl.model.intervening.replay import warn_if_coarse
from locos_tl.model.text.tokenizer import Tokenizer
from locos_tl.model.view.protocol import Model
from locos_tl.model.view.undo import borrows_model
from locos_tl.rankings.head_scores import HeadScores, from_sample
from locos_tl.rankings.sample import Sample
from locos_tl.retrieval.causal.pairs import Measurement, measure_pairs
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
        exact: If False, estimate every head from one gradient (attribution patching).
        corruption: "fact" puts another fact of the same token length into a built-in needle, and
            sets the two answers against each other. Where there is none, and with "filler", prose
            overwrites the needle and the answer is set against the mean logit. Or give trials of
            your own that differ from `trials` in the needle alone.
    """
    runner = Runner(batch_size, chunk_size, progress)
    one_of("positions", positions, POSITIONS)
    seed = checked_seed(seed)
    trials = some_trials(trials)
    tokenizer = Tokenizer(checked_view(model))
    warn_if_coarse(tokenizer.view)
    method = "patching" if exact else "attribution_patching"
    if positions == "all":
        method += "_all"

    def places(pair: Pair) -> list[list[int]]:
        return [pair.named["answer"] if positions == "answer" else list(range(len(pair.clean)))]

    def as_grid(effects: Float[Tensor, "1 head"]) -> Float[Tensor, "layer head"]:
        return tokenizer.view.by_layer(effects.reshape(-1, tokenizer.view.n_heads))

    measurement = Measurement(method, "heads", exact, places, as_grid)
    both = pairs(tokenizer, trials, corruption, seed)
    per_trial, records, notes = measure_pairs(tokenizer, trials, both, measurement, runner)
    meta = provenance(tokenizer.view, trials, seed, notes)
    meta["positions"] = positions
    meta["corruption"] = ", ".join(sorted({pair.kind for pair in both}))
    return from_sample(Sample(per_trial, records, "trials"), method, meta)
