"""`sufficiency_curve`: are the top heads enough, if all others are ablated?"""

from collections.abc import Sequence

from locos_tl.curves.curve import Curve
from locos_tl.curves.design import Axis
from locos_tl.data.task import TaskLike
from locos_tl.defaults import MAX_NEW_TOKENS, THINKING_BUDGET
from locos_tl.errors import InputError, checked_seed, one_of, whole_number
from locos_tl.heads import Head
from locos_tl.model.checking.self_check import checked_view
from locos_tl.model.text.reply import Limits
from locos_tl.model.text.tokenizer import Tokenizer
from locos_tl.model.view.protocol import Model
from locos_tl.model.view.undo import borrows_model
from locos_tl.retrieval.causal.calibration import Calibration
from locos_tl.retrieval.causal.controls import control_heads
from locos_tl.retrieval.causal.head_sweep import HeadSweep
from locos_tl.retrieval.causal.rankings import Rankings, counts_for, named, rank_heads
from locos_tl.retrieval.causal.sweep import Conditions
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
    runner = Runner(batch_size, chunk_size, progress)
    limits = Limits(max_new_tokens, thinking_budget)
    seed = checked_seed(seed)
    rankings = named(rankings)
    view = checked_view(model)
    sweep = HeadSweep(Tokenizer(view), trials, site, mode, runner, seed)
    positions = positions or ("all" if sweep.is_task else "answer")
    one_of("positions", positions, ("answer", "all"))
    from_layer = whole_number("from_layer", from_layer, maximum=view.attention_layers[-1])
    scope = [head for head in view.heads if head.layer >= from_layer]
    counts = counts_for(view, keep, "keep")
    ranked, notes = rank_heads(view, rankings, counts)

    def all_but(kept: Sequence[Head]) -> list[Head]:
        return sorted(set(scope) - set(kept))

    conditions: Conditions = {("none", 0): [[] for _ in sweep.seeds]}
    for name, heads in ranked.items():
        in_scope = [head for head in heads if head.layer >= from_layer]
        if len(in_scope) < counts[-1]:
            raise InputError(
                f"keep={counts[-1]} is more than the {len(in_scope)} heads of {name!r} from layer "
                f"{from_layer} on: lower it."
            )
        for count in counts:
            conditions[name, count] = [all_but(in_scope[:count])] * len(sweep.seeds)
    for count in counts:
        drawn = [control_heads("random", [], count, scope, own) for own in sweep.seeds]
        conditions["random", count] = [all_but(heads) for heads in drawn]

    meta = {
        "k": counts,
        "positions": positions,
        "from_layer": from_layer,
        "controls": ["random"],
        "reference": "locos" if "locos" in ranked else next(iter(ranked)),
        "notes": notes,
    }
    where = "the answer" if positions == "answer" else "every position"
    layers = f" from layer {from_layer} on" if from_layer else ""
    return sweep.curve(
        "sufficiency",
        conditions,
        rankings,
        title=f"{sweep.title} of the other heads{layers}, at {where}",
        axis=Axis("keep", "heads kept (keep)"),
        meta=meta,
        calibrate_on=calibrate_on,
        limits=limits,
        at_answer=positions == "answer",
    )
