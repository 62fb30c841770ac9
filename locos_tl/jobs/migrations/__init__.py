"""Resuming a run folder of an earlier format version. No other code knows that there are any.

Nothing in such a folder is rewritten: see `trials.py` and `results.py` for what is taken from it.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from locos_tl.data.task import Task
from locos_tl.data.trials import Trials
from locos_tl.defaults import RECENT
from locos_tl.io.files import digest
from locos_tl.jobs.migrations import results, trials
from locos_tl.jobs.options import RetrievalOptions
from locos_tl.jobs.retrieval.inputs import TrialInputs
from locos_tl.jobs.retrieval.presets import Preset, preset_for
from locos_tl.model.text.spacing import space_between
from locos_tl.runs.folder import BESIDE_EARLIER, VERSION, saved_run
from locos_tl.runs.journal import entries
from locos_tl.runs.ledger import Inherit

Settings = dict[str, Any]

_CHANGED_DEFAULTS = {"recent": (32, RECENT), "steer_heads": (5, None)}


class Earlier:
    """What a folder needs if an earlier release began it. For any other, it changes nothing."""

    def __init__(self, folder: Path) -> None:
        saved = saved_run(folder)
        self._folder = folder
        self._saved = saved if saved and saved.version < VERSION else None

    def preset(self, command: str) -> Preset:
        """A `paper` run of version 1 is finished under the protocol that it began with."""
        today = preset_for(command)
        if not (self._saved and self._saved.version == 1 and command == "paper"):
            return today
        return Preset(
            stages=today.stages,
            question_type=today.question_type,
            methods=today.methods,
            rank_every_method=True,
            k=today.k,
            calibration_sample=50,
        )

    def with_its_defaults(self, options: RetrievalOptions) -> RetrievalOptions:
        """An option whose default has changed since stays as the run began with it."""
        if not self._saved:
            return options
        began_with = self._saved.settings
        kept: dict[str, Any] = {}
        if began_with.get("command") == "cache":  # which took its model from score files
            kept["model"] = options.model or began_with["model"]
        for name, (then, now) in _CHANGED_DEFAULTS.items():
            if (
                self._saved.version < 3
                and began_with.get(name) == then
                and getattr(options, name) == now
            ):
                kept[name] = then
        return replace(options, **kept)

    def with_its_inputs(
        self, settings: Settings, stored: Mapping[str, Trials], inputs: TrialInputs
    ) -> Settings:
        """The settings with the folder's own digests, if it was given the same files."""
        if not self._saved:
            return settings
        names = ["trials", "others"] if trials.has_the_same_trials(stored, inputs) else []
        if settings["command"] == "cache":  # which recorded score files that it did not use
            names += ["scores", "rankings"]
        return settings | {name: self._saved.settings.get(name) for name in names}

    def with_its_prompts(self, settings: Settings, prompts: list[str]) -> Settings:
        """The same for `cite`, whose digest also covered where the sentences were cut."""
        if not self._saved:
            return settings
        # A row may now get documents that it had lost, and so only its last line is compared.
        last_lines = {prompt.rpartition("\n")[2].removeprefix("user: ") for prompt in prompts}
        for path in (self._folder / "state" / "progress").glob("citing.*.jsonl"):
            for _, cited in entries(path):
                if cited["prompt"].rpartition("\n")[2].removeprefix("user: ") not in last_lines:
                    return settings
        return settings | {"prompts": self._saved.settings.get("prompts")}

    def with_its_pairs(self, settings: Settings, task: Task) -> Settings:
        """The same for `circuit --pairs`, which trimmed prompts and put spaces before answers."""
        as_then = []
        for item in task.items:
            clean, corrupted = (text.strip(" \t") for text in (item.clean, item.corrupted))
            answers = [text and text.strip() for text in (item.answer, item.rival)]
            as_then.append(
                (clean, corrupted, *(x and space_between(clean, x) + x for x in answers))
            )
        with_no_rival = [(*pair[:3], None) for pair in as_then]  # under a name that it did not know
        recorded = self._saved and self._saved.settings.get("pairs")
        if recorded in (digest(repr(as_then)), digest(repr(with_no_rival))):
            return settings | {"pairs": recorded}
        return settings

    def mended(self, sets: dict[str, Trials], inputs: TrialInputs) -> dict[str, Trials]:
        """Needles where they belong, and no scored trial among the held-out ones."""
        if not self._saved:
            return sets
        return inputs.without_the_scored(trials.with_todays_needles(sets, inputs))

    def inheritance(self, stage: str, stored: Mapping[str, Trials] | None = None) -> Inherit | None:
        if not self._saved:
            return None
        if self._saved.version == 3:
            return results.of_version_3(self._folder, ".jsonl")
        older = results.inheritance(self._folder, self._saved, stage, stored or {})
        added = results.of_version_3(self._folder, BESIDE_EARLIER)
        return lambda work, missing: older(work, missing) | added(work, missing)
