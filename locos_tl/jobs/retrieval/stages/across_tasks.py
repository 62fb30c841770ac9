"""The same ablation on the built-in side tasks (specificity), or on other data sets (transfer)."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from locos_tl.data.trials import Trials
from locos_tl.jobs.retrieval.stage import Findings, Stage, StageInputs
from locos_tl.jobs.retrieval.stages.ablate import AblationConfig, sweep_options
from locos_tl.retrieval.causal.specificity import Specificity, specificity
from locos_tl.runs.report import Section


def _across(
    inputs: StageInputs, config: AblationConfig, tasks: Mapping[str, Trials] | None
) -> Specificity:
    return specificity(
        inputs.model,
        inputs.sets["held_out"],
        inputs.rankings(most=1),
        tasks=tasks,
        **sweep_options(inputs, config),
    )


def _files(name: str, result: Specificity) -> dict[str, Any]:
    replies = pd.concat({task: x.trials for task, x in result.curves.items()}, names=["task"])
    return {
        f"{name}_generations.csv": replies.reset_index("task"),
        f"{name}.csv": result.to_frame(),
    }


def _specificity(inputs: StageInputs, config: AblationConfig) -> Findings:
    result = _across(inputs, config, None)
    method = "The same heads are ablated on literal retrieval, and on tasks that need no context."
    section = Section(SPECIFICITY.title, [method, result, result.plot()])
    return Findings(_files("specificity", result), [result], [section], result.reading())


def _transfer(inputs: StageInputs, config: AblationConfig) -> Findings:
    result = _across(inputs, config, inputs.transfer)
    method = "The same heads are ablated on other data sets, each judged by its own metric."
    items = [method, result, result.plot()]
    for name in inputs.transfer:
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
