"""The code that prints the explorer's numbers again, in a fresh kernel."""

from locos_tl.data.task import Task
from locos_tl.explorer.session import REPLY_TOKENS, Session


def code_of(session: Session) -> str:
    case, about = session.case, session.about
    options = f'dtype="{about["dtype"]}"'
    if about.get("revision"):
        options += f', revision="{about["revision"]}"'
    trial = case.trial
    meta = f", meta={dict(trial.meta)!r}" if trial.meta else ""
    lines = [
        "import math",
        "import locos_tl as lt",
        "",
        f"model = lt.load({about['model']!r}, {options})",
        *(f"# Put back your hook: {name}" for name in about.get("hooks", [])),
        f"trial = lt.Trial({trial.prompt!r}, {trial.needle!r}, {trial.answer!r}{meta})",
        *_pair(session),
        *_outcome(session),
    ]
    node = session.node
    if node and node.kind in ("head", "MLP"):
        token = session.shown_token()
        at = f", position={token}" if token < len(case.pair.prompt.tokens) else ""
        lines += ["", f'found = lt.inspect_head(model, "{node}", pair{at})']
        if node.kind == "head":
            lines += ["print(found.looks().head())", "print(found.why().head())"]
    if node:
        group = node.index * session.n_kv_heads // session.shape[1]
        receivers = [str(node)] + [f"L{node.layer}KV{group}"] * (node.kind == "head")
        lines += [
            f'edges = lt.find_circuit(model, pair, edges="all", steps={case.steps}).to_frame()',
            f"print(edges[edges.receiver.isin({receivers}) & edges.input.isin(['v', ''])].head())",
            f'print(edges[edges.sender == "{node}"].head())',
        ]
    return "\n".join(lines)


def _pair(session: Session) -> list[str]:
    task = session.case.task
    [item] = task.items
    if item.trial:
        return ["pair = lt.make_task(model, [trial])"]
    texts = [f"    {[x] if x else None!r}," for x in item[1:5]]
    options = {"positions": {name: [at] for name, at in session.case.pair.named.items()}}
    options["values"] = {name: [value] for name, value in item.values.items()}
    more = [f"    {name}={value!r}," for name, value in options.items() if value]
    if callable(task.metric):
        more.append("    metric=metric,  # the task's own function, which you must define")
    elif task.metric:
        more.append(f"    metric={task.metric!r},")
    return ["pair = lt.Task(", *texts, *more, ")"]


def _outcome(session: Session) -> list[str]:
    """The ablation, with the answer's probability, the reply, and the gap that is left."""
    case, given = session.case, session.given
    lines = ["", f"out = {[str(part) for part in session.out]}"]
    if not case.is_a_trial:
        lines.append(
            'print(lt.ablation_curve(model, pair, {"out": out}, k=[len(out)], controls=[]))'
        )
        how = 'mode="resample", source=pair'
    elif session.out:
        prompts = given.corrupted if isinstance(given, Task) else [x.prompt for x in given]
        lines += ["prompts = [", *(f"    {prompt!r}," for prompt in prompts), "]"]
        how = "calibrate_on=prompts"
    else:
        how = 'mode="zero"'
    lines += [
        f"with lt.ablate(model, out, {how}):",
        f"    print(repr(lt.generate(model, trial.prompt, max_new_tokens={REPLY_TOKENS})))",
    ]
    if not case.pair.sides:
        lines += [
            '    how = {"k": [0], "mode": "zero", "controls": [], "max_new_tokens": 1}',
            '    logprob = lt.ablation_curve(model, [trial], {"x": []}, **how).trials.logprob[0]',
            '    print(f"The answer\'s probability is {math.exp(logprob):.3g}")',
        ]
    return lines
