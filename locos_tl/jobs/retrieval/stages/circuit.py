"""The circuit of the run's own trials, with their needles corrupted."""

from dataclasses import dataclass

from locos_tl.data.built_in_tasks import make_task
from locos_tl.jobs.circuit import FILES, TITLE, CircuitConfig, study
from locos_tl.jobs.retrieval.stage import Findings, Stage, StageInputs


@dataclass(frozen=True)
class CircuitStageConfig(CircuitConfig):
    check_trials: int = 16


def _circuit(inputs: StageInputs, config: CircuitStageConfig) -> Findings:
    seed = inputs.asking.seed
    fit = make_task(inputs.model, inputs.sample(config.check_trials), seed=seed)
    held_out = make_task(inputs.model, inputs.sets["held_out"], n=config.check_trials, seed=seed)
    return study(inputs.model, fit, held_out, config, seed, inputs.batch_options)


STAGE = Stage("circuit", TITLE, _circuit, CircuitStageConfig, FILES)
