"""What each command runs, and by which protocol. A preset is data, and nothing else."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from locos_tl.defaults import MAX_NEW_TOKENS
from locos_tl.jobs.options import AskingOptions
from locos_tl.model.text.reply import Limits, ReplyEnd
from locos_tl.retrieval.scoring import detectors
from locos_tl.retrieval.scoring.capture import Capture
from locos_tl.retrieval.scoring.lens import TunedLens, as_the_authors_read_it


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
    """Any other command runs the one stage of its name."""
    return _PRESETS.get(command, Preset(stages=(command,)))


def limits_of(options: AskingOptions, usual_tokens: int | None = None) -> Limits:
    """The limits of a reply. `usual_tokens` is a preset's longest, which the option overrides."""
    tokens = usual_tokens if options.max_new_tokens is None else options.max_new_tokens
    return Limits(MAX_NEW_TOKENS if tokens is None else tokens, options.thinking_budget)
