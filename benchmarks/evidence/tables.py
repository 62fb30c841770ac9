"""The manual's other tables. Each function takes the findings of all studies, by name."""

from collections.abc import Iterator

from evidence import plan
from evidence.findings import Findings
from evidence.hallucinations import FILES, RIVALS
from evidence.markdown import cell, table

MODELS = {
    "135m": plan.SMALL.name,
    "360m": plan.MEDIUM.name,
    "granite": plan.GRANITE.name,
    "70m": plan.PYTHIA_70.name,
    "160m": plan.PYTHIA_160.name,
}
SETS = {"relations_everyday": "Everyday", "relations": "Factual"}
_RIVALS = {"attention": "`attention`", "wu": "`wu`", "random": "Random"}


def by_model(studies: Findings, kind: str) -> Iterator[tuple[str, Findings]]:
    for short, name in MODELS.items():
        if f"{kind}-{short}" in studies:
            yield name, studies[f"{kind}-{short}"]


def _by_set(studies: Findings) -> Iterator[tuple[dict[str, str], Findings]]:
    for model, study in by_model(studies, "inferred"):
        for name, found in study["sets"].items():
            yield {"Model": model, "Relations": SETS[name]}, found


def _accuracies(found: Findings) -> Findings:
    lines = {"none": "None", "locos": "`locos`", **_RIVALS}
    return {title: found[line]["accuracy"].mean for line, title in lines.items()}


def _locos_and_attention(found: Findings) -> Findings:
    return {f"`{line}`": found[line]["accuracy"].mean for line in ("locos", "attention")}


def _lead(found: Findings) -> Findings:
    return {"`locos` less `attention`": found["attention"]["locos less it"]}


def _leads(found: Findings) -> Findings:
    return _lead(found) | {"The same, in nats": found["attention"]["locos less it, in nats"]}


def headline(studies: Findings) -> str:
    return table(
        [
            {"Model": model, "Heads ablated": share, "None": found["none"]["accuracy"].mean}
            | _locos_and_attention(found)
            | _lead(found)
            for model, study in by_model(studies, "inferred")
            for share, found in (("2%", study["pooled"]), ("4%", study["pooled"]["twice k"]))
        ]
    )


def samples(studies: Findings) -> str:
    return table(
        [
            label
            | {"Correct scoring trials": found["scored"], "Held-out trials": found["trials"]}
            | {"Facts in them": found["groups"], "Accuracy": found["none"]["accuracy"]}
            | {"With no needle": found["no_needle"]["accuracy"].mean}
            | {"With a wrong question": found["wrong_question"]["accuracy"].mean}
            for label, found in _by_set(studies)
        ]
    )


def inferred(studies: Findings) -> str:
    return table(
        [
            label
            | _accuracies(found)
            | {"Bottom": found["bottom"]["accuracy"].mean}
            | _leads(found)
            for label, found in _by_set(studies)
        ]
    )


def twice_k(studies: Findings) -> str:
    return table(
        [
            label | _locos_and_attention(found["twice k"]) | _leads(found["twice k"])
            for label, found in _by_set(studies)
        ]
    )


def heads(studies: Findings) -> str:
    return table([label | {"Top heads": found["heads"]} for label, found in _by_set(studies)])


def families(studies: Findings) -> str:
    return table(
        [
            {"Model": model, "Family": name.capitalize(), "Facts": found["groups"]}
            | {"Accuracy": found["none"]["accuracy"].mean}
            | {"With no needle": found["no_needle"]["accuracy"].mean}
            | {"Change under `locos`": found["locos"]["change"]}
            | {"Under heads found on places": found["places"]["change"]}
            | _lead(found)
            for model, study in by_model(studies, "inferred")
            for name, found in study["families"].items()
        ]
    )


def literal(studies: Findings) -> str:
    parts = [
        (model, title, study[task])
        for model, study in by_model(studies, "checks")
        for task, title in (("inferred", "Inferred"), ("literal", "Stated"))
    ]
    parts += [(model, "In XQuAD's passage", study) for model, study in by_model(studies, "copied")]
    return table(
        [
            {"Model": model, "The answer is": title, "Trials": found["trials"]}
            | _accuracies(found)
            | _leads(found)
            for model, title, found in sorted(parts, key=lambda part: part[0])
        ]
    )


def translated(studies: Findings) -> str:
    rows = []
    for model, study in by_model(studies, "translated"):
        rows.append({"Model": model, "Questions": study["asked"], "Accuracy": study["accuracy"]})
        if "ablated" in study:
            rows[-1] |= {"Held out": study["ablated"]["trials"]} | _lead(study["ablated"])
    return table(rows)


def specificity(studies: Findings) -> str:
    tasks = {
        "Inferred answers": ("inferred", "locos"),
        "The same, stated": ("literal", "inferred"),
        "The same facts, from memory": ("recall", "locos"),
        "Sums": ("arithmetic", "locos"),
    }
    return table(
        [
            {"Model": model, "Task": title, "Trials": study[task]["trials"]}
            | {"Accuracy": study[task]["none"]["accuracy"].mean}
            | {"Change under `locos`": study[task][line]["change"]}
            | {"Under random heads": study[task]["random"]["change"]}
            for model, study in by_model(studies, "checks")
            for title, (task, line) in tasks.items()
        ]
    )


def depth(studies: Findings) -> str:
    effects = {"direct": "Direct effects", "total": "Total effects", "direct − total": "Difference"}
    return table(
        [
            {"Model": model} | {title: study["depth"][x] for x, title in effects.items()}
            for model, study in by_model(studies, "checks")
        ]
    )


def by_length(studies: Findings, part: str) -> Iterator[tuple[Findings, Findings]]:
    for model, study in by_model(studies, "lengths"):
        for length, found in study[part].items():
            yield {"Model": model, "Tokens": int(length)}, found


def lengths(studies: Findings) -> str:
    lines = {"no_needle": "With no needle", "locos": "`locos`", "random": "Random"}
    return table(
        [
            label
            | {"Accuracy": found["none"]["accuracy"].mean}
            | {title: found[line]["change, in nats"] for line, title in lines.items()}
            | {"`locos` less `attention`": found["attention"]["locos less it, in nats"]}
            for label, found in by_length(studies, "ablated")
        ]
    )


def accuracy_by_length(studies: Findings) -> str:
    lines = {"no_needle": "With no needle", "random": "Random"}
    return table(
        [
            label
            | {"Trials": found["trials"], "None": found["none"]["accuracy"]}
            | {title: found[line]["accuracy"].mean for line, title in lines.items()}
            | _locos_and_attention(found)
            | _lead(found)
            for label, found in by_length(studies, "ablated")
        ]
    )


def rankings(studies: Findings) -> str:
    return table(
        [
            label
            | {"Top heads that are also those of 64 tokens": found["shared"]}
            | {"Share of the score that those of 64 tokens hold": found["share of the score"]}
            for label, found in by_length(studies, "rankings")
            if label["Tokens"] != plan.LENGTH
        ]
    )


def knock_outs(studies: Findings) -> str:
    return table(
        [
            label
            | {"`locos`, knocked out": found["knocked out"]["locos"]["change, in nats"]}
            | {"Less `attention`": found["knocked out"]["attention"]["locos less it, in nats"]}
            | {"Times ablation's damage": found["share of retrieval"]}
            | {"Share of the needle's worth": found["share of the needle"]}
            for label, found in by_length(studies, "ablated")
        ]
    )


def transfer(studies: Findings) -> str:
    rows = []
    for model, study in by_model(studies, "transfer"):
        rows.append({"Model": model, "Questions": study["asked"], "Accuracy": study["accuracy"]})
        if found := study.get("ablated"):
            rows[-1]["Change under `locos`"] = found["locos"]["change"]
            rows[-1]["Under random heads"] = found["random"]["change"]
    return table(rows)


def detectors(studies: Findings) -> str:
    lines = {name: x for name, x in studies["detectors-135m"].items() if isinstance(x, dict)}
    titles = {"none": "None", "random": "Random"}
    rows = []
    for name, found in sorted(lines.items(), key=lambda line: line[1]["accuracy"].mean):
        row = {"Heads ablated": titles.get(name, f"`{name}`"), "Accuracy": found["accuracy"]}
        if name != "locos":
            row["`locos` less that"] = found["locos less it"]
            row["The same, in nats"] = found["locos less it, in nats"]
        rows.append(row)
    return table(rows)


def _by_replies(studies: Findings) -> Iterator[tuple[dict[str, str], Findings]]:
    for name in FILES:
        for model, study in by_model(studies, "transport"):
            yield {"Set": name, "Model": model}, study[name]


def replies(studies: Findings) -> str:
    sets = {name: studies["transport-160m"][name] for name in FILES}
    return table(
        [
            {"Set": name, "Responses": found["responses"], "Hallucinated": found["hallucinated"]}
            | {"Pairs of a right and a wrong response": found["pairs"]["all"]}
            | {"Pairs that the control keeps": found["pairs"]["controlled"]}
            | {"AUROC of length alone": found["length alone"]}
            for name, found in sets.items()
        ]
    )


def detection(studies: Findings) -> str:
    rows = []
    for label, found in _by_replies(studies):
        row = label | {"Best measure": found["best measure"], "Its LC-AUROC": found["best"]}
        for method in RIVALS:
            joint = found["joint"][method]
            title = method[0].upper() + method[1:]
            row[title] = f"**{cell(joint.mean)}**" if joint.low > 0.5 else joint.mean
        rows.append(row)
    return table(rows)


def polarity(studies: Findings) -> str:
    return table(
        [
            label
            | {name.capitalize(): signed for name, signed in found["signed"].items()}
            | {"Lead of sd": found["lead of sd"]}
            for label, found in _by_replies(studies)
        ]
    )
