"""Resuming a run folder of an earlier format version. No other code knows that there are any.

Nothing in such a folder is rewritten. Versions 1 and 2 saved results under a trial's place and a
condition's name, and their trials are not quite those that today's readers would make. Results are
taken over wherever today's code would compute the same, and the others are computed again. Version
3 has today's keys, but for patching and circuits.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from locos_tl.data.pair_files import PairRow
from locos_tl.data.placement import as_needle, needs_placing, trials_from
from locos_tl.data.trial import Trial
from locos_tl.data.trials import Trials
from locos_tl.defaults import RECENT
from locos_tl.io.files import digest
from locos_tl.io.text import BRIEF_LEAD_IN, LEAD_IN, shifted
from locos_tl.jobs.options import RetrievalOptions
from locos_tl.jobs.presets import Preset, preset_for
from locos_tl.jobs.trial_inputs import TrialInputs
from locos_tl.model.checking.check_shortcuts import has_learned_sinks
from locos_tl.model.text.prompt import Prompt, space_between
from locos_tl.model.text.template import THINKING
from locos_tl.model.text.tokenizer import Tokenizer
from locos_tl.runs.folder import BESIDE_EARLIER, VERSION, SavedRun, saved_run
from locos_tl.runs.ledger import Cell, Inherit, Journal, Work, entries, key_of

# From a computation's file, a prompt and its place today to its place then, if it was there.
Place = Callable[[str, Any, int], int | None]

_SIDE_TASKS = ("literal", "recall_in_domain", "recall_out_of_domain", "arithmetic")
_STOP_TOKENS = ("<|im_end|>", "<|eot_id|>", "<|end|>", "<end_of_turn>", "<|endoftext|>")
_EXACT_PATCHING = ("patching", "patching_all", "residual_patching")
_LEADS = ("", "</think>\n\n", "<think>\n\n</think>\n\n")

_Description = tuple[Sequence[str], Sequence[str]]  # a trial's answers, and parts of its prompt

Settings = dict[str, Any]

_CHANGED_DEFAULTS = {"recent": (32, RECENT), "steer_heads": (5, None)}


def earlier_entries(folder: Path, name: str, began_as: int) -> Iterator[tuple[str, Any, int]]:
    """Each key and result, with the version that wrote it."""
    for path in sorted((folder / "state" / "progress").glob(f"{name}.*.jsonl")):
        if not path.name.endswith(BESIDE_EARLIER):
            version = 2 if path.name.endswith(".v2.jsonl") else began_as
            yield from ((key, result, version) for key, result in entries(path))


def _inheritance_of(
    folder: Path, saved: SavedRun, stage: str, stored: Mapping[str, Trials]
) -> Inherit:
    """The results that one stage takes over. They are of the `stored` trials."""
    place = _places_in(stored)
    uses: Counter[str] = Counter()

    def inherit(work: Work, missing: list[Cell]) -> dict[Cell, Any]:
        file = _file_name(stage, work.name, uses[work.name])
        uses[work.name] += 1
        # Fused attention could drop learned sinks, and half precision rounded effects away.
        was_wrong = has_learned_sinks(work.view) or work.view.is_widened
        if file is None or work.name == "calibration" or was_wrong:
            return {}
        cells = {f"{place(file, work.prompts[i], i)}/{x}": (i, x) for i, x in missing}
        decodes_alike = _decodes_alike(Tokenizer(work.view))
        found = {}
        for key, result, version in earlier_entries(folder, file, saved.version):
            if key not in cells:
                continue
            if version == 1:
                result = _from_version_1(result)
            if result is not None and _still_holds(
                work, cells[key], result, version, decodes_alike
            ):
                found[cells[key]] = result
        return found if saved.settings.get("scores") else _of_todays_heads(work, found)

    return inherit


def of_version_3(folder: Path, suffix: str) -> Inherit:
    """The results of version 3 whose keys have changed: those of exact patching. Its circuits are
    computed again, as they lack the positions and the KL divergence.
    """

    def inherit(work: Work, missing: list[Cell]) -> dict[Cell, Any]:
        if work.name not in _EXACT_PATCHING or work.view.is_widened:
            return {}
        saved = Journal(folder / "state" / "progress", 0, suffix).read(work.name)
        keys = {x: key_of(work.prompts[x[0]], work.inputs(x)[0]) for x in missing}
        return {cell: saved[key] for cell, key in keys.items() if key in saved}

    return inherit


def _file_name(stage: str, computation: str, use: int) -> str | None:
    if computation == "citing":
        return None  # which sentence is cited, among sentences that were cut otherwise
    if computation.startswith("attribution_patching"):
        return None  # from a single gradient
    if computation == "cache":
        return None  # of whole KV groups, which is another rule
    if stage == "direct-path" and computation == "scoring":
        return "direct_path"
    if stage == "transfer" and use:
        return f"task_{use}"
    if stage == "specificity" and use:
        return None if use == 1 else _SIDE_TASKS[use - 1]  # the literal prompts had no lead-in
    return computation


def _from_version_1(result: Any) -> Any:
    """A result of version 1 in today's form, or None if it must be computed again. That version
    ended a reply at a newline before any text, and did not record a reply's being cut off.
    """
    if not isinstance(result, dict) or "generation" not in result:
        return result
    if result.get("verdict") == "forced":
        return {**result, "generation": ""}
    if not result["generation"] and result.get("verdict") != "still thinking":
        return None
    if "accuracy" in result:
        return {**result, "verdict": "correct" if result["accuracy"] else "wrong"}
    return {"scores": {}, **result}


def _decodes_alike(tokenizer: Tokenizer) -> bool:
    """Whether versions 1 and 2 ended this model's replies as we do. They knew `<think>` alone, and
    stop tokens by their names.
    """
    added = tokenizer.hf.get_added_vocab()
    stops = tokenizer.end_tokens | {added[name] for name in _STOP_TOKENS if name in added}
    harmless = {added.get("<|endoftext|>")}
    return tokenizer.template.blocks == [THINKING] and (stops ^ tokenizer.stop_tokens) <= harmless


def _is_forced_alike(prompt: Prompt, version: int) -> bool:
    """Whether that version forced the same answer tokens. Versions 1 and 2 put a space before every
    answer that followed none, and version 1 knew no lead.
    """
    lead = prompt.lead.text
    had_space = (prompt.text + lead)[-1].isspace()
    is_spaced_alike = not prompt.forced or had_space != prompt.answer.text.startswith(" ")
    return is_spaced_alike and lead in (_LEADS if version == 2 else ("",))


def _still_holds(work: Work, cell: Cell, result: Any, version: int, decodes_alike: bool) -> bool:
    prompt: Any = work.prompts[cell[0]]
    if work.name == "steering" and work.inputs(cell)[1].nudge.attending:
        return False  # those lines boosted the heads' writes, and now the heads attend more
    if not isinstance(result, dict) or "generation" not in result:
        return _is_forced_alike(prompt, version)

    is_scored = "scores" in result
    if is_scored and result["verdict"] in ("correct", "forced"):
        *_, methods = work.inputs(cell)
        if not set(methods) <= set(result["scores"]):  # one ran out of memory
            return False
    if result["verdict"] == "forced":
        return _is_forced_alike(prompt, version)
    is_correct = result["verdict"] == "correct"
    used_forcing = "logprob" in result or (is_scored and result["scores"] and not is_correct)
    if not decodes_alike or (used_forcing and not _is_forced_alike(prompt, version)):
        return False
    if is_scored and is_correct and result["generation"].endswith(("/", ":", "+")):
        return False  # decoding stopped at the "3/" of 3/4
    return bool(prompt.judge.find(result["generation"])) == is_correct


def _of_todays_heads(work: Work, found: dict[Cell, Any]) -> dict[Cell, Any]:
    """The results that are of today's heads. A ranking could change between two starts of a run,
    and no old result records its heads.

    So each condition's oldest result is computed again, and must come out the same. A steered
    reply says too little for that.
    """
    holds: dict[str, bool] = {}
    for cell, result in found.items():
        condition = cell[1]
        if condition in holds:
            continue
        name, _, point = condition.partition("/")
        is_unedited = point.rpartition("/")[2] == "0"
        if not condition or is_unedited or name == "cad" or name.startswith("random"):
            holds[condition] = True
        elif "logprob" in result:
            tolerance = max(1e-3, work.view.tolerance)
            now = work.compute(cell)["logprob"]
            holds[condition] = math.isclose(now, result["logprob"], abs_tol=tolerance)
        else:
            holds[condition] = False
    return {cell: result for cell, result in found.items() if holds[cell[1]]}


def _places_in(stored: Mapping[str, Trials]) -> Place:
    """A function from a trial to its place in the stored trials. Places have moved, as scored
    trials are now left out of the held-out ones, and some needles are marked anew.
    """
    known = {trial for trials in stored.values() for trial in trials}
    held_out = {trial: index for index, trial in enumerate(stored.get("held_out", ()))}

    def place(file: str, prompt: Any, index: int) -> int | None:
        if not stored:
            return index
        if file in ("ablation", "ablation_no_needle", "steering"):
            return held_out.get(prompt.trial)
        is_side_task = file.startswith(("recall_", "arithmetic"))
        return index if is_side_task or prompt.trial in known else None

    return place


def with_todays_needles(stored: Mapping[str, Trials], inputs: TrialInputs) -> dict[str, Trials]:
    """The stored trials with their needles marked again. Where a needle is the answer's sentence,
    versions 1 and 2 could cut it in the wrong place.
    """
    by_answers = defaultdict(list)
    for trial in inputs.source.whole if inputs.source else ():
        by_answers[trial.answers].append(trial)

    def marked_again(trial: Trial) -> Trial:
        choices = []
        for today in by_answers[trial.answers]:
            start, end = today.context_span or (0, 0)
            found = trial.prompt.find(today.prompt[start:end])
            if end and found >= 0 and today.prompt[end:] in trial.prompt:
                choices.append(tuple(shifted(span, found - start) for span in today.spans))
        if len(choices) != 1 or choices[0] == trial.spans:
            return trial
        return replace(trial, needle=choices[0])

    return {name: Trials(map(marked_again, trials)) for name, trials in stored.items()}


def has_the_same_trials(stored: Mapping[str, Trials], inputs: TrialInputs) -> bool:
    """Whether the stored trials are those of the files that are given now.

    Digests cannot tell, as the readers now mark contexts and groups, part lists that were glued
    together, and add lead-ins. So texts are compared, without lead-ins, white space or bars.
    """
    for name, trials in inputs.others.items():
        if name not in stored or not _are_among(stored[name], trials):
            return False
    if inputs.source is None:
        return set(stored) == {"fit", "held_out", *inputs.others}
    if not set(stored) <= {"fit", "held_out", "calibration", *inputs.others}:
        return False
    own = [trial for name in stored if name not in inputs.others for trial in stored[name]]
    if needs_placing(inputs.source, inputs.placement):
        needles = inputs.source.needles or map(as_needle, inputs.source.whole)
        return _all_described(own, [(x.answers, [x.before, x.text, x.after]) for x in needles])
    trials = trials_from(inputs.source, None, inputs.placement)
    if "fit" in inputs.others:  # then one half of the file may not have been stored
        return _all_described(own, _descriptions(trials))
    return _are_among(own, trials)


def _descriptions(trials: Sequence[Trial]) -> list[_Description]:
    return [(trial.answers, [trial.prompt]) for trial in trials]


def _are_among(stored: Sequence[Trial], given: Sequence[Trial]) -> bool:
    return len(stored) == len(given) and _all_described(stored, _descriptions(given))


def _all_described(stored: Sequence[Trial], descriptions: Sequence[_Description]) -> bool:
    by_answer = defaultdict(list)
    for answers, parts in descriptions:
        by_answer[_squeezed("".join(answers))].append([_squeezed(part) for part in parts])
    for trial in stored:
        prompt = _squeezed(trial.prompt)  # with any chat template around it
        candidates = by_answer[_squeezed("".join(trial.answers))]
        if not any(all(part in prompt for part in parts) for parts in candidates):
            return False
    return True


def _squeezed(text: str) -> str:
    text = text.replace(BRIEF_LEAD_IN, "").replace(LEAD_IN, "")
    return "".join(text.replace("|", "").split())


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
        """The options, with any default that has changed as the run began with it."""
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
        names = ["trials", "others"] if has_the_same_trials(stored, inputs) else []
        if settings["command"] == "cache":  # which recorded score files that it did not use
            names += ["scores", "rankings"]
        return settings | {name: self._saved.settings.get(name) for name in names}

    def with_its_prompts(self, settings: Settings, prompts: list[str]) -> Settings:
        """`with_its_inputs` for `cite`, whose digest also covered where the sentences were cut."""
        if not self._saved:
            return settings
        # A row may now get documents that it had lost, and so only its last line is compared.
        last_lines = {prompt.rpartition("\n")[2].removeprefix("user: ") for prompt in prompts}
        for path in (self._folder / "state" / "progress").glob("citing.*.jsonl"):
            for _, cited in entries(path):
                if cited["prompt"].rpartition("\n")[2].removeprefix("user: ") not in last_lines:
                    return settings
        return settings | {"prompts": self._saved.settings.get("prompts")}

    def with_its_pairs(self, settings: Settings, rows: Sequence[PairRow]) -> Settings:
        """`with_its_inputs` for `circuit --pairs`, which trimmed prompts and spaced answers."""
        as_then = []
        for item in rows:
            clean, corrupted = (text.strip(" \t") for text in (item.clean, item.corrupted))
            answers = [text and str(text).strip() for text in (item.answer, item.rival)]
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
        return inputs.without_the_scored(with_todays_needles(sets, inputs))

    def inheritance(self, stage: str, stored: Mapping[str, Trials] | None = None) -> Inherit | None:
        if not self._saved:
            return None
        if self._saved.version == 3:
            return of_version_3(self._folder, ".jsonl")
        older = _inheritance_of(self._folder, self._saved, stage, stored or {})
        added = of_version_3(self._folder, BESIDE_EARLIER)
        return lambda work, missing: older(work, missing) | added(work, missing)
