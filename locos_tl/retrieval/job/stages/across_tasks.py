"""The same ablation on the built-in side tasks (specificity), or on other data sets (transfer)."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from locos_tl.retrieval.causal.specificity import Specificity, specificity
from locos_tl.retrieval.data.trials import Trials
from locos_tl.retrieval.job.stage import Findings, Materials, Stage
from locos_tl.retrieval.job.stages.ablate import AblationConfig, sweep_options
from locos_tl.runs.report import Section


def _across(
    materials: Materials, config: AblationConfig, tasks: Mapping[str, Trials] | None
) -> Specificity:
    return specificity(
        materials.model,
        materials.sets["held_out"],
        materials.rankings(most=1),
        tasks=tasks,
        **sweep_options(materials, config),
    )


def _files(name: str, result: Specificity) -> dict[str, Any]:
    replies = pd.concat({task: x.trials for task, x in result.curves.items()}, names=["task"])
    return {
        f"{name}_generations.csv": replies.reset_index("task"),
        f"{name}.csv": result.to_frame(),
    }


def _specificity(materials: Materials, config: AblationConfig) -> Findings:
    result = _across(materials, config, None)
    method = "The same heads are ablated on literal retrieval, and on tasks that need no context."
    section = Section(SPECIFICITY.title, [method, result, result.plot()])
    return Findings(_files("specificity", result), [result], [section], result.reading())


def _transfer(materials: Materials, config: AblationConfig) -> Findings:
    result = _across(materials, config, materials.transfer)
    method = "The same heads are ablated on other data sets, each judged by its own metric."
    items = [method, result, result.plot()]
    for name in materials.transfer:
        items.append(Section(name, [result.curves[name], result.curves[name].plot("accuracy")]))
    return Findings(
        _files("transfer", result), [result], [Section(TRANSFER.title, items)], result.reading()
    )


SPECIFICITY = Stage(
    "specificity",
    "What else suffers",
    _specificity,
    AblationConfig,
    ("specificity_generations.csv", "specificity.csv"),
)
TRANSFER = Stage(
    "transfer",
    "Transfer",
    _transfer,
    AblationConfig,
    ("transfer_generations.csv", "transfer.csv"),
)
