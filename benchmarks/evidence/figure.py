"""The central claim in one figure."""

import pandas as pd
from plotly.graph_objects import Figure

from evidence.findings import Findings
from evidence.tables import by_model
from locos_tl.plots import figures


def central_claim(studies: Findings) -> Figure:
    """How much more accuracy LOCOS's heads cost than attention's, by kind of answer."""
    parts = []
    for model, study in by_model(studies, "inferred"):
        parts.append(("must be inferred", f"Public facts, {model}", study["pooled"]))
    for model, study in by_model(studies, "checks"):
        parts.append(("can be copied", f"The same facts stated, {model}", study["literal"]))
    for model, study in by_model(studies, "copied"):
        parts.append(("can be copied", f"XQuAD, {model}", study))
    rows = []
    for kind, label, found in parts:
        mean, low, high = found["attention"]["locos less it"]
        rows.append((kind, f"{label} ({found['trials']} trials)", -mean, -high, -low))
    figure = figures.dots(
        pd.DataFrame(rows),
        "Do LOCOS's heads matter more than attention's?",
        "2% of the heads are ablated, on held-out trials. Bars: paired 95% intervals",
        "accuracy lost without LOCOS's heads, less that lost without attention's",
        level=0,
    )
    return figure.update_layout(
        scattermode="overlay", legend_title="The answer", width=900, height=360
    )
