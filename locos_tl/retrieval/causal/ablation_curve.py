"""`ablation_curve`: from rankings to conditions, through the sweep, to a curve."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict

from locos_tl.defaults import MAX_NEW_TOKENS, THINKING_BUDGET
from locos_tl.errors import checked_seed, one_of, warn, whole_number
from locos_tl.model.checking.self_check import checked_view
from locos_tl.model.text.reply import Limits, ReplyEnd
from locos_tl.model.text.tokenizer import Tokenizer
from locos_tl.model.view.identity import describe
from locos_tl.model.view.protocol import Model
from locos_tl.model.view.undo import borrows_model
from locos_tl.retrieval.causal.calibration import Calibration, calibrate, check_options
from locos_tl.retrieval.causal.controls import CONTROLS, HEAD_CONTROLS, control_heads
from locos_tl.retrieval.causal.curve import Axis, Curve, Design, own_metric
from locos_tl.retrieval.causal.rankings import Rankings, counts_for, held_out, named, rank_heads
from locos_tl.retrieval.causal.sweep import Conditions, Sweep, as_table
from locos_tl.retrieval.data.judge import unanswered
from locos_tl.retrieval.data.prompts import forcing_note, tokenise
from locos_tl.retrieval.data.trial import Trial, own_seed
from locos_tl.retrieval.data.trials import data_name, some_trials
from locos_tl.runs.runner import Runner

_MAX_DRAWS = 100


@borrows_model
def ablation_curve(
    model: Model,
    trials: Iterable[Trial],
    rankings: Rankings,
    *,
    k: Sequence[int] | None = None,
    calibrate_on: Calibration | None = None,
    site: str = "query",
    mode: str = "mean",
    controls: Sequence[str] = CONTROLS,
    random_draws: int | None = None,
    max_new_tokens: int = MAX_NEW_TOKENS,
    thinking_budget: int = THINKING_BUDGET,
    end_at: ReplyEnd = "line",
    seed: int = 0,
    batch_size: int | None = None,
    chunk_size: int | None = None,
    progress: bool = True,
) -> Curve:
    """Ablate each ranking's top k heads and measure the greedy replies on held-out trials.

    Args:
        rankings: From name to `HeadScores`, or to a list of heads with the best first.
        k: The numbers of heads to ablate; 0, 5, 10 and 20 by default.
        controls: Of "random", "layer_matched", "bottom" and "no_needle". The middle two refer to
            the ranking named locos, or else to the first.
        random_draws: Draw the random heads this many times for all trials, as the paper does, and
            show each draw. By default every trial has a draw of its own.
        seed: For the random controls and the bootstrap.

    `site`, `mode` and `calibrate_on` are those of `ablate`; the rest those of `score_heads`.
    """
    runner = Runner(batch_size, chunk_size, progress)
    limits = Limits(max_new_tokens, thinking_budget, end_at)
    seed = checked_seed(seed)
    check_options(site, mode)
    controls = _checked_controls(controls)
    trials = some_trials(trials)
    rankings = named(rankings)
    view = checked_view(model)
    tokenizer = Tokenizer(view)
    counts = counts_for(view, k)
    prompts = tokenise(tokenizer, trials)
    ranked, notes = rank_heads(view, rankings, counts)
    reference = "locos" if "locos" in ranked else next(iter(ranked))
    if "bottom" in controls and len(ranked[reference]) < len(view.heads):
        controls.remove("bottom")
        notes.append(f"No bottom control: {reference} does not rank every head.")

    unablated: list[list[tuple[int, int]]] = [[] for _ in trials]
    conditions: Conditions = {("none", 0): unablated}
    for name, heads in ranked.items():
        for count in counts:
            conditions[name, count] = [heads[:count]] * len(trials)
    draws = _draws(controls, trials, seed, random_draws)
    for name, (control, seeds) in draws.items():
        for count in counts:
            conditions[name, count] = [
                control_heads(control, ranked[reference], count, view.heads, own) for own in seeds
            ]

    calibrated = calibrate(view, site, mode, calibrate_on, runner)
    is_held_out = held_out(trials, rankings.values(), calibrated.prompts)
    sweep = Sweep(tokenizer, limits, calibrated.replacement, runner)
    parts = [sweep.run("ablation", prompts, conditions)]
    if "no_needle" in controls and all(trial.spans for trial in trials):
        bare = tokenise(tokenizer, trials, needles=False)
        parts.append(sweep.run("ablation_no_needle", bare, {("no_needle", 0): unablated}))
    table, lost = as_table(trials, parts, is_held_out)

    verdicts = table.loc[table["method"] == "none", "verdict"].tolist()
    if verdicts.count("empty") > len(verdicts) / 2:
        warn(" ".join(["With no ablation:", *unanswered(verdicts)]))
    if relative := [name for name in controls if name in ("layer_matched", "bottom")]:
        notes.append(f"Reference for {' and '.join(relative)}: the {reference} ranking.")
    meta = {
        **describe(view),
        **asdict(limits),
        "data": data_name(trials),
        "k": counts,
        "site": site,
        "mode": mode,
        "controls": list(draws),
        "seed": seed,
        "reference": reference,
        "notes": notes + lost + forcing_note(prompts),
        "metric": own_metric(trials),
    }
    title = f"{mode.capitalize()} ablation of the {site}"
    return Curve(table, meta, ablation_design(title, Axis("k", "heads ablated (k)")))


def ablation_design(title: str, axis: Axis) -> Design:
    metrics = ("score", "accuracy", "logprob")
    return Design(title, axis, metrics, metrics[:2], rival="random", settings=("site", "mode"))


def _checked_controls(controls: Sequence[str]) -> list[str]:
    listed = [controls] if isinstance(controls, str) else list(dict.fromkeys(controls))
    for control in listed:
        one_of("control", control, CONTROLS)
    return listed


def _draws(
    controls: list[str], trials: Sequence[Trial], seed: int, random_draws: int | None
) -> dict[str, tuple[str, list[str]]]:
    """From a curve's name to its kind of control, and the seed of each trial's draw."""
    # A trial's own draw follows from its text, so the order of the trials changes nothing.
    own_seeds = [own_seed(trial, seed) for trial in trials]
    draws = {}
    for control in controls:
        if control == "random" and random_draws is not None:
            for draw in range(1, whole_number("random_draws", random_draws, 1, _MAX_DRAWS) + 1):
                draws[f"random_{draw}"] = (control, [f"{seed} draw {draw}"] * len(trials))
        elif control in HEAD_CONTROLS:
            draws[control] = (control, own_seeds)
    return draws
