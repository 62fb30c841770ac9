"""The central claim in two figures."""

import pandas as pd
from plotly.graph_objects import Figure
from plotly.subplots import make_subplots

from evidence.findings import Findings
from evidence.tables import by_model
from locos_tl.plots import figures


def central_claim(studies: Findings) -> Figure:
    """The accuracy without LOCOS's heads less that without attention's, by kind of answer."""
    parts = []
    for model, study in by_model(studies, "inferred"):
        parts.append(("must be inferred", f"Facts, {model}, 2%", study["pooled"]))
        parts.append(("must be inferred", f"Facts, {model}, 4%", study["pooled"]["twice k"]))
    for model, study in by_model(studies, "checks"):
        parts.append(("can be copied", f"Stated facts, {model}, 2%", study["literal"]))
    for model, study in by_model(studies, "copied"):
        parts.append(("can be copied", f"XQuAD, {model}, 2%", study))
    rows = [(kind, label, *found["attention"]["locos less it"]) for kind, label, found in parts]
    figure = figures.dots(
        pd.DataFrame(rows),
        "Do LOCOS's heads matter more than attention's?",
        "Left of the line, they do. 2% or 4% of heads are ablated. Bars: paired 95% intervals",
        "accuracy without LOCOS's heads, less that without attention's",
        level=0,
    )
    legend = {"title": "The answer", "orientation": "h", "x": 0, "y": -0.2}
    return figure.update_layout(scattermode="overlay", legend=legend, width=680, height=480)


def effect_against_length(studies: Findings) -> Figure:
    """What the answer's log-probability loses without each ranking's heads, for each model."""
    lines = {"locos": "LOCOS", "attention": "attention", "random": "random"}
    lines["no_needle"] = "no needle"
    models = dict(by_model(studies, "lengths"))
    title = "What ablation costs, against the length of the prompt"
    subtitle = "4% of the heads, each ranking found at that length. Bands: paired 95% intervals"
    figure = make_subplots(
        cols=len(models),
        shared_yaxes=True,
        subplot_titles=list(models),
        figure=figures.blank(title, subtitle, "", "change in log-probability, in nats"),
    )
    for column, study in enumerate(models.values(), 1):
        rows = [
            (name, int(length), *found[line]["change, in nats"])
            for line, name in lines.items()
            for length, found in study["ablated"].items()
        ]
        own = figures.curves(pd.DataFrame(rows), "", "", "", "", controls=("random", "no needle"))
        if column > 1:
            own.update_traces(showlegend=False)
        figure.add_traces(own.data, rows=1, cols=column)
        ticks = [int(length) for length in study["ablated"]]
        figure.update_xaxes(title="tokens", type="log", tickvals=ticks, row=1, col=column)
    return figure.update_layout(width=800, height=440, legend_itemwidth=45, margin_t=120)
