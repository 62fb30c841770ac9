"""Every option of the commands, declared once: its type, its default and its help.

The options come in groups, and a command takes some groups. `cli/` makes its flags from them, and a
run's `state/run.json` records them under the same names. This file imports nothing heavy, so that
`--help` is quick.
"""

import sys
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from locos_tl import defaults


def option(
    panel: str | None, text: str, default: Any = None, *, shown: str | bool = True, **more: Any
) -> Any:
    """A field that is also a flag. A list is typed with commas, unless it is `repeated`.

    Args:
        panel: Its heading in `--help`.
        shown: What `--help` gives as the default, if not the value itself.
        more: `flags`, if they are not its name; and `repeated`.
    """
    return field(default=default, metadata={"panel": panel, "help": text, "shown": shown, **more})


_own = partial(option, None)
_model = partial(option, "Model")
_trials = partial(option, "Trials")
_files = partial(option, "Your own trials")
_scoring = partial(option, "Scoring")
_ablation = partial(option, "Ablation")
_checks = partial(option, "Checks")
_cache = partial(option, "KV cache")
_steering = partial(option, "Steering")
_running = partial(option, "Running")


@dataclass(frozen=True)
class DeviceOptions:
    device: str | None = _running("cpu, cuda or mps.", shown="the best there is")
    quiet: bool = _running("No progress bars.", False)

    @property
    def progress(self) -> bool:
        return not self.quiet and sys.stderr.isatty()


@dataclass(frozen=True)
class ModelOptions(DeviceOptions):
    model: str | None = _model(
        "Hub name or local folder, also of a PEFT adapter.",
        shown="SmolLM2-135M-Instruct, or the score files' model",
    )
    revision: str | None = _model("Branch, tag or commit on the Hub.")
    dtype: str | None = _model("float32 or bfloat16.", shown="what suits the device")
    device_map: str | None = _running("'auto' spreads the model over GPUs.")

    @property
    def model_name(self) -> str:
        return self.model or defaults.MODEL

    def model_settings(self) -> dict[str, Any]:
        """What a run records of the model. It may resume on another device."""
        return {"model": self.model_name, "revision": self.revision, "dtype": self.dtype}


@dataclass(frozen=True)
class FileOptions:
    encoding: str | None = _files("Of a text file, if it is told wrongly.")
    subset: str | None = _files("Of a data set.")
    split: str | None = _files("Of a data set, or a workbook's sheet.")


@dataclass(frozen=True)
class TrialOptions:
    trials: str | None = _files("A file, a data set's folder, or hf:owner/name.")
    format: str | None = _files(
        "ours, squad, nq_open, nq_swap, memotrap, musique, hotpotqa, longbench, babilong, "
        "popqa, halueval, medhallu, nolima or wu.",
        shown="recognised",
    )
    question_type: str | None = _files("Only these of NoLiMa's, such as onehop.")
    facts: str | None = _files("Make trials of your own subject-object facts: a file or a folder.")
    task: str | None = _trials("inference, association or literal.", shown="inference")
    # torchrun takes --n for an abbreviation of one of its own options, hence the longer name.
    n: int | None = _trials(
        "How many, or a sample of your own; half are held out.",
        shown="100",
        flags=("--n-trials", "--n"),
    )
    lengths: list[int] | None = _trials("Prompt lengths in tokens.", shown="96,160")
    depths: list[float] | None = _trials("Needle depths, 0 to 1.", shown="0.1,0.3,0.5,0.7,0.9")
    haystack: str | None = _trials("The filler: a text file, a folder of them, or 'related'.")
    distractors: int | None = _trials("Statements about other people.", shown="2")
    rival: bool | None = _trials("Make one distractor a fact of the same kind.")


@dataclass(frozen=True)
class AskingOptions:
    chat: bool = _trials("Use the chat template.", False)
    thinking: bool = _trials("Use the chat template, and think.", False)
    answer_prefix: str = _trials(
        "With --trials and --chat: how each reply starts.", "", shown=False
    )
    seed: int = _trials("For trials, controls and intervals.", 0)
    max_new_tokens: int | None = _model("The longest reply.", shown=str(defaults.MAX_NEW_TOKENS))
    thinking_budget: int = _model("The longest thinking block.", defaults.THINKING_BUDGET)
    batch_size: int | None = _running("Trials at a time.")
    chunk_size: int | None = _running("Tokens at a time.")


@dataclass(frozen=True)
class ScoringOptions:
    methods: list[str] | None = _scoring(
        "Of locos, locos_logit, attention, dla, wu, headkv, locos_total, contrastive, "
        "qrhead, headkv_r2 and locos_deltanet.",
        shown="the first six",
    )
    teacher_force: bool = _scoring("Score the expected answer in every trial.", False)
    lens: Path | None = _scoring("A tuned lens: adds the method locos_lens.")
    needles: str = _scoring("'cited' finds one where a trial marks none.", "marked")


@dataclass(frozen=True)
class AblationOptions:
    k: list[int] | None = _ablation("Numbers of heads.", shown="0,5,10,20")
    site: str = _ablation("query or output.", "query")
    mode: str = _ablation("mean, zero, or knock_out of the needle.", "mean")


@dataclass(frozen=True)
class CalibrationOptions:
    calibrate_on: Path | None = _ablation(
        "Trials to take the mean over.", shown="half of the trials"
    )


@dataclass(frozen=True)
class CheckOptions:
    check_trials: int = _checks("Trials for patching, circuits and the direct path.", 16)


@dataclass(frozen=True)
class PatchOptions(CheckOptions):
    positions: str = _checks("Patch heads at the answer, or at all.", "answer")
    screen: bool = _checks("Estimate all heads at once, from gradients.", False)
    corruption: str = _checks("fact or filler.", "fact")


@dataclass(frozen=True)
class PathOptions(CheckOptions):
    sender: str | None = _checks(
        "The head whose paths are traced.", shown="the largest that LOCOS misses"
    )


@dataclass(frozen=True)
class EdgeOptions:
    edges: int = _checks("How many edges the circuit keeps.", defaults.EDGES)
    steps: int = _checks("Points of the integrated gradient.", defaults.STEPS)
    refine: bool = _checks("Train the ranking of the edges, so that fewer serve.", False)


@dataclass(frozen=True)
class TransferOptions:
    transfer: list[str] | None = _checks(
        "Also ablate on these trials, or on FOLDER::SPLIT. May be repeated.", repeated=True
    )
    transfer_trials: int = _checks("A sample of at most this many from each.", 200)


@dataclass(frozen=True)
class CacheOptions:
    keep: list[float] | None = _cache("Shares of the whole cache.", shown="0.1,0.25,0.5,1")
    sink: int = _cache("First tokens that are always kept.", defaults.SINK)
    recent: int = _cache("Last tokens that are always kept.", defaults.RECENT)


@dataclass(frozen=True)
class SteeringOptions:
    steer_heads: int | None = _steering(
        "How many of the top heads steer.", shown=str(defaults.STEERING_HEADS)
    )
    strength: list[float] | None = _steering("Of the steering.", shown="0,0.5,1,2")


@dataclass(frozen=True)
class CommonOptions(FileOptions, AskingOptions, TrialOptions, ModelOptions):
    """The options that every command on trials has."""


@dataclass(frozen=True)
class RunOptions(
    SteeringOptions,
    CacheOptions,
    TransferOptions,
    EdgeOptions,
    PathOptions,
    PatchOptions,
    AblationOptions,
    ScoringOptions,
    CommonOptions,
):
    """The options of `run` and `paper`."""

    rankings: list[str] | None = _ablation(
        "The methods whose heads are ablated.", shown="locos,attention"
    )
    also: list[str] | None = _checks(
        "Add direct-path, patch, circuit, specificity, cache or steer."
    )


@dataclass(frozen=True)
class RetrievalOptions(CalibrationOptions, RunOptions):
    """What any command about retrieval heads is given. Flags that it lacks keep their defaults."""

    scores: list[Path] = field(default_factory=list)


@dataclass(frozen=True)
class CircuitOptions(EdgeOptions, FileOptions, ModelOptions):
    task: str | None = _own(
        "ioi, induction, greater_than, agreement, inference or lookup.", shown="inference"
    )
    pairs: str | None = _own("Your own: a table of clean, corrupted, answer and rival.")
    metric: str | None = _own("kl or probability.", shown="the answer's logit less the rival's")
    trials: str | None = _own("Trials, whose needle is corrupted.")
    chat: bool = _own("Put --trials in the chat template.", False)
    n: int | None = _own(
        "Half are held out.", shown="32, or all --pairs", flags=("--n-pairs", "--n")
    )
    seed: int = _own("For pairs, controls and intervals.", 0)
    batch_size: int | None = _own("Pairs at a time.")


@dataclass(frozen=True)
class CitingOptions(FileOptions, ModelOptions):
    prompt: str | None = _own("One prompt, in place of a file.")
    reply: str | None = _own("To --prompt.", shown="the model's")
    context: list[str] | None = _own(
        "The part of --prompt whose sentences are cited. Repeat it to list sources.", repeated=True
    )
    support: Path | None = _own("A probe from fit_support.", shown="bundled, or none")
    heads: str | None = _own("Such as L23H2,L18H6.", shown="all")
    chat: bool = _own("Use the chat template.", False)
    gradient: bool = _own("Follow all later layers.", False)
    verify: bool = _own("Remove the cited sources.", False)
    max_new_tokens: int = _own("The longest reply.", 200)
    thinking_budget: int = _own("The longest thinking block.", defaults.THINKING_BUDGET)


@dataclass(frozen=True)
class TransportOptions(FileOptions, ModelOptions):
    n: int | None = _own("A sample of the questions.", flags=("--n-questions", "--n"))
    seed: int = _own("For every random draw.", 0)


@dataclass(frozen=True)
class SudokuModelOptions(DeviceOptions):
    model: str | None = _own("small or search (both 6×6), or a folder from `train`.", shown="small")


@dataclass(frozen=True)
class SudokuStudyOptions(SudokuModelOptions):
    n: int = _own("Puzzles in each analysis.", 1000)
    margin: float = _own("That a naked-single neuron must clear.", 3.0)
    seed: int = _own("For every random draw.", 0)


@dataclass(frozen=True)
class SudokuTrainingOptions(DeviceOptions):
    preset: str = _own("small or search (6×6, a CPU), or paper (9×9, a GPU).", "small")
    size: int | None = _own("4, 6 or 9.", shown="the preset's")
    steps: int | None = _own("Of training.", shown="the preset's")
    batch_size: int | None = _own("Puzzles in a step.", shown="the preset's")
    seed: int = _own("For every random draw.", 0)
