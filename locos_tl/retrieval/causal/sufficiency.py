"""`sufficiency_curve`: are the top heads enough, if all others are ablated?"""

from collections.abc import Sequence

from locos_tl.curves.curve import Curve
from locos_tl.curves.design import Axis
from locos_tl.data.task import TaskLike
from locos_tl.defaults import MAX_NEW_TOKENS, THINKING_BUDGET
from locos_tl.errors import InputError, one_of, whole_number
from locos_tl.heads import Head
from locos_tl.model.text.reply import Limits
from locos_tl.model.view.protocol import Model
from locos_tl.model.view.undo import borrows_model
from locos_tl.retrieval.causal.calibration import Calibration
from locos_tl.retrieval.causal.controls import control_heads
from locos_tl.retrieval.causal.head_sweep import Conditions, HeadSweep, ablation_design
from locos_tl.retrieval.causal.rankings import Rankings, counts_for, named, rank_heads
from locos_tl.runs.runner import Runner


@borrows_model
def sufficiency_curve(
    model: Model,
    trials: TaskLike,
    rankings: Rankings,
    *,
    keep: Sequence[int] | None = None,
    calibrate_on: Calibration | None = None,
    positions: str | None = None,
    from_layer: int = 0,
    site: str | None = None,
    mode: str | None = None,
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
        positions: Ablate from the prompt's last token on ("answer"), or at "all" positions. The
            first is the default for trials, and the second for a task.
        from_layer: Leave the layers below this one as they are.

    The other options are those of `ablation_curve`.
    """
    limits = Limits(max_new_tokens, thinking_budget)
    rankings = named(rankings)
    runner = Runner(model, seed, batch_size, chunk_size, progress)
    view = runner.view
    sweep = HeadSweep(runner, trials, site, mode, calibrate_on, limits)
    positions = positions or ("all" if sweep.is_task else "answer")
    one_of("positions", positions, ("answer", "all"))
    from_layer = whole_number("from_layer", from_layer, maximum=view.attention_layers[-1])
    scope = [head for head in view.heads if head.layer >= from_layer]
    counts = counts_for(view, keep, "keep")
    ranked = rank_heads(runner, rankings, counts)

    def all_but(kept: Sequence[Head]) -> tuple[Head, ...]:
        return tuple(sorted(set(scope) - set(kept)))

    conditions: Conditions = {}
    for name, heads in ranked.items():
        in_scope = [head for head in heads if head.layer >= from_layer]
        if len(in_scope) < counts[-1]:
            raise InputError(
                f"keep={counts[-1]} is more than the {len(in_scope)} heads of {name!r} from layer "
                f"{from_layer} on: lower it."
            )
        for count in counts:
            conditions[name, count] = sweep.in_every_trial(all_but(in_scope[:count]))
    for count in counts:
        drawn = [control_heads("random", [], count, scope, own) for own in sweep.seeds]
        conditions["random", count] = [all_but(heads) for heads in drawn]

    where = "the answer" if positions == "answer" else "every position"
    layers = f" from layer {from_layer} on" if from_layer else ""
    title = f"{sweep.title} of the other heads{layers}, at {where}"
    return sweep.curve(
        "sufficiency",
        ablation_design(title, Axis("keep", "heads kept (keep)"), sweep.is_task),
        conditions,
        rankings,
        at_answer=positions == "answer",
        controls=["random"],
        k=counts,
        positions=positions,
        from_layer=from_layer,
    )
