"""The central claim in one figure."""

import pandas as pd
from plotly.graph_objects import Figure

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
