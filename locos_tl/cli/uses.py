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
        str | None, Argument(help="Conversations or prompts, with any documents and replies.")
    ] = None,
    prompt: Annotated[str | None, Option(help="One prompt, in place of a file.")] = None,
    reply: Annotated[str | None, Option(help="To --prompt.", show_default="the model's")] = None,
    context: Annotated[
        list[str] | None,
        Option(help="The part of --prompt whose sentences are cited. Repeat it to list sources."),
    ] = None,
    support: Annotated[
        Path | None, Option(help="A probe from fit_support.", show_default="bundled, or none")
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
    """Find the sources of each statement of a reply, and write a table, a page and JSON."""
    if (file is None) == (prompt is None):
        raise InputError("Give either a file of prompts or --prompt.")
    if file is not None and (reply is not None or context):
        raise InputError("--reply and --context go with --prompt: give the file such columns.")
    with running(shared["quiet"]) as progress:
        from locos_tl.io.sources import ReadOptions
        from locos_tl.jobs import cite
        from locos_tl.jobs.configs import from_options
        from locos_tl.retrieval.citing.cite import CiteOptions
        from locos_tl.retrieval.citing.support import SupportProbe
        from locos_tl.runs.model_choice import ModelChoice

        how = CiteOptions(chat, gradient, verify, max_new_tokens, thinking_budget)
        if file is not None:
            items = cite.read_items(file, from_options(ReadOptions, shared))
        else:
            sources = context[0] if context and len(context) == 1 else context or None
            items = [cite.item("--prompt", prompt or "", reply, sources)]
        listed = heads.split(",") if heads else None
        choice = from_options(ModelChoice, shared)
        probe = SupportProbe.load(support) if support else None
        cite.run_citing(items, cite.Citing(listed, how, probe), choice, output_to(out), progress)


@command(*COMMON, options.steering, panel=_PANEL)
def steer(scores: ScoreFiles, out: Out = Path("locos-steering"), **shared: Any) -> None:
    """Steer replies toward their context with the top heads, beside CAD, DeCoRe and controls."""
    start_job(out, "steer", scores=scores, **shared)
