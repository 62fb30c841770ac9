"""Presets: the stages that each command runs, and the paper's protocol for making its trials."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from locos_tl.data.placement import Placement, Source, trials_from
from locos_tl.data.trial import Trial, marked
from locos_tl.data.trials import Trials
from locos_tl.defaults import MAX_NEW_TOKENS
from locos_tl.jobs.options import AskingOptions
from locos_tl.model import Model
from locos_tl.model.checking.self_check import checked_view
from locos_tl.model.text.reply import Limits, ReplyEnd
from locos_tl.scoring import detectors
from locos_tl.scoring.capture import Capture
from locos_tl.scoring.lens import TunedLens, as_the_authors_read_it

_TEMPLATE_AND_REPLY = 228  # tokens that are left free in the model's context

_INSTRUCTION = (
    "Use only the text below. Work through the question one step at a time, and finish with a "
    "short answer between <answer> and </answer>.\n\n"
)


@dataclass(frozen=True)
class TrialGrid:
    """Evenly spaced lengths in tokens, depths from 0 to 1, and how many trials to draw."""

    shortest: int
    longest: int
    n_lengths: int
    n_depths: int
    n: int | None  # None for all


@dataclass(frozen=True)
class TrialGrids:
    """Three sets of trials from the same needles, in place of two halves."""

    scoring: TrialGrid
    ablation: TrialGrid  # in the chat template, if the model has one
    calibration_trials: int  # of the ablation grid, with no template
    calibration_tokens: int  # at most


@dataclass(frozen=True)
class Preset:
    stages: tuple[str, ...]

    # Trials
    question_type: str | None = None
    grids: TrialGrids | None = None
    transfer_tokens: int | None = None  # ask transfer tasks step by step, with replies this long

    # Scoring
    methods: tuple[str, ...] = detectors.DEFAULT_METHODS
    variants: Mapping[str, detectors.Detector] = field(default_factory=dict)
    lens_score: Callable[[TunedLens, Capture], detectors.PerStep] = TunedLens.__call__

    # Ablation
    rank_every_method: bool = False  # and not only locos and attention
    k: tuple[int, ...] | None = None  # as far as the model has heads
    calibration_sample: int | None = None  # of the scoring trials; None for all
    calibration_bos: bool = True
    random_draws: int | None = None
    ablation_tokens: int | None = None  # the longest reply, where it is not that of scoring
    end_at: ReplyEnd = "line"


_RUN = Preset(stages=("score", "ablate"))

# The LOCOS authors' protocol, as their code and its REPRODUCING.md have it.
_PAPER = Preset(
    stages=("score", "ablate", "direct-path", "patch", "specificity"),
    question_type="onehop",
    methods=(*detectors.DEFAULT_METHODS, "locos_total", "contrastive"),
    rank_every_method=True,
    k=(0, 1, 5, 10, 20, 50, 100),
    grids=TrialGrids(
        scoring=TrialGrid(shortest=1000, longest=50_000, n_lengths=20, n_depths=10, n=200),
        ablation=TrialGrid(shortest=1000, longest=16_000, n_lengths=5, n_depths=5, n=None),
        calibration_trials=50,
        calibration_tokens=5000,
    ),
    transfer_tokens=8192,
    variants=detectors.AS_THE_AUTHORS,
    lens_score=as_the_authors_read_it,
    calibration_bos=False,
    random_draws=3,
    ablation_tokens=100,
    end_at="newline token",
)

_PRESETS = {"run": _RUN, "paper": _PAPER}


def preset_for(command: str) -> Preset:
    """A command's preset. All but `run` and `paper` run the one stage of their name."""
    return _PRESETS.get(command, Preset(stages=(command,)))


def limits_of(options: AskingOptions, usual_tokens: int | None = None) -> Limits:
    """The limits of a reply. `usual_tokens` is a preset's longest, which the option overrides."""
    tokens = usual_tokens if options.max_new_tokens is None else options.max_new_tokens
    return Limits(MAX_NEW_TOKENS if tokens is None else tokens, options.thinking_budget)


def sets_on_grids(
    source: Source, model: Model, asked: Placement, grids: TrialGrids, options: AskingOptions
) -> dict[str, Trials]:
    """The paper's three sets of trials. What the user `asked` for replaces part of the grids."""
    room = checked_view(model).n_ctx - _TEMPLATE_AND_REPLY
    if options.thinking:
        room -= options.thinking_budget
    ablation = _on_grid(asked, grids.ablation, room)
    shortened = [min(length, grids.calibration_tokens) for length in ablation.lengths or ()]
    n = min(grids.calibration_trials, asked.n or grids.calibration_trials)
    placements = {
        "fit": _on_grid(asked, grids.scoring, room),
        "held_out": ablation,
        "calibration": replace(ablation, lengths=shortened, n=n, stratified=False),
    }
    return {name: trials_from(source, model, placement) for name, placement in placements.items()}


def _on_grid(asked: Placement, grid: TrialGrid, room: int) -> Placement:
    longest = max(1, min(grid.longest, room))
    lengths = np.linspace(min(grid.shortest, longest), longest, grid.n_lengths).round()
    depths = np.linspace(0, 1, grid.n_depths).round(2)
    return replace(
        asked,
        lengths=asked.lengths or sorted(set(lengths.astype(int).tolist())),
        depths=asked.depths or depths.tolist(),
        n=grid.n if asked.n is None else asked.n,
        stratified=True,
    )


def step_by_step(trial: Trial, max_new_tokens: int) -> Trial:
    """The trial as the paper's transfer tasks ask it: reason first, then answer in tags. A trial
    with no context to reason about stays as it is.
    """
    if trial.context_span is None or not trial.prompt.endswith("\nAnswer:"):
        return trial
    start, end = trial.context_span
    if any(first < start or last > end for first, last in trial.spans):
        return trial
    prompt = _INSTRUCTION + trial.prompt[start:].removesuffix("\nAnswer:")
    shift = len(_INSTRUCTION) - start
    return replace(
        trial,
        prompt=prompt,
        needle=[(first + shift, last + shift) for first, last in trial.spans] or None,
        context=marked(prompt, (start + shift, end + shift)),
        meta={**trial.meta, "tagged": True, "max_new_tokens": max_new_tokens},
    )
