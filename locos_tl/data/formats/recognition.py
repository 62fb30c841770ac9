"""Every format, and which of them a row is in."""

from functools import partial

from locos_tl.data.formats import needles, ours, passages, questions
from locos_tl.data.formats.reader import Format
from locos_tl.errors import InputError, one_of
from locos_tl.io.grounded import GROUNDED
from locos_tl.io.rows import Expected, Row

OUR_FIELDS = "prompt (or context and question), needle and answer"

# A row that fits a format of an earlier tier is not tried against the later ones. So a table of
# ours may keep the columns of the data set that it was made from.
_TIERS = (
    (
        Format("ours", ("prompt", "needle", "answer"), ours.read),
        Format("ours", ("context", "question", "needle", "answer"), ours.read),
        Format("nolima", ("needle", "questions", "tests"), needles.read_nolima),
        Format("wu", ("needle", "real_needle", "question"), needles.read_wu),
        Format("musique", ("question", "answer", "paragraphs"), questions.read_musique),
        Format("babilong", ("input", "question", "target"), questions.read_babilong),
        Format("popqa", ("question", "possible_answers"), questions.read_popqa),
        *(Format(x.name, x.fields, partial(questions.read_grounded, x)) for x in GROUNDED),
    ),
    (
        Format("squad", ("context", "question", "answers"), passages.read_squad),
        Format("nq_open", ("question", "answers", "ctxs"), questions.read_nq_open),
        Format("nq_swap", ("question", "sub_context", "sub_answer"), passages.read_nq_swap),
        Format("memotrap", ("prompt", "classes", "answer_index"), passages.read_memotrap),
        Format(
            "hotpotqa",
            ("question", "answer", "context", "supporting_facts"),
            questions.read_hotpotqa,
        ),
        Format("longbench", ("input", "context", "answers"), questions.read_longbench),
        Format("halueval", ("user_query", "chatgpt_response"), questions.refuse_halueval_general),
    ),
    (Format("squad", ("paragraphs",), passages.read_squad_article),),
)
NAMES = tuple(dict.fromkeys(format.name for tier in _TIERS for format in tier))


def _tiers(name: str | None) -> list[list[Format]]:
    if name is not None:
        one_of("format", name, NAMES)
    return [[format for format in tier if name in (None, format.name)] for tier in _TIERS]


def expected(name: str | None) -> Expected:
    """A header is a line that names two fields of one format."""
    formats = [format for tier in _tiers(name) for format in tier]

    def is_header(names: set[str]) -> bool:
        return any(len(names.intersection(f.fields)) >= min(2, len(f.fields)) for f in formats)

    return Expected(is_header, OUR_FIELDS)


def recognise(row: Row, name: str | None) -> Format:
    tiers = _tiers(name)
    for tier in tiers:
        fitting = [format for format in tier if set(format.fields) <= set(row.fields)]
        names = dict.fromkeys(format.name for format in fitting)
        if len(names) > 1:
            raise InputError(
                f"{row.where} has the fields of {' and of '.join(names)}: choose with format= "
                "(--format)."
            )
        if fitting:
            return fitting[0]

    def share_present(format: Format) -> float:
        return len(set(format.fields) & set(row.fields)) / len(format.fields)

    nearest = max((format for tier in tiers for format in tier), key=share_present)
    missing = next(field for field in nearest.fields if field not in row.fields)
    raise InputError(
        f"{row.where}: No {missing!r} field among {', '.join(list(row.fields)[:8])}. The nearest "
        f"format ({nearest.name}) needs {', '.join(nearest.fields)}."
    )
