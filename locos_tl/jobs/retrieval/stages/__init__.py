"""The experiments that the commands run. One that is listed here can be added with `--also`."""

from locos_tl.jobs.retrieval.stages import (
    ablate,
    across_tasks,
    cache,
    circuit,
    direct_path,
    patch,
    score,
    steer,
)

STAGES = [
    score.STAGE,
    ablate.STAGE,
    direct_path.STAGE,
    patch.STAGE,
    circuit.STAGE,
    across_tasks.SPECIFICITY,
    across_tasks.TRANSFER,
    cache.STAGE,
    steer.STAGE,
]
