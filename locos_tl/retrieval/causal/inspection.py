"""`inspect_head`: what one head writes, and which earlier heads feed it."""

from collections.abc import Iterable
from statistics import fmean
from typing import Any

import pandas as pd
import torch
from plotly.graph_objects import Figure

from locos_tl.errors import checked_seed, counted, whole_number
from locos_tl.heads import Head, HeadLike, as_head, head_mask
from locos_tl.io.display import Result, Summary, with_origin
from locos_tl.maths.statistics import bootstrap_interval, numbered_groups
from locos_tl.model.checking.self_check import checked_view
from locos_tl.model.intervening.edges import PATHS, Receiver
from locos_tl.model.intervening.replay import warn_if_coarse
from locos_tl.model.running.cached_batch import Batching
from locos_tl.model.text.reply import Limits
from locos_tl.model.text.tokenizer import Tokenizer
from locos_tl.model.view.protocol import Model
from locos_tl.model.view.undo import borrows_model
from locos_tl.plots.circuit import circuit
from locos_tl.retrieval.data.groups import group_names
from locos_tl.retrieval.data.prompts import forcing_note, tokenise
from locos_tl.retrieval.data.trial import Trial
from locos_tl.retrieval.data.trials import require_needles, some_trials
from locos_tl.retrieval.scoring.answering import AnswerRecorder, StepsToCapture
from locos_tl.retrieval.scoring.capture import Capture
from locos_tl.retrieval.scoring.gathering import provenance
from locos_tl.runs.runner import Runner

_TOKENS_A_TRIAL = 5
_PATH_NAMES = {"q": "query", "k": "keys", "v": "values"}


class Inspection(Result):
    """One head, taken apart. Effects are on its φ from the needle, in logits."""

    def __init__(self, head: Head, frames: dict[str, pd.DataFrame], meta: dict[str, Any]) -> None:
        self.head = head
        self._frames = frames
        self.meta = meta

    def writes(self) -> pd.DataFrame:
        """`token, logit, trial, answer`, strongest first: for each trial, the five tokens that the
        head's output from the needle raises most above the mean token."""
        return self._frames["writes"].copy()

    def inputs(self) -> pd.DataFrame:
        """`layer, head, q, k, v`, a row for each earlier head: what this head's write would lose if
        its query, its keys or its values lacked that head's output. A gradient estimates it."""
        return self._frames["inputs"].copy()

    def verified(self) -> pd.DataFrame:
        """`sender, path, estimate, effect, low, high`: the strongest inputs by path patching."""
        return self._frames["verified"].copy()

    def to_frame(self) -> pd.DataFrame:
        """The same as `inputs`."""
        return self.inputs()

    @with_origin
    def plot(self) -> Figure:
        """The circuit: the verified inputs, the head, and what it writes."""
        edges = self.verified().replace({"path": _PATH_NAMES})
        tokens = list(dict.fromkeys(self.writes()["token"]))[:4]
        return circuit(edges, str(self.head), tokens)

    def _summary(self) -> Summary:
        writes = self.writes()
        tokens = ", ".join(map(repr, list(dict.fromkeys(writes["token"]))[:6]))
        notes = [
            f"It writes most toward {tokens}.",
            "effect: the logits that its write from the needle loses when one path (q, k or v) "
            "lacks the sender's output. estimate: the same from a gradient.",
        ]
        count = counted(writes["trial"].nunique(), "teacher-forced trial")
        return Summary(
            f"What feeds {self.head}, on {count}", self.verified(), notes + self.meta["notes"]
        )


@borrows_model
def inspect_head(
    model: Model,
    head: HeadLike,
    trials: Iterable[Trial],
    *,
    verify: int = 2,
    seed: int = 0,
    batch_size: int | None = None,
    chunk_size: int | None = None,
    progress: bool = True,
) -> Inspection:
    """Take a head apart at the steps of each trial's expected answer.

    Only direct edges count: a sender that acts through an MLP or another head is not among them.

    Args:
        verify: How many of the strongest senders of each path are checked by path patching.
    """
    runner = Runner(batch_size, chunk_size, progress)
    verify = whole_number("verify", verify)
    seed = checked_seed(seed)
    trials = some_trials(trials)
    require_needles(trials)
    view = checked_view(model)
    receiver = as_head(head, view.shape, view.headless_layers)
    warn_if_coarse(view)
    tokenizer = Tokenizer(view)
    prompts = tokenise(tokenizer, trials)
    recorder = AnswerRecorder(tokenizer, Limits(), prompts, StepsToCapture(teacher_force=True))

    def captured(index: int, batching: Batching) -> Capture:
        [(_, outcome)] = recorder.answer([index], batching)
        assert outcome.capture is not None
        return outcome.capture

    def look(index: int, batching: Batching) -> dict[str, Any]:
        capture = captured(index, batching)
        estimates = torch.stack([x.estimates() for x in _receivers(capture, receiver)]).mean(0)
        return {"writes": _top_tokens(tokenizer, capture, receiver), "estimates": estimates}

    looked, notes = runner.map(f"inspection_{receiver}", view, prompts, look)
    estimates = torch.stack([torch.as_tensor(x["estimates"]) for x in looked.values()]).mean(0)
    senders = [sender for sender in view.heads if sender.layer < receiver.layer]
    edges = []
    for number, path in enumerate(PATHS):
        sizes = {sender: abs(float(estimates[sender][number])) for sender in senders}
        strongest = sorted(senders, key=sizes.__getitem__, reverse=True)[:verify]
        edges += [(sender, path) for sender in strongest if sizes[sender] > 0]

    def patch(index: int, batching: Batching) -> list[float]:
        passes = _receivers(captured(index, batching), receiver) if edges else []
        return [fmean(one.patched(*edge) for one in passes) for edge in edges]

    patched, lost = runner.map(f"edges_{receiver}", view, prompts, patch, inputs=lambda _: edges)
    effects = torch.tensor(list(patched.values()))
    groups = numbered_groups(group_names([trials[index] for index in patched]))
    verified = []
    for (sender, path), per_trial in zip(edges, effects.T, strict=True):
        estimate = float(estimates[sender][PATHS.index(path)])
        low, high = bootstrap_interval(per_trial, None, seed, groups).tolist()
        verified.append((str(sender), path, estimate, float(per_trial.mean()), low, high))
    writes = [
        (token, logit, prompts[index].label, prompts[index].answers[0])
        for index, result in looked.items()
        for token, logit in result["writes"]
    ]
    inputs = [(*sender, *estimates[sender].tolist()) for sender in senders]
    frames = {
        "writes": _strongest_first(writes, "token logit trial answer", "logit"),
        "inputs": pd.DataFrame(inputs, columns=["layer", "head", *PATHS]),
        "verified": _strongest_first(verified, "sender path estimate effect low high", "effect"),
    }
    notes = list(dict.fromkeys(notes + lost)) + forcing_note(prompts)
    return Inspection(receiver, frames, provenance(view, trials, seed, notes))


def _receivers(c: Capture, head: Head) -> list[Receiver]:
    """One for each pass."""
    view = c.view
    receivers = []
    for one in c.passes:
        directions = one.rows.through_norms(one.unembedding - view.mean_unembedding)[head.layer]
        directions = directions * one.rows.factors[head][:, None].to(directions)
        tokens = c.tokens[: len(one.needle)].tolist()
        positions = one.rows.positions[one.steps]
        receivers.append(Receiver(view, head, tokens, positions, one.needle, directions[one.steps]))
    return receivers


def _top_tokens(tokenizer: Tokenizer, c: Capture, head: Head) -> list[tuple[str, float]]:
    view = tokenizer.view
    write = c.by_step(lambda one: one.rows.write_from(one.needle, head_mask(head, view.shape)).T)
    write = write.mean(-1)
    logits = view.times_W_U(write) * view.wiring.logit_scale
    values, tokens = (logits - logits.mean()).topk(_TOKENS_A_TRIAL)
    texts = [tokenizer.decode_reply([token]) for token in tokens.tolist()]
    return list(zip(texts, values.tolist(), strict=True))


def _strongest_first(rows: list[Any], columns: str, by: str) -> pd.DataFrame:
    frame = pd.DataFrame(rows, columns=columns.split())
    return frame.sort_values(by, key=abs, ascending=False, kind="stable", ignore_index=True)
