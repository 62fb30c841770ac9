"""Attention as transport: does a head route through a bottleneck, or diffusely?"""

from locos_tl.transport.auroc import lc_auroc, lc_auroc_interval
from locos_tl.transport.diagnosis import diagnose, measure
from locos_tl.transport.evaluation import evaluate

__all__ = ["diagnose", "evaluate", "lc_auroc", "lc_auroc_interval", "measure"]
