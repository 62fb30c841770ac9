"""Path patching: through which later heads and MLPs does a head's write from the needle act?"""

from collections.abc import Iterable, Iterator
from functools import partial

import pandas as pd
import torch
from jaxtyping import Float
from plotly.graph_objects import Figure
from torch import Tensor

from locos_tl.data.groups import group_names
from locos_tl.data.prompts import forcing_note, tokenise
from locos_tl.data.trial import Trial
from locos_tl.data.trials import require_needles, some_trials
from locos_tl.heads import Head, HeadLike, as_head
from locos_tl.io.display import Table
from locos_tl.maths.contribution import pool
from locos_tl.maths.statistics import bootstrap_interval, numbered_groups
from locos_tl.model.intervening.replay import Edit, sites_of
from locos_tl.model.running.batch import Batching
from locos_tl.model.text.reply import Limits
from locos_tl.model.view.model_view import ModelView
from locos_tl.model.view.protocol import Model
from locos_tl.model.view.undo import borrows_model
from locos_tl.plots import figures
from locos_tl.retrieval.causal.effects import without_needle
from locos_tl.retrieval.scoring.answering import AnswerRecorder, StepsToCapture
from locos_tl.retrieval.scoring.capture import Pass
from locos_tl.runs.runner import Runner

_Component = tuple[str, int, int | None]  # the kind of site, the layer, and for "z" the head


@borrows_model
def patch_paths(
    model: Model,
    trials: Iterable[Trial],
    sender: HeadLike,
    *,
    seed: int = 0,
    batch_size: int | None = None,
    chunk_size: int | None = None,
    progress: bool = True,
) -> Table:
    """Remove `sender`'s write from the needle from the input of one later head or MLP at a time.

    All else reaches that receiver unchanged, and all that follows it is recomputed. The steps and
    the metric are those of `direct_path_check`.

    The frame has `receiver, effect, low, high`, in logits: "total", "direct", and then each later
    head and MLP by size. To first order, the rest add up to the total.
    """
    trials = some_trials(trials)
    require_needles(trials)
    runner = Runner(model, seed, batch_size, chunk_size, progress, in_float32=True)
    view = runner.view
    head = as_head(sender, view.shape, view.headless_layers)
    tokenizer = runner.tokenizer
    prompts = tokenise(tokenizer, trials)
    receivers = _receivers(view, head)
    recorder = AnswerRecorder(tokenizer, Limits(), prompts, StepsToCapture(teacher_force=True))

    def trace(indices: list[int], batching: Batching) -> Iterator[tuple[int, Tensor]]:
        for index, outcome in recorder.answer(indices, batching):
            assert outcome.capture is not None
            yield index, outcome.capture.by_step(partial(_losses, head, receivers)).cpu()

    results = runner.map_batches(f"paths_{head}", prompts, trace, lambda index: None)
    runner.notes += forcing_note(prompts)
    losses = [torch.as_tensor(result) for result in results.values()]
    per_trial = torch.stack([x.mean(-1) for x in losses])
    steps = torch.tensor([x.shape[-1] for x in losses])
    groups = numbered_groups(group_names([trials[index] for index in results]))
    low, high = bootstrap_interval(per_trial, steps, runner.seed, groups).tolist()
    names = [f"{kind}{layer}" if h is None else str(Head(layer, h)) for kind, layer, h in receivers]
    frame = pd.DataFrame(
        {
            "receiver": ["total", "direct", *names],
            "effect": pool(per_trial, steps).tolist(),
            "low": low,
            "high": high,
        }
    )
    by_size = frame[2:].sort_values("effect", key=abs, ascending=False)
    frame = pd.concat([frame[:2], by_size], ignore_index=True)
    title = f"Logits lost when the needle write of {head} is removed from one path (teacher-forced)"
    return Table(title, frame, partial(_draw, head), printed=frame[:10], meta=runner.meta(trials))


def _draw(sender: Head, frame: pd.DataFrame) -> Figure:
    """The total, the direct path and the ten largest receivers."""
    rows = frame.head(12).assign(series="")[["series", *frame]]
    title = f"Through what {sender} acts"
    return figures.dots(rows, title, "Bars: 95% intervals over trials", "logits lost", level=0)


def _receivers(view: ModelView, sender: Head) -> list[_Component]:
    receivers: list[_Component] = []
    for layer in range(sender.layer, view.n_layers):
        for kind in sites_of(view, layer):
            if kind == "z" and layer > sender.layer:
                receivers += [("z", layer, head) for head in range(view.n_heads)]
            elif kind not in ("input", "z"):
                receivers.append((kind, layer, None))
    return receivers


def _losses(sender: Head, receivers: list[_Component], one: Pass) -> Float[Tensor, "path step"]:
    replay = one.replay
    kinds = {kind for kind, _, _ in receivers}
    removal = Edit(("z", sender.layer), without_needle(one)[sender.layer], sender.head)
    clean = replay.record(kinds)
    later = dict.fromkeys(receiver[:2] for receiver in receivers)
    frozen = [removal, *(Edit(site, clean[site]) for site in later)]
    # Frozen, no receiver passes anything on, so one pass shows what each makes of the removal.
    responses = replay.record(kinds, frozen)
    singly = [
        [Edit((kind, layer), responses[kind, layer], head)] for kind, layer, head in receivers
    ]
    return -replay.effects([[removal], frozen, *singly])
