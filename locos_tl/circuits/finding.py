"""`find_circuit`: the edges that carry a task."""

from locos_tl.circuits.circuit import Circuit, count_of, meta_of_the_model
from locos_tl.circuits.refining import refined
from locos_tl.circuits.selection import Selection, by_score
from locos_tl.circuits.survey import survey
from locos_tl.data.task import TaskLike, as_task
from locos_tl.defaults import EDGES, STEPS
from locos_tl.errors import whole_number
from locos_tl.model import Model
from locos_tl.model.checking.check_graph import checked_graph
from locos_tl.model.view.undo import borrows_model
from locos_tl.runs.runner import Runner

MAX_STEPS = 1000


@borrows_model
def find_circuit(
    model: Model,
    task: TaskLike,
    *,
    edges: int | str = EDGES,
    refine: bool = False,
    steps: int = STEPS,
    seed: int = 0,
    batch_size: int | None = None,
    chunk_size: int | None = None,
    progress: bool = True,
) -> Circuit:
    """Score every edge between the embedding, the heads, the MLPs and the logits; keep the largest.

    Args:
        edges: How many to keep, at most; or "all".
        refine: Train the ranking of the edges, so that far fewer of them carry the task. It takes
            several times as long, and leaves each edge's score as it is.
        steps: Points of the integrated gradient, from the corrupted run toward the clean one. With
            one, this is plain edge attribution patching.
    """
    steps = whole_number("steps", steps, 1, MAX_STEPS)
    runner = Runner(model, seed, batch_size, chunk_size, progress, in_float32=True)
    task = as_task(runner.tokenizer, task, runner.seed)
    graph = checked_graph(runner.view)
    count = count_of(edges, int(graph.edges.sum()))

    found = survey(runner, graph, task, steps)
    ranked = by_score(graph.edges.nonzero(), found.scores)
    if refine:
        ranked = refined(runner, graph, found.pairs, ranked)
    ties = sorted({tie for item in task.items for tie in item.ties})
    meta = meta_of_the_model(runner.view) | runner.meta(task)
    meta |= {"steps": steps, "refined": bool(refine), "gap": found.gap, "ties": ties}
    kept, runners_up = ranked[:count], ranked[count:]
    return Circuit(model, Selection(graph, kept, found.scores, meta, found.activity, runners_up))
