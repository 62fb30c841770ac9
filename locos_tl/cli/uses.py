"""The subcommands that put the heads to use."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from locos_tl.cli import options
from locos_tl.cli.common import command, output_to, running
from locos_tl.cli.options import COMMON, Out, ScoreFiles
from locos_tl.cli.retrieval import start_job
from locos_tl.defaults import THINKING_BUDGET
from locos_tl.errors import InputError

_PANEL = "Use them"


@command(options.model, options.files, panel=_PANEL)
def cite(
    file: Annotated[
        str | None, Argument(help="Rows of prompt, or context and question; optionally reply.")
    ] = None,
    prompt: Annotated[str | None, Option(help="One prompt, in place of a file.")] = None,
    reply: Annotated[str | None, Option(help="To --prompt.", show_default="the model's")] = None,
    context: Annotated[
        list[str] | None,
        Option(help="The part of --prompt whose sentences are cited. Repeat it to list sources."),
    ] = None,
    heads: Annotated[str | None, Option(help="Such as L23H2,L18H6.", show_default="all")] = None,
    chat: Annotated[bool, Option("--chat", help="Use the chat template.")] = False,
    gradient: Annotated[bool, Option("--gradient", help="Follow all later layers.")] = False,
    verify: Annotated[bool, Option("--verify", help="Remove the cited sources.")] = False,
    max_new_tokens: Annotated[int, Option(help="The longest reply.")] = 200,
    thinking_budget: Annotated[int, Option(help="The longest thinking block.")] = THINKING_BUDGET,
    out: Out = Path("locos-citations"),
    **shared: Any,
) -> None:
    """Find the sources of each statement of a reply, and write a table and a page."""
    if (file is None) == (prompt is None):
        raise InputError("Give either a file of prompts or --prompt.")
    if file is not None and (reply is not None or context):
        raise InputError("--reply and --context go with --prompt: give the file such columns.")
    with running(shared["quiet"]) as progress:
        from locos_tl.io.sources import ReadOptions
        from locos_tl.jobs import cite
        from locos_tl.jobs.configs import from_options
        from locos_tl.retrieval.uses.citing import CiteOptions
        from locos_tl.runs.model_choice import ModelChoice

        how = CiteOptions(chat, gradient, verify, max_new_tokens, thinking_budget)
        if file is not None:
            items = cite.read_items(file, from_options(ReadOptions, shared))
        else:
            sources = context[0] if context and len(context) == 1 else context or None
            items = [cite.item("--prompt", prompt or "", reply, sources)]
        listed = heads.split(",") if heads else None
        choice = from_options(ModelChoice, shared)
        cite.run_citing(items, listed, how, choice, output_to(out), progress)


@command(*COMMON, options.steering, panel=_PANEL)
def steer(scores: ScoreFiles, out: Out = Path("locos-steering"), **shared: Any) -> None:
    """Steer replies toward their context with the top heads, beside CAD, DeCoRe and controls."""
    start_job(out, "steer", scores=scores, **shared)
