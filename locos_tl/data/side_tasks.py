"""Tasks that need no context, to see what else an ablation harms."""

import random
from collections.abc import Iterable

from locos_tl.data.facts import catalogue
from locos_tl.data.meta import TrialMeta
from locos_tl.data.trial import Trial, meta_of
from locos_tl.data.trials import Trials

_N = 48
_SHORT_REPLY = 6  # tokens: a model that rambles on may name the answer by chance
# No place, job, sport or school subject: those are the built-in trials' domain.
_OTHER_FACTS = {
    "The opposite of {} is": (
        "hot:cold tall:short fast:slow heavy:light rich:poor wet:dry early:late empty:full "
        "strong:weak wide:narrow"
    ),
    "The day that comes after {} is": (
        "Monday:Tuesday Wednesday:Thursday Friday:Saturday Saturday:Sunday"
    ),
    "The month that comes after {} is": (
        "January:February March:April June:July August:September October:November November:December"
    ),
    "The chemical symbol for {} is": (
        "gold:Au silver:Ag iron:Fe copper:Cu sodium:Na lead:Pb zinc:Zn helium:He"
    ),
    "The plural of {} is": (
        "child:children mouse:mice tooth:teeth foot:feet woman:women leaf:leaves"
    ),
    "The past tense of {} is": (
        "go:went eat:ate swim:swam write:wrote buy:bought sing:sang take:took see:saw"
    ),
    "A baby {} is called a": "dog:puppy cat:kitten cow:calf sheep:lamb horse:foal bear:cub",
}


def _trials(name: str, pairs: Iterable[tuple[str, str | list[str]]]) -> Trials:
    meta: TrialMeta = {"metric": "whole word", "max_new_tokens": _SHORT_REPLY}
    return Trials(
        Trial(prompt, None, answer, id=f"{name}-{i}", meta=meta)
        for i, (prompt, answer) in enumerate(pairs)
    )


def recall_in_domain(trials: Iterable[Trial], seed: int) -> Trials:
    """The `inference` task's facts, asked outright. Those that `trials` rest on come first."""
    used = {(str(meta.get("relation")), str(meta.get("fact"))) for meta in map(meta_of, trials)}
    relations = catalogue()["relations"]
    facts = [(relation, cue) for relation, entry in relations.items() for cue in entry["facts"]]
    random.Random(f"recall {seed}").shuffle(facts)
    chosen = sorted(facts, key=lambda fact: fact not in used)[:_N]
    return _trials(
        "recall",
        ((relations[r]["recall"].format(cue=cue), relations[r]["facts"][cue]) for r, cue in chosen),
    )


def recall_out_of_domain() -> Trials:
    facts = [
        (form, *pair.split(":")) for form, pairs in _OTHER_FACTS.items() for pair in pairs.split()
    ]
    return _trials("other", ((form.format(cue), answer) for form, cue, answer in facts))


def arithmetic(seed: int) -> Trials:
    """Sums of two digits, after one example."""
    sums = [(a, b) for a in range(1, 10) for b in range(1, 10)]
    chosen = random.Random(f"sums {seed}").sample(sums, _N)
    return _trials("sum", ((f"10 + 20 = 30\n{a} + {b} =", str(a + b)) for a, b in chosen))
