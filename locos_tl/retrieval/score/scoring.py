"""Score every head by several methods in one pass over the trials."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any
from weakref import WeakSet

import pandas as pd
import torch
from plotly.graph_objects import Figure

from locos_tl.errors import InputError, excerpt, one_of, warn, whole_number
from locos_tl.io.display import Shown, Summary
from locos_tl.io.versions import library_versions
from locos_tl.model.check import connect
from locos_tl.model.decode import Limits
from locos_tl.model.network import Network
from locos_tl.model.stream import Plan
from locos_tl.model.text import Codec
from locos_tl.plots import figures
from locos_tl.retrieval.data.prompts import Prompt, tokenise
from locos_tl.retrieval.data.trials import Trial, require_needles, some_trials, ties
from locos_tl.retrieval.score import detectors
from locos_tl.retrieval.score.answering import Answerer
from locos_tl.runs.runner import Cell, Work, report_out_of_memory
from locos_tl.scores.head_scores import HeadScores

_FEW = 10
_warned_of_processing: WeakSet[Any] = WeakSet()


class Scores(Shown, Mapping[str, HeadScores]):
    """A mapping from method name to `HeadScores`, all from the same trials."""

    def __init__(self, by_method: Mapping[str, HeadScores]) -> None:
        self._by_method = dict(by_method)

    def __getitem__(self, method: str) -> HeadScores:
        if method not in self._by_method:
            raise KeyError(f"{method!r} was not scored; there are {', '.join(self)}")
        return self._by_method[method]

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_method)

    def __len__(self) -> int:
        return len(self._by_method)

    @property
    def trials(self) -> pd.DataFrame:
        """Every trial's generation and verdict, scored or not."""
        return next(iter(self.values())).trials

    def to_frame(self) -> pd.DataFrame:
        """A row for each method and head: `method, layer, head, score, low, high`."""
        frames = {method: scores.to_frame() for method, scores in self.items()}
        return pd.concat(frames, names=["method"]).reset_index("method").reset_index(drop=True)

    def plot(self, x: str | None = None, y: str | None = None) -> Figure:
        """One method against another, a dot a head: by default LOCOS against attention."""
        names = sorted(self, key=lambda name: (name != "locos", name != "attention"))
        y = y or next((name for name in names if name != x), names[0])
        x = x or next((name for name in names if name != y), None)
        one_of("method", y, self)
        if x is None:
            return self[y].plot()
        one_of("method", x, self)
        return figures.head_scatter(self[x].values, self[y].values, x, y)

    def _summary(self) -> Summary:
        first = next(iter(self.values()))
        k = min(10, first.values.numel())
        rows = [
            (
                name,
                "(all tied)" if s._all_tied else " ".join(map(str, s.top(min(k, 6)))),
                s.stability(k),
            )
            for name, s in self.items()
        ]
        verdicts = ", ".join(
            f"{n} {verdict}" for verdict, n in Counter(first.trials["verdict"]).items()
        )
        return Summary(
            f"Head scores of {first.meta.get('model')}; trials: {verdicts}",
            pd.DataFrame(rows, columns=["method", "top heads", "stability"]),
            [
                f"stability: the share of the top {k} that random halves of the trials agree on.",
                *(note for scores in self.values() for note in scores._notes()),
            ],
        )


def score_heads(
    model: Any,
    trials: Iterable[Trial],
    *,
    methods: detectors.Methods | None = None,
    teacher_force: bool = False,
    max_new_tokens: int = 50,
    thinking_budget: int = 1024,
    seed: int = 0,
    batch_size: int | None = None,
    chunk_size: int | None = None,
    progress: bool = True,
) -> Scores:
    """Score every attention head on the trials that the model answers correctly.

    Args:
        methods: Of locos, locos_logit, attention, dla, wu, headkv (the default six),
            locos_total and contrastive; a `TunedLens`; your own functions of a `Capture`; or a
            mapping from name to any of these.
        teacher_force: Score the expected answer in every trial, whatever the model would say.
        max_new_tokens: The longest reply, not counting a thinking block.
        thinking_budget: The longest thinking block.
        seed: For the bootstrap and for breaking ties.
        batch_size: Trials at a time, and `chunk_size` tokens at a time. They bound memory and
            change no score beyond rounding. By default both follow from the prompts' lengths.
    """
    work = Work(Plan(batch_size, chunk_size), progress)
    limits = Limits(max_new_tokens, thinking_budget)
    return score(model, trials, methods, teacher_force, limits, seed, work)


def score(
    model: Any,
    trials: Iterable[Trial],
    methods: detectors.Methods | None,
    teacher_force: bool,
    limits: Limits,
    seed: int,
    work: Work,
    stage: str = "scoring",
) -> Scores:
    """`score_heads`, on work that may resume or be shared among processes."""
    trials, chosen = some_trials(trials), detectors.resolve(methods, teacher_force)
    require_needles(trials)
    seed, net = whole_number("seed", seed), connect(model)
    codec = Codec(net)
    prompts = tokenise(codec, trials)
    if detectors.locos in chosen.values():
        warn_if_processed(net)
    whole_reply = detectors.contrastive in chosen.values()
    answerer = Answerer(
        codec, limits, prompts, teacher_force=teacher_force, whole_reply=whole_reply
    )

    def compute(cells: list[Cell], plan: Plan) -> Iterator[dict[Cell, Any]]:
        for index, outcome in answerer.answer([index for index, _ in cells], plan):
            result = {"generation": outcome.generation, "verdict": outcome.verdict, "steps": 0}
            if (capture := outcome.capture) is not None:
                label = prompts[index].label
                scores = {
                    name: detectors.apply(name, f, capture, label) for name, f in chosen.items()
                }
                result |= {"steps": len(capture.targets), "scores": scores}
            yield {(index, ""): result}

    done = work.run(stage, net, [prompt.tokens for prompt in prompts], compute)
    report_out_of_memory(
        [p.label for i, p in enumerate(prompts) if (i, "") not in done], len(prompts)
    )
    lost = {"generation": "", "verdict": "out of memory", "steps": 0}
    results = [done.get((index, ""), lost) for index in range(len(prompts))]
    records = [trial_record(*parts) for parts in zip(trials, prompts, results, strict=True)]
    _check_enough_correct(records)
    meta = provenance(net, trials, seed) | asdict(limits) | {"teacher_force": bool(teacher_force)}

    def gathered(name: str) -> HeadScores:
        grids, weightings = zip(*(r["scores"][name] for r in results if r["steps"]), strict=True)
        per_trial = torch.stack([torch.as_tensor(grid) for grid in grids])
        return HeadScores._from_trials(per_trial, records, weightings[0], name, meta)

    return Scores({name: gathered(name) for name in chosen})


def provenance(net: Network, trials: Iterable[Trial], seed: int) -> dict[str, Any]:
    template = ", ".join(sorted({str(t.meta.get("template", "plain")) for t in trials}))
    return net.describe() | {"template": template, "seed": seed, "versions": library_versions()}


def warn_if_processed(net: Network) -> None:
    if net.processed and net.model not in _warned_of_processing:
        _warned_of_processing.add(net.model)
        warn(
            f"{net.name} has processed (folded or centred) weights, which change φ and the locos "
            "ranking. For the paper's score, load raw weights: locos_tl.load, or "
            "from_pretrained_no_processing."
        )


def trial_record(trial: Trial, prompt: Prompt, result: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "id": prompt.label,
        "answer": trial.answers[0],
        **{key: result[key] for key in ("generation", "verdict", "steps")},
        "prompt_tokens": len(prompt.tokens),
        "ties": ties(trial),
    }


def _check_enough_correct(records: Sequence[Mapping[str, Any]]) -> None:
    correct = sum(record["steps"] > 0 for record in records)
    thinking = sum(record["verdict"] == "still thinking" for record in records)
    budget = f" {thinking} were still thinking at the limit: raise the thinking budget." * bool(
        thinking
    )
    if not correct:
        examples = "; ".join(
            f"trial {r['id']} gave {excerpt(r['generation'], 40)} for {excerpt(r['answer'], 40)}"
            for r in records[:3]
        )
        raise InputError(
            f"No trial of {len(records)} was answered correctly: {examples}.{budget} Try the chat "
            "template (as_chat, --chat), an answer prefix at the end of the prompt, or teacher "
            "forcing (teacher_force=True, --teacher-force)."
        )
    if correct < len(records) and correct < max(_FEW, len(records) / 4):
        warn(
            f"Only {correct} of {len(records)} trials were answered correctly, and the scores rest "
            f"on those.{budget} See .trials for the generations; add trials or use teacher forcing."
        )
