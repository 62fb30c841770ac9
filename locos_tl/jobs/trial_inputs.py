"""A command's trials, which are checked as far as possible before a model is loaded."""

from collections.abc import Mapping, Set
from dataclasses import replace
from pathlib import Path
from typing import Literal

from locos_tl.data.built_in import LENGTHS, N_TRIALS, check_trial_options, make_trials
from locos_tl.data.facts import OwnFact, read_facts
from locos_tl.data.haystack import check_grid, read_haystack
from locos_tl.data.own_format import NeedleChoice
from locos_tl.data.placement import RELATED, Placement, Source, needs_placing, trials_from
from locos_tl.data.prompts import tokenise
from locos_tl.data.reading import read_source, read_trials
from locos_tl.data.trials import Trials, as_jsonl, from_source, is_among, require_needles
from locos_tl.errors import InputError, counted
from locos_tl.io.files import digest, read_text
from locos_tl.io.sources import read_options
from locos_tl.jobs.options import RetrievalOptions
from locos_tl.jobs.presets import Preset, limits_of, sets_on_grids, step_by_step
from locos_tl.model import Model
from locos_tl.model.checking.self_check import checked_view
from locos_tl.model.text.tokenizer import Tokenizer

TRANSFER = "transfer_"
Use = Literal["fit", "held_out", "both"]  # the sets that the user's own trials are needed for

_MADE_DEFAULTS = {"task": "inference", "n": N_TRIALS, "distractors": 2, "rival": False}
_OF_FILES = ("format", "subset", "split", "question_type", "answer_prefix", "calibrate_on")


class TrialInputs:
    """A command's trials. `recorded` describes them in the settings, and `sets` makes them."""

    def __init__(
        self, options: RetrievalOptions, preset: Preset, use: Use, scored: Set[str]
    ) -> None:
        """`scored` are the ties of the trials behind any score files."""
        self._scored = scored
        self._left_out = 0
        self._options = options
        self._preset = preset
        self._use = use
        self._cites_needles = options.needles == "cited"
        self.recorded = {name: getattr(options, name) for name in _MADE_DEFAULTS}
        self.placement = self._placement()
        self.source: Source | None = None
        self._facts: list[OwnFact] | None = None
        if self._options.trials:
            self.source = self._read(self._options.trials)
        else:
            self._check_made()
        self.others = self._read_others()
        # Files count by their content, and not by their names.
        self.recorded["calibrate_on"] = None
        self.recorded["transfer"] = None
        self.recorded["others"] = {name: digest(as_jsonl(x)) for name, x in self.others.items()}

    def _placement(self) -> Placement:
        options = self._options
        haystack = options.haystack
        if haystack and (haystack != RELATED or Path(haystack).is_file()):
            haystack = read_haystack(haystack, self._options.encoding)
            self.recorded["haystack"] = digest(haystack)
        return Placement(haystack, options.lengths, options.depths, options.n, self._options.seed)

    def _refuse_any(self, names: tuple[str, ...], reason: str) -> None:
        for name in names:
            if getattr(self._options, name) not in (None, ""):
                raise InputError(f"--{name.replace('_', '-')} {reason}")

    def _check_made(self) -> None:
        self._refuse_any(_OF_FILES, "goes with --trials: drop it, or give your own trials.")
        if self._options.haystack == self.placement.haystack == RELATED:
            raise InputError("--haystack related takes the other passages of --trials: give those.")
        if self._options.facts:
            self._facts = read_facts(self._options.facts, self._options.encoding)
            self.recorded["facts"] = digest(repr(self._facts))
        elif not self._options.haystack:
            self._refuse_any(("encoding",), "goes with --trials, --facts or --haystack: drop it.")
        for name, default in _MADE_DEFAULTS.items():
            if self.recorded[name] is None:
                self.recorded[name] = default
        chosen = {name: self.recorded[name] for name in _MADE_DEFAULTS}
        check_trial_options(seed=self._options.seed, own_facts=bool(self._facts), **chosen)
        if self.recorded["n"] < 2:
            raise InputError("--n must be at least 2: half of the trials are held out.")
        lengths, depths = check_grid(self._options.lengths, self._options.depths, LENGTHS)
        self.recorded["lengths"] = lengths
        self.recorded["depths"] = depths

    def _read(self, path: str) -> Source:
        options = self._options
        reason = "shapes the built-in tasks: drop it, or drop --trials."
        self._refuse_any(("task", "distractors", "rival", "facts"), reason)
        if options.answer_prefix and (self._options.thinking or not self._options.chat):
            raise InputError(
                "--answer-prefix needs --chat and no --thinking; a plain prompt can end in it."
            )
        reading = NeedleChoice(self._options.seed, first_name=self._preset.grids is not None)
        source = read_source(path, options.format, read_options(options), reading)
        if kind := options.question_type or self._preset.question_type:
            needles = [x for x in source.needles if x.meta.get("question_type") == kind]
            if not needles:
                raise InputError(
                    f"{path} holds no NoLiMa questions of the type {kind!r}: check it and "
                    "--question-type."
                )
            source = replace(source, needles=needles)
        if (self._use == "fit" or "score" in self._preset.stages) and not self._cites_needles:
            require_needles(source.whole)
        if needs_placing(source, self.placement):
            check_grid(self._options.lengths, self._options.depths, LENGTHS)
            books = [] if self._options.haystack else [read_text(book) for book in source.books]
            self.recorded["trials"] = digest(repr([source.needles, books]) + as_jsonl(source.whole))
        else:
            trials = trials_from(source, None, self.placement)
            self._divide(trials)
            self.recorded["trials"] = digest(as_jsonl(trials))
        return source

    def _read_others(self) -> dict[str, Trials]:
        others = {}
        if self._options.calibrate_on:
            others["fit"] = read_trials(self._options.calibrate_on)
        for index, path in enumerate(self._options.transfer or ()):
            trials = read_trials(path, n=self._options.transfer_trials, seed=self._options.seed)
            if self._preset.transfer_tokens:
                tokens = limits_of(self._options, self._preset.transfer_tokens).max_new_tokens
                trials = Trials(step_by_step(trial, tokens) for trial in trials)
            others[f"{TRANSFER}{index}"] = trials
        return others

    def _divide(self, trials: Trials) -> dict[str, Trials]:
        """Split the user's trials, but only if one half must be held out from the other."""
        scored = Trials(trial for trial in trials if is_among(trial, self._scored))
        if self._use != "both":
            return self.without_the_scored({self._use: trials})
        fit, held_out = (scored, trials) if scored else trials.split()
        return self.without_the_scored({"fit": fit, "held_out": held_out})

    def without_the_scored(self, sets: dict[str, Trials]) -> dict[str, Trials]:
        """The trials less those that chose the heads, which cannot test them."""
        trials = sets.get("held_out", ())
        unseen = Trials(trial for trial in trials if not is_among(trial, self._scored))
        if len(unseen) == len(trials):
            return sets
        if not unseen:
            raise InputError(
                f"All {counted(len(trials), 'trial')} were used for these scores, so none is held "
                "out to test them on. Give other trials; or score a sample (score --n), and the "
                "rest are held out; or use `locos-tl run`, which splits them."
            )
        self._left_out = len(trials) - len(unseen)
        return sets | {"held_out": unseen}

    def named(self, sets: Mapping[str, Trials]) -> dict[str, Trials]:
        """The sets with the names of their files, which stored trials do not have."""
        names = dict.fromkeys(sets, self._options.trials or self._options.facts)
        names |= {f"{TRANSFER}{index}": x for index, x in enumerate(self._options.transfer or ())}
        return {key: from_source(trials, names[key]) for key, trials in sets.items()}

    def sets(self, model: Model) -> dict[str, Trials]:
        options = self._options
        tokenizer = Tokenizer(checked_view(model))
        grids = self._preset.grids
        in_chat = options.chat or options.thinking
        sets: dict[str, Trials] = {}
        if self.source is None:
            sets["fit"], sets["held_out"] = self._make(model).split()
            sets = self.without_the_scored(sets)
            plain = {}
        elif grids:
            plain = sets_on_grids(self.source, model, self.placement, grids, options)
            sets["calibration"] = plain.pop("calibration")
        else:
            plain = self._divide(trials_from(self.source, model, self.placement))
        for name, trials in (plain | self.others).items():
            by_protocol = grids and name != "fit" and tokenizer.hf.chat_template
            if in_chat or by_protocol:
                prefix = "" if name.startswith(TRANSFER) else self._options.answer_prefix
                trials = trials.as_chat(model, thinking=options.thinking, answer_prefix=prefix)
            sets[name] = trials
        for trials in sets.values():  # a prompt that is too long should not wait for its turn
            tokenise(tokenizer, trials)
        return sets

    def _make(self, model: Model) -> Trials:
        chosen = {name: self.recorded[name] for name in (*_MADE_DEFAULTS, "lengths", "depths")}
        return make_trials(
            model,
            haystack=self.placement.haystack,
            seed=self._options.seed,
            chat=self._options.chat,
            thinking=self._options.thinking,
            facts=self._facts,
            **chosen,
        )

    def transfer_names(self) -> list[str]:
        """Each file's stem, or its whole path if two would be named alike."""
        paths = self._options.transfer or []
        stems = []
        for path in paths:
            name, _, part = path.partition("::")
            stems.append(f"{Path(name).stem} {part}".strip())
        return stems if len({*stems, "retrieval"}) > len(stems) else paths

    def held_out_note(self) -> list[str]:
        if not self._left_out:
            return []
        return [
            f"Left out of the test: {counted(self._left_out, 'trial')} that the scores rest on."
        ]

    def described(self, sets: Mapping[str, Trials]) -> list[str]:
        """Sentences for the report, on where the trials came from."""
        given = self._options.trials or self._options.facts
        origin = Path(given).name if given else f"the built-in {self.recorded['task']} task"
        sizes = {"fit": "for scoring and calibration", "held_out": "for testing"}
        parts = [f"{counted(len(sets[x]), 'trial')} {use}" for x, use in sizes.items() if x in sets]
        remarks = [*(self.source.remarks if self.source else []), *self.held_out_note()]
        return [f"From {origin}: {' and '.join(parts)}.", *remarks]
