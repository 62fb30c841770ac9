"""Whether a result that was made with one model may be used on the model at hand."""

from locos_tl.errors import InputError, warn
from locos_tl.io.display import model_name
from locos_tl.model.view.identity import ModelInfo, changed_parts, describe, is_related
from locos_tl.model.view.model_view import ModelView
from locos_tl.rankings.head_scores import HeadScores
from locos_tl.rankings.sample import DELTANET_HEAD, KV_GROUP


def require_fit(view: ModelView, name: str, scores: HeadScores) -> list[str]:
    """Refuse a stranger's scores. Returns a note if they are those of a changed model."""
    now = describe(view)
    if scores.unit == DELTANET_HEAD:
        raise InputError(
            f"The {name!r} scores are of DeltaNet heads, and only attention heads can be edited."
        )
    layers, columns = scores.values.shape
    width = view.n_kv_heads if scores.unit == KV_GROUP else view.n_heads
    if (layers, columns) != (view.n_layers, width) or not is_related(scores.meta, now):
        raise InputError(
            f"The {name!r} scores are from another model: from {model_name(scores.meta)} with "
            f"{layers} × {columns} {scores.unit}s, and this is {model_name(now)} with "
            f"{view.n_layers} × {width}. Score this one, or pass scores.top(k) to transfer heads "
            "on purpose."
        )
    return warn_of_changes(now, scores.meta, f"the {name!r} scores were")


def warn_of_changes(now: ModelInfo, then: ModelInfo, what: str) -> list[str]:
    """A base model's heads on its fine-tune are a fair experiment, but not by accident."""
    changed = changed_parts(then, now)
    if not changed:
        return []
    note = (
        f"{model_name(now)} differs in its {' and '.join(changed)} from the model that {what} "
        f"made with: {model_name(then)}."
    )
    warn(note)
    return [note]
