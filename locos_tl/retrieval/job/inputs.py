"""A command's trials. All that can be checked is, before a model is loaded."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from locos_tl.errors import InputError
from locos_tl.io.files import read_text
from locos_tl.model.check import connect
from locos_tl.model.text import Codec
from locos_tl.retrieval.data import tasks
from locos_tl.retrieval.data.haystack import check_grid
from locos_tl.retrieval.data.prompts import tokenise
from locos_tl.retrieval.data.trial_files import Placement, Source, read_source, read_trials
from locos_tl.retrieval.data.trials import Trials, as_jsonl, digest, require_needles
from locos_tl.retrieval.job.settings import Settings

TRANSFER = "transfer_"
_BUILT_IN: dict[str, Any] = {"task": "inference", "n": tasks.N, "distractors": 2, "rival": False}
_OF_FILES = (
    "format",
    "encoding",
    "subset",
    "split",
    "question_type",
    "answer_prefix",
    "calibrate_on",
)
_NEED_NEEDLES = {"score", "direct-path", "patch"}
_PAPER_LENGTHS = (1000, 50000, 20)  # from, to, how many
_PAPER_DEPTHS = [index / 9 for index in range(10)]


def _refuse(settings: Settings, names: tuple[str, ...], reason: str) -> None:
    for name in names:
        if getattr(settings, name) not in (None, ""):
            raise InputError(f"--{name.replace('_', '-')} {reason}")


class Inputs:
    """`identity` stands for the trials in the run's settings; `sets` makes them."""

    def __init__(self, settings: Settings) -> None:
        s = self.settings = settings
        self.haystack = s.haystack and read_text(s.haystack)
        self.identity: dict[str, Any] = {"haystack": self.haystack and digest(self.haystack)}
        self.built_in: dict[str, Any] = {}
        self.source = self._read(s.trials) if s.trials else None
        if not s.trials:
            self._check_built_in()
        self.others = {"fit": read_trials(s.calibrate_on)} if s.calibrate_on else {}
        for index, path in enumerate(s.transfer or ()):
            self.others[f"{TRANSFER}{index}"] = read_trials(path, n=s.transfer_trials, seed=s.seed)
        self.identity |= {"calibrate_on": None, "transfer": None}
        self.identity["others"] = {name: digest(as_jsonl(x)) for name, x in self.others.items()}

    def _check_built_in(self) -> None:
        s = self.settings
        _refuse(s, _OF_FILES, "goes with --trials: drop it, or give your own trials.")
        chosen = {name: getattr(s, name) for name in _BUILT_IN if getattr(s, name) is not None}
        self.built_in = _BUILT_IN | chosen
        tasks.check_options(seed=s.seed, **self.built_in)
        if self.built_in["n"] < 2:
            raise InputError("--n must be at least 2: half of the trials are held out.")
        grid = check_grid(s.lengths, s.depths, tasks.LENGTHS)
        self.built_in |= dict(zip(("lengths", "depths"), grid, strict=True))
        self.identity |= self.built_in

    def _read(self, path: str) -> Source:
        s = self.settings
        _refuse(
            s,
            ("task", "distractors", "rival"),
            "shapes the built-in tasks: drop it, or drop --trials.",
        )
        if s.answer_prefix and (s.thinking or not s.chat):
            raise InputError(
                "--answer-prefix needs --chat and no --thinking; a plain prompt can end in it."
            )
        source = read_source(path, s.format, s.encoding, s.subset, s.split, s.seed)
        if kind := s.question_type or ("onehop" if s.command == "paper" else None):
            needles = [x for x in source.needles if x.meta.get("question_type") == kind]
            if not needles:
                raise InputError(
                    f"{path} holds no NoLiMa questions of the type {kind!r}: check it and "
                    f"--question-type."
                )
            source = replace(source, needles=needles)
        if source.needles:
            check_grid(s.lengths, s.depths, tasks.LENGTHS)
            books = [] if s.haystack else [read_text(book) for book in source.books]
            self.identity["trials"] = digest(repr([source.needles, books]))
            return source
        trials = source.trials(None, self._placement(None))
        if _NEED_NEEDLES & set(s.stages):
            require_needles(trials)
        self._divide(trials)
        self.identity["trials"] = digest(as_jsonl(trials))
        return source

    def _placement(self, model: Any) -> Placement:
        s = self.settings
        if s.command != "paper":
            return Placement(self.haystack, s.lengths, s.depths, s.n, s.seed)
        first, last, count = _PAPER_LENGTHS
        room = connect(model).n_ctx - s.max_new_tokens - s.thinking * s.thinking_budget - 128
        last = min(last, room)  # less the reply and a chat template
        lengths = sorted(set(np.linspace(min(first, last), last, count).astype(int).tolist()))
        return Placement(
            self.haystack, s.lengths or lengths, s.depths or _PAPER_DEPTHS, s.n or 1600, s.seed
        )

    def _divide(self, trials: Trials) -> dict[str, Trials]:
        """Trials of the user's are split only where one half has to be held out from the other."""
        s = self.settings
        if s.command in _NEED_NEEDLES:
            return {"fit": trials}
        if s.scores and (s.calibrate_on or s.mode == "zero" or s.command == "cache"):
            return {"held_out": trials}
        return dict(zip(("fit", "held_out"), trials.split(), strict=True))

    def sets(self, model: Any) -> dict[str, Trials]:
        s, codec = self.settings, Codec(connect(model))
        chat = (
            s.chat or s.thinking or (s.command == "paper" and bool(codec.tokenizer.chat_template))
        )
        if self.source is None:
            style: dict[str, Any] = {
                "haystack": self.haystack,
                "seed": s.seed,
                "chat": chat,
                "thinking": s.thinking,
            }
            made = tasks.make_trials(model, **self.built_in | style)
            ready, plain = dict(zip(("fit", "held_out"), made.split(), strict=True)), self.others
        else:
            ready, plain = (
                {},
                self._divide(self.source.trials(model, self._placement(model))) | self.others,
            )
        for name, trials in plain.items():
            prefix = "" if name.startswith(TRANSFER) else s.answer_prefix
            ready[name] = (
                trials.as_chat(model, thinking=s.thinking, answer_prefix=prefix) if chat else trials
            )
        for trials in ready.values():  # a prompt that is too long should not wait for its turn
            tokenise(codec, trials)
        return ready

    @property
    def transfer_names(self) -> list[str]:
        paths = self.settings.transfer or []
        stems = [Path(path).stem for path in paths]
        return stems if len({*stems, "retrieval"}) > len(stems) else paths
