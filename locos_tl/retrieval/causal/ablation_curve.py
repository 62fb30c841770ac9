"""`ablation_curve`: from rankings to conditions, through the sweep, to a curve."""

from collections.abc import Sequence
from itertools import product

from locos_tl.curves.curve import Curve
from locos_tl.curves.design import Axis
from locos_tl.data.task import TaskLike
from locos_tl.defaults import MAX_NEW_TOKENS, THINKING_BUDGET
from locos_tl.errors import one_of, whole_number
from locos_tl.model.text.reply import Limits, ReplyEnd
from locos_tl.model.view.protocol import Model
from locos_tl.model.view.undo import borrows_model
from locos_tl.retrieval.causal.calibration import Calibration
from locos_tl.retrieval.causal.controls import (
    CONTROLS,
    HEAD_CONTROLS,
    control_heads,
    unmatched_note,
)
from locos_tl.retrieval.causal.head_sweep import Conditions, HeadSweep, ablation_design
from locos_tl.retrieval.causal.rankings import Rankings, counts_for, leading, named, rank_heads
from locos_tl.runs.runner import Runner

_MAX_DRAWS = 100


@borrows_model
def ablation_curve(
    model: Model,
    trials: TaskLike,
    rankings: Rankings,
    *,
    k: Sequence[int] | None = None,
    calibrate_on: Calibration | None = None,
    site: str | None = None,
    mode: str | None = None,
    controls: Sequence[str] | None = None,
    random_draws: int | None = None,
    max_new_tokens: int = MAX_NEW_TOKENS,
    thinking_budget: int = THINKING_BUDGET,
    end_at: ReplyEnd = "line",
    seed: int = 0,
    batch_size: int | None = None,
    chunk_size: int | None = None,
    progress: bool = True,
) -> Curve:
    """Ablate each ranking's top k heads, and measure held-out trials' replies or a task's metric.

    On a task, a head's output is replaced by that of the corrupted prompt. With `mode="mean"` it is
    its mean at that position, over the prompts of `calibrate_on` that have as many tokens; by
    default, the task's corrupted ones. `score` is then the metric, and `share` that of the gap.

    Args:
        rankings: From name to `HeadScores`, or to a list of heads with the best first.
        k: The numbers of heads to ablate; 0, 5, 10 and 20 by default.
        controls: Of "random", "layer_matched" and "bottom", which ablate other heads; the last two
            refer to the ranking named locos, or else to the first. Also "no_needle", and
            "wrong_question", which asks another trial's question of the same context. By default,
            all that the trials allow; a task has neither of the last two.
        random_draws: Draw the random heads this many times for all trials, as the paper does, and
            show each draw. By default every trial has a draw of its own.
        seed: For the random controls and the bootstrap.

    `site`, `mode` and `calibrate_on` are those of `ablate`; the rest those of `score_heads`.
    """
    limits = Limits(max_new_tokens, thinking_budget, end_at)
    asked_for = [] if controls is None else _checked_controls(controls)
    controls = list(CONTROLS if controls is None else asked_for)
    rankings = named(rankings)
    runner = Runner(model, seed, batch_size, chunk_size, progress)
    view = runner.view
    sweep = HeadSweep(runner, trials, site, mode, calibrate_on, limits)
    counts = counts_for(view, k)
    ranked = rank_heads(runner, rankings, counts)

    reference = leading(ranked)
    if "bottom" in controls and len(ranked[reference]) < len(view.heads):
        controls.remove("bottom")
        runner.notes.append(f"No bottom control: {reference} does not rank every head.")
    if relative := [name for name in controls if name in ("layer_matched", "bottom")]:
        runner.notes.append(f"Reference for {' and '.join(relative)}: the {reference} ranking.")
    if "layer_matched" in controls:
        runner.notes += unmatched_note(ranked[reference], counts, view.n_heads)

    conditions: Conditions = {}
    for (name, heads), count in product(ranked.items(), counts):
        conditions[name, count] = sweep.in_every_trial(heads[:count])
    draws = _draws(controls, sweep.seeds, runner.seed, random_draws)
    for (name, (control, seeds)), count in product(draws.items(), counts):
        drawn = [control_heads(control, ranked[reference], count, view.heads, x) for x in seeds]
        conditions[name, count] = [tuple(heads) for heads in drawn]

    design = ablation_design(sweep.title, Axis("k", "heads ablated (k)"), sweep.is_task)
    levels = sweep.levels(controls, asked_for)
    return sweep.curve(
        "ablation", design, conditions, rankings, levels=levels, k=counts, controls=list(draws)
    )


def _checked_controls(controls: Sequence[str]) -> list[str]:
    listed = [controls] if isinstance(controls, str) else list(dict.fromkeys(controls))
    for control in listed:
        one_of("control", control, CONTROLS)
    return listed


def _draws(
    controls: list[str], own_seeds: list[str], seed: int, random_draws: int | None
) -> dict[str, tuple[str, list[str]]]:
    """From a curve's name to its kind of control, and the seed of each trial's draw."""
    draws = {}
    for control in controls:
        if control == "random" and random_draws is not None:
            for draw in range(1, whole_number("random_draws", random_draws, 1, _MAX_DRAWS) + 1):
                draws[f"random_{draw}"] = (control, [f"{seed} draw {draw}"] * len(own_seeds))
        elif control in HEAD_CONTROLS:
            draws[control] = (control, own_seeds)
    return draws
