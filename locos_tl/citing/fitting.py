"""`fit_support`: learn from labelled replies what a supported statement looks like to a model."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import precision_recall_curve, roc_auc_score
from sklearn.model_selection import StratifiedGroupKFold, cross_val_predict
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

from locos_tl.citing.cite import CiteOptions, Citer, Request, chosen_heads
from locos_tl.citing.sources import sourced
from locos_tl.citing.support import SupportProbe
from locos_tl.data.trial import is_span
from locos_tl.errors import InputError, counted, located
from locos_tl.io.rows import Expected, Fields, Row, as_text, is_blank, make_row, structured
from locos_tl.io.sources import ReadOptions, open_rows
from locos_tl.io.text import Span, statement_spans
from locos_tl.model.loading.load import as_model
from locos_tl.model.running.batch import Batching
from locos_tl.model.running.decode import prefill
from locos_tl.model.view.identity import describe
from locos_tl.model.view.undo import borrowed
from locos_tl.runs.runner import Runner

_SOURCES = ("source", "source_info", "context", "passages")
_REPLIES = ("response", "reply", "answer", "statement")
_LABELS = ("labels", "supported", "unsupported", "hallucinated", "label")
_VERDICTS = {"supported": True, "unsupported": False, "hallucinated": False}
_TRUTH = dict.fromkeys(["true", "yes", "1", "1.0"], True)

_FOLDS = 5
_C = 0.003  # strong shrinkage, as there are more features than unsupported statements
_NO_QUESTION = "Summarise the document."


_TRUTH |= dict.fromkeys(["false", "no", "0", "0.0"], False)
_EXPECTED = Expected(
    lambda names: "source_id" in names or bool(names & set(_SOURCES) and len(names) > 1),
    "context, reply and supported, with an optional question; or RAGTruth's source and responses",
)
_SOURCE_FILE = "source_info.jsonl"
_RESPONSE_FILE = "response.jsonl"


class LabelledReply(NamedTuple):
    """A reply with its label: whether all of it is supported, or its unsupported spans."""

    where: str
    context: str
    question: str | None
    reply: str
    verdict: bool | list[Span]


def read_labelled(source: Any) -> tuple[str, list[LabelledReply]]:
    """The data's name, and its replies."""
    name, rows = _rows(source)
    replies = []
    for where, fields in rows:
        with located(where):
            replies += _replies_in(where, fields)
    if not replies:
        raise InputError(f"{name} holds no replies: each row needs {_EXPECTED.fields}.")
    return Path(name).name, replies


def _rows(source: Any) -> tuple[str, list[Row]]:
    """The rows of the data. RAGTruth's two files are named by their folder, or by either one."""
    if isinstance(source, (str, Path)):
        path = Path(source).expanduser()
        folder = path.parent if path.name in (_SOURCE_FILE, _RESPONSE_FILE) else path
        if (folder / _SOURCE_FILE).is_file():
            return "RAGTruth", list(_joined(folder))
    name, rows, _ = open_rows(source, _EXPECTED, ReadOptions())
    return name, list(rows)


def _joined(folder: Path) -> Iterator[Row]:
    rows = open_rows(folder / _SOURCE_FILE, _EXPECTED, ReadOptions()).rows
    sources = {str(fields.get("source_id")): fields.get("source_info") for _, fields in rows}
    for where, fields in open_rows(folder / _RESPONSE_FILE, _EXPECTED, ReadOptions()).rows:
        key = str(fields.get("source_id"))
        if key not in sources:
            raise InputError(f"{where}: the source_id {key!r} is not in {_SOURCE_FILE}.")
        yield Row(where, fields | {"source_info": sources[key]})


def _first(fields: Fields, names: tuple[str, ...]) -> tuple[str, Any]:
    for name in names:
        if not is_blank(fields.get(name)):
            return name, fields[name]
    raise InputError(f"No {' or '.join(names)}: each row needs {_EXPECTED.fields}.")


def _replies_in(where: str, fields: Fields) -> list[LabelledReply]:
    context, question = _context_and_question(fields)
    several = structured(fields.get("responses"))
    if several is None:
        return [LabelledReply(where, context, question, *_reply_and_verdict(fields))]
    if not isinstance(several, list) or not all(isinstance(one, Mapping) for one in several):
        raise InputError("responses must be a list, each with a response and its labels.")
    replies = []
    for number, one in enumerate(several, 1):
        own = make_row(f"{where}, response {number}", one.items())
        replies.append(LabelledReply(own.where, context, question, *_reply_and_verdict(own.fields)))
    return replies


def _context_and_question(fields: Fields) -> tuple[str, str | None]:
    name, source = _first(fields, _SOURCES)
    parts = structured(source)
    if isinstance(parts, Mapping) and "passages" in parts:
        return _context_and_question(parts)
    if isinstance(parts, Mapping):  # a record, to be put into words
        source = json.dumps(parts, ensure_ascii=False)
    elif isinstance(parts, list) and all(isinstance(part, str) for part in parts):
        source = "\n\n".join(parts)
    question = fields.get("question")
    return as_text(source, name), None if is_blank(question) else as_text(question, "question")


def _reply_and_verdict(fields: Fields) -> tuple[str, bool | list[Span]]:
    reply = as_text(_first(fields, _REPLIES)[1], "reply")
    _first(fields, _LABELS)  # refuses a row with none
    names = [name for name in _LABELS if not is_blank(fields.get(name))]
    verdicts = [_verdict(name, fields[name], reply) for name in names]
    faults = [span for verdict in verdicts if isinstance(verdict, list) for span in verdict]
    of_the_whole = {verdict for verdict in verdicts if isinstance(verdict, bool)}
    if True in of_the_whole and (faults or False in of_the_whole):
        raise InputError(f"The fields {' and '.join(names)} contradict each other: mend one.")
    return reply, faults if faults or not of_the_whole else of_the_whole.pop()


def _verdict(name: str, label: Any, reply: str) -> bool | list[Span]:
    """Whether the whole reply is supported, or else its unsupported spans."""
    if isinstance(structured(label), list):
        return [_span(one, reply) for one in structured(label)]
    word = str(label).strip().lower()
    if word in _VERDICTS:
        return _VERDICTS[word]
    if word in _TRUTH and name in _VERDICTS:
        return _TRUTH[word] == _VERDICTS[name]
    raise InputError(
        f"The {name} {label!r:.40} does not say whether the reply is supported: name the column "
        "supported or hallucinated, and fill it with true and false."
    )


def _span(label: Any, reply: str) -> Span:
    ends: Any = [label.get("start"), label.get("end")] if isinstance(label, Mapping) else label
    if not is_span(ends) or not 0 <= ends[0] <= ends[1] <= len(reply):
        raise InputError(
            f"The label {label!r:.60} needs a start and an end inside its reply of {len(reply)} "
            "characters."
        )
    return int(ends[0]), int(ends[1])


class Statements(NamedTuple):
    """Labelled statements as one model reads them."""

    features: Float[np.ndarray, "statement feature"]
    shares: Float[np.ndarray, " statement"]  # the score that needs no labels
    supported: Bool[np.ndarray, " statement"]
    contexts: np.ndarray  # a number for each distinct one

    def only(self, chosen: np.ndarray) -> "Statements":
        return Statements(*(column[chosen] for column in self))


def fit_support(
    model: Any, labelled_replies: Any, *, tokenizer: Any = None, progress: bool = True
) -> SupportProbe:
    """Fit a probe for `cite(support=)`. Each reply takes one pass of the model.

    Args:
        model: One from `load`, or a plain `transformers` model with its `tokenizer`.
        labelled_replies: A file, a DataFrame or dicts: in RAGTruth's layout, or with a `context`,
            a `reply`, whether it is `supported`, and maybe a `question`.
    """
    name, replies = read_labelled(labelled_replies)
    labels = [(one.context, label) for one in replies for _, label in _labelled_spans(one)]
    _require_both_classes(labels)
    model = as_model(model, tokenizer)
    with borrowed(model):
        runner = Runner(model, progress=progress)
        view = runner.view
        statements = read_statements(runner, replies)
        probe = fitted(statements, {**describe(view), "shape": list(view.shape), "data": name})
    if probe.meta["auroc"] < 0.5:
        raise InputError(
            f"On held-out sources the probe has an AUROC of {probe.meta['auroc']:.2f}, which is "
            "worse than guessing: check that the labels are right, or give more replies."
        )
    return probe


def _labelled_spans(labelled: LabelledReply) -> list[tuple[Span, bool]]:
    """The statements of a reply, each with its label. A reply that is labelled as a whole is one
    statement, as we cannot tell which part is meant.
    """
    spans = statement_spans(labelled.reply)
    if isinstance(labelled.verdict, bool):
        return [((spans[0][0], spans[-1][1]), labelled.verdict)]
    faults = labelled.verdict
    return [((a, b), not any(start < b and end > a for start, end in faults)) for a, b in spans]


def _require_both_classes(labels: list[tuple[str, bool]]) -> None:
    for wanted, word in ((True, "supported"), (False, "unsupported")):
        contexts = {context for context, label in labels if label == wanted}
        if not contexts:
            raise InputError(
                f"The labels are of one class: no statement is {word}. A probe needs both kinds."
            )
        if len(contexts) < 2:
            raise InputError(
                f"Only {counted(len(contexts), 'context')} has {word} statements. A probe is "
                "checked on contexts that it was not fitted on, so it needs two or more."
            )


def read_statements(runner: Runner, replies: Sequence[LabelledReply]) -> Statements:
    view, tokenizer = runner.view, runner.tokenizer
    citer = Citer(tokenizer, chosen_heads(view, None), CiteOptions(chat=tokenizer.template.exists))
    requests = [_request(citer, one) for one in replies]
    labelled = [_labelled_spans(one) for one in replies]

    def measure(indices: list[int], batching: Batching) -> Iterator[tuple[int, Any]]:
        last = None  # replies to one prompt come in a row, and it is read once
        for index in indices:
            prompt = requests[index].prompt
            [cached] = prefill(view, batching, [prompt.tokens[:-1]], [prompt.marks], after=last)
            last = prompt.tokens[:-1], cached
            reply = prompt.answer.after(prompt.lead.tokens)
            evidence = citer.evidence(requests[index], reply, cached.repeat(1))
            space = len(reply.text) - len(replies[index].reply)
            spans = [(start + space, end + space) for (start, end), _ in labelled[index]]
            yield index, torch.cat([evidence.features(spans), evidence.share(spans)[:, None]], 1)

    prompts = [replace(x.prompt, label=one.where) for x, one in zip(requests, replies, strict=True)]
    results = runner.map_batches("support", prompts, measure, labelled.__getitem__)
    table = torch.cat([torch.as_tensor(rows) for rows in results.values()]).double().numpy()
    numbers = {context: i for i, context in enumerate(dict.fromkeys(x.context for x in replies))}
    supported = [label for index in results for _, label in labelled[index]]
    contexts = [numbers[replies[index].context] for index in results for _ in labelled[index]]
    return Statements(table[:, :-1], table[:, -1], np.array(supported), np.array(contexts))


def _request(citer: Citer, labelled: LabelledReply) -> Request:
    with located(labelled.where):
        documents = [{"id": 1, "text": labelled.context}]
        asked, reply = sourced(labelled.question or _NO_QUESTION, labelled.reply, None, documents)
        return citer.request("The prompt", asked, reply, as_written=False)


def regression() -> Pipeline:
    return make_pipeline(StandardScaler(), LogisticRegression(C=_C, max_iter=2000))


def folds(statements: Statements) -> list[tuple[np.ndarray, np.ndarray]]:
    """Splits of the statements into those to fit on and to check on. No context is in both."""
    features, _, supported, contexts = statements
    fewest = min(len(set(contexts[supported == label])) for label in (False, True))
    return list(StratifiedGroupKFold(min(_FOLDS, fewest)).split(features, supported, contexts))


def fitted(statements: Statements, meta: dict[str, Any]) -> SupportProbe:
    features, _, supported, _ = statements
    held_out = cross_val_predict(
        regression(), features, supported, cv=folds(statements), method="predict_proba"
    )[:, 1]
    precision, recall, cuts = precision_recall_curve(~supported, -held_out)
    best = (precision * recall / (precision + recall).clip(min=1e-12))[:-1].argmax()
    meta = meta | {
        "statements": len(supported),
        "unsupported": int((~supported).sum()),
        "auroc": float(roc_auc_score(supported, held_out)),
        "precision": float(precision[best]),
        "recall": float(recall[best]),
    }
    threshold = -float(cuts[max(best - 1, 0) : best + 1].mean())  # between two statements
    scaler, classifier = regression().fit(features, supported)
    weights = classifier.coef_[0] / scaler.scale_
    bias = float(classifier.intercept_[0] - weights @ scaler.mean_)
    tensors = torch.tensor(np.stack([weights, scaler.scale_]), dtype=torch.float32)
    return SupportProbe(tensors[0].clone(), tensors[1].clone(), bias, threshold, meta)
