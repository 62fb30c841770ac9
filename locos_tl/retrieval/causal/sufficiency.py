"""`sufficiency_curve`: are the top heads enough, if all others are ablated?"""

from collections.abc import Iterable, Sequence
from dataclasses import asdict

from locos_tl.defaults import MAX_NEW_TOKENS, THINKING_BUDGET
from locos_tl.errors import InputError, checked_seed, one_of, whole_number
from locos_tl.heads import Head
from locos_tl.model.checking.self_check import checked_view
from locos_tl.model.text.reply import Limits
from locos_tl.model.text.tokenizer import Tokenizer
from locos_tl.model.view.identity import describe
from locos_tl.model.view.protocol import Model
from locos_tl.model.view.undo import borrows_model
from locos_tl.retrieval.causal.ablation_curve import ablation_design
from locos_tl.retrieval.causal.calibration import Calibration, calibrate, check_options
from locos_tl.retrieval.causal.controls import control_heads
from locos_tl.retrieval.causal.curve import Axis, Curve, own_metric
from locos_tl.retrieval.causal.rankings import Rankings, counts_for, held_out, named, rank_heads
from locos_tl.retrieval.causal.sweep import Conditions, Sweep, as_table
from locos_tl.retrieval.data.prompts import forcing_note, tokenise
from locos_tl.retrieval.data.trial import Trial, own_seed
from locos_tl.retrieval.data.trials import data_name, some_trials
from locos_tl.runs.runner import Runner


@borrows_model
def sufficiency_curve(
    model: Model,
    trials: Iterable[Trial],
    rankings: Rankings,
    *,
    keep: Sequence[int] | None = None,
    calibrate_on: Calibration | None = None,
    positions: str = "answer",
    from_layer: int = 0,
    site: str = "query",
    mode: str = "mean",
    max_new_tokens: int = MAX_NEW_TOKENS,
    thinking_budget: int = THINKING_BUDGET,
    seed: int = 0,
    batch_size: int | None = None,
    chunk_size: int | None = None,
    progress: bool = True,
) -> Curve:
    """Keep each ranking's top heads, or as many random ones, and ablate the rest.

    A model cannot read at all without its early heads, so the ablation has a scope.

    Args:
        keep: The numbers of heads to keep, of those in that scope; 0, 5, 10 and 20 by default.
        positions: Ablate from the prompt's last token on ("answer"), or at "all" positions.
        from_layer: Leave the layers below this one as they are.

    The other options are those of `ablation_curve`.
    """
    runner = Runner(batch_size, chunk_size, progress)
    limits = Limits(max_new_tokens, thinking_budget)
    seed = checked_seed(seed)
    check_options(site, mode)
    one_of("positions", positions, ("answer", "all"))
    trials = some_trials(trials)
    rankings = named(rankings)
    view = checked_view(model)
    tokenizer = Tokenizer(view)
    from_layer = whole_number("from_layer", from_layer, maximum=view.attention_layers[-1])
    scope = [head for head in view.heads if head.layer >= from_layer]
    counts = counts_for(view, keep, "keep")
    prompts = tokenise(tokenizer, trials)
    ranked, notes = rank_heads(view, rankings, counts)

    def all_but(kept: Sequence[Head]) -> list[Head]:
        return sorted(set(scope) - set(kept))

    conditions: Conditions = {("none", 0): [[] for _ in trials]}
    for name, heads in ranked.items():
        in_scope = [head for head in heads if head.layer >= from_layer]
        if len(in_scope) < counts[-1]:
            raise InputError(
                f"keep={counts[-1]} is more than the {len(in_scope)} heads of {name!r} from layer "
                f"{from_layer} on: lower it."
            )
        for count in counts:
            conditions[name, count] = [all_but(in_scope[:count])] * len(trials)
    for count in counts:
        draws = [own_seed(trial, seed) for trial in trials]
        drawn = [control_heads("random", [], count, scope, draw) for draw in draws]
        conditions["random", count] = [all_but(heads) for heads in drawn]

    calibrated = calibrate(view, site, mode, calibrate_on, runner)
    is_held_out = held_out(trials, rankings.values(), calibrated.prompts)
    sweep = Sweep(
        tokenizer, limits, calibrated.replacement, runner, at_answer=positions == "answer"
    )
    table, lost = as_table(trials, [sweep.run("sufficiency", prompts, conditions)], is_held_out)
    meta = {
        **describe(view),
        **asdict(limits),
        "data": data_name(trials),
        "k": counts,
        "site": site,
        "mode": mode,
        "positions": positions,
        "from_layer": from_layer,
        "controls": ["random"],
        "seed": seed,
        "reference": "locos" if "locos" in ranked else next(iter(ranked)),
        "notes": notes + lost + forcing_note(prompts),
        "metric": own_metric(trials),
    }
    where = "the answer" if positions == "answer" else "every position"
    layers = f" from layer {from_layer} on" if from_layer else ""
    title = f"{mode.capitalize()} ablation of the {site} of the other heads{layers}, at {where}"
    design = ablation_design(title, Axis("keep", "heads kept (keep)"))
    return Curve(table.rename(columns={"k": "keep"}), meta, design)
