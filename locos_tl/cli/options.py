"""The command's options, in groups that the subcommands share. Each group is a signature."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from locos_tl.defaults import RECENT, SINK, STEERING_HEADS, THINKING_BUDGET


def _in_panel(panel: str) -> Callable[..., Any]:
    def option(text: str, *flags: str, listing: type | None = None, **more: Any) -> Any:
        if listing:
            more |= {"callback": _comma_separated(listing), "metavar": "A,B,…"}
        return typer.Option(*flags, help=text, rich_help_panel=panel, **more)

    return option


def _comma_separated(kind: type) -> Callable[[str | None], list[Any] | None]:
    def parse(text: str | None) -> list[Any] | None:
        try:
            return None if text is None else [kind(part.strip()) for part in text.split(",")]
        except ValueError:
            raise typer.BadParameter(
                f"{text!r} is not a comma-separated list of {kind.__name__}s."
            ) from None

    return parse


_model = _in_panel("Model")
_trials = _in_panel("Trials")
_files = _in_panel("Your own trials")
_scoring = _in_panel("Scoring")
_ablation = _in_panel("Ablation")
_checks = _in_panel("Checks")
_cache = _in_panel("KV cache")
_steering = _in_panel("Steering")
_running = _in_panel("Running")


def model(
    model: Annotated[
        str | None,
        _model(
            "Hub name or local folder, also of a PEFT adapter.",
            show_default="SmolLM2-135M-Instruct, or the score files' model",
        ),
    ] = None,
    revision: Annotated[str | None, _model("Branch, tag or commit on the Hub.")] = None,
    dtype: Annotated[
        str | None, _model("float32 or bfloat16.", show_default="what suits the device")
    ] = None,
    device: Annotated[
        str | None, _running("cpu, cuda or mps.", show_default="the best there is")
    ] = None,
    device_map: Annotated[str | None, _running("'auto' spreads the model over GPUs.")] = None,
    quiet: Annotated[bool, _running("No progress bars.", "--quiet")] = False,
) -> None: ...


def files(
    encoding: Annotated[str | None, _files("Of a text file, if it is told wrongly.")] = None,
    subset: Annotated[str | None, _files("Of a data set.")] = None,
    split: Annotated[str | None, _files("Of a data set, or a workbook's sheet.")] = None,
) -> None: ...


def trials(
    trials: Annotated[str | None, _files("A file, a data set's folder, or hf:owner/name.")] = None,
    format: Annotated[
        str | None,
        _files(
            "ours, squad, nq_open, nq_swap, memotrap, musique, hotpotqa, longbench, babilong, "
            "popqa, halueval, medhallu, nolima or wu.",
            show_default="recognised",
        ),
    ] = None,
    question_type: Annotated[str | None, _files("Only these of NoLiMa's, such as onehop.")] = None,
    facts: Annotated[
        str | None, _files("Make trials of your own subject-object facts: a file or a folder.")
    ] = None,
    task: Annotated[
        str | None, _trials("inference, association or literal.", show_default="inference")
    ] = None,
    # torchrun takes --n for an abbreviation of one of its own options, hence the longer name.
    n: Annotated[
        int | None,
        _trials(
            "How many, or a sample of your own; half are held out.",
            "--n-trials",
            "--n",
            show_default="100",
        ),
    ] = None,
    lengths: Annotated[
        str | None, _trials("Prompt lengths in tokens.", listing=int, show_default="96,160")
    ] = None,
    depths: Annotated[
        str | None,
        _trials("Needle depths, 0 to 1.", listing=float, show_default="0.1,0.3,0.5,0.7,0.9"),
    ] = None,
    haystack: Annotated[
        str | None, _trials("The filler: a text file, a folder of them, or 'related'.")
    ] = None,
    distractors: Annotated[
        int | None, _trials("Statements about other people.", show_default="2")
    ] = None,
    rival: Annotated[
        bool | None, _trials("Make one distractor a fact of the same kind.", "--rival")
    ] = None,
    chat: Annotated[bool, _trials("Use the chat template.", "--chat")] = False,
    thinking: Annotated[bool, _trials("Use the chat template, and think.", "--thinking")] = False,
    answer_prefix: Annotated[
        str, _trials("With --trials and --chat: how each reply starts.", show_default=False)
    ] = "",
    seed: Annotated[int, _trials("For trials, controls and intervals.")] = 0,
    max_new_tokens: Annotated[int | None, _model("The longest reply.", show_default="50")] = None,
    batch_size: Annotated[int | None, _running("Trials at a time.")] = None,
    chunk_size: Annotated[int | None, _running("Tokens at a time.")] = None,
    thinking_budget: Annotated[int, _model("The longest thinking block.")] = THINKING_BUDGET,
) -> None: ...


def scoring(
    methods: Annotated[
        str | None,
        _scoring(
            "Of locos, locos_logit, attention, dla, wu, headkv, locos_total, contrastive, "
            "qrhead, headkv_r2 and locos_deltanet.",
            listing=str,
            show_default="the first six",
        ),
    ] = None,
    teacher_force: Annotated[
        bool, _scoring("Score the expected answer in every trial.", "--teacher-force")
    ] = False,
    lens: Annotated[Path | None, _scoring("A tuned lens: adds the method locos_lens.")] = None,
    needles: Annotated[str, _scoring("'cited' finds one where a trial marks none.")] = "marked",
) -> None: ...


def ablation(
    k: Annotated[
        str | None, _ablation("Numbers of heads.", listing=int, show_default="0,5,10,20")
    ] = None,
    site: Annotated[str, _ablation("query or output.")] = "query",
    mode: Annotated[str, _ablation("mean or zero.")] = "mean",
) -> None: ...


def checks(
    check_trials: Annotated[
        int, _checks("Trials for patching, circuits and the direct path.")
    ] = 16,
) -> None: ...


def patching(
    positions: Annotated[str, _checks("Patch heads at the answer, or at all.")] = "answer",
    screen: Annotated[
        bool, _checks("Estimate all heads at once, from gradients.", "--screen")
    ] = False,
    corruption: Annotated[str, _checks("fact or filler.")] = "fact",
) -> None: ...


def paths(
    sender: Annotated[
        str | None,
        _checks("The head whose paths are traced.", show_default="the largest that LOCOS misses"),
    ] = None,
) -> None: ...


def circuit(
    edges: Annotated[int, _checks("How many edges the circuit keeps.")] = 400,
    steps: Annotated[int, _checks("Points of the integrated gradient.")] = 5,
) -> None: ...


def transfer(
    transfer: Annotated[
        list[str] | None,
        _checks("Also ablate on these trials, or on FOLDER::SPLIT. May be repeated."),
    ] = None,
    transfer_trials: Annotated[int, _checks("A sample of at most this many from each.")] = 200,
) -> None: ...


def cache(
    keep: Annotated[
        str | None,
        _cache(
            "Shares of the whole cache.",
            listing=float,
            show_default="0.1,0.25,0.5,1",
        ),
    ] = None,
    sink: Annotated[int, _cache("First tokens that are always kept.")] = SINK,
    recent: Annotated[int, _cache("Last tokens that are always kept.")] = RECENT,
) -> None: ...


def steering(
    steer_heads: Annotated[
        int | None, _steering("How many of the top heads steer.", show_default=str(STEERING_HEADS))
    ] = None,
    strength: Annotated[
        str | None, _steering("Of the steering.", listing=float, show_default="0,0.5,1,2")
    ] = None,
) -> None: ...


COMMON = (model, trials, files)
EVERYTHING = (
    *COMMON,
    scoring,
    ablation,
    checks,
    patching,
    paths,
    circuit,
    transfer,
    cache,
    steering,
)

Also = Annotated[
    str | None,
    _checks("Add direct-path, patch, circuit, specificity, cache or steer.", listing=str),
]
Out = Annotated[Path, typer.Option(help="Folder for the results. Run again to resume in it.")]
Rankings = Annotated[
    str | None,
    _ablation("The methods whose heads are ablated.", listing=str, show_default="locos,attention"),
]
CalibrateOn = Annotated[
    Path | None, _ablation("Trials to take the mean over.", show_default="half of the trials")
]
ScoreFiles = Annotated[list[Path], typer.Argument(help="Score files, such as locos.json.")]
