"""Writing findings into the manual, each between a comment that names it and one that ends it."""

import re
from collections.abc import Callable, Mapping, Sequence

from evidence.findings import Findings
from locos_tl.curves.design import Estimate
from locos_tl.io.display import with_interval

Writer = Callable[[Findings], str]
BLOCK = re.compile(r"(<!-- measured: ([\w ]+) -->\n).*?(<!-- end -->)", re.DOTALL)


def filled(page: str, writers: Mapping[str, Writer], studies: Findings) -> str:
    return BLOCK.sub(lambda x: f"{x[1]}\n{writers[x[2]](studies)}\n\n{x[3]}", page)


def table(rows: Sequence[Mapping[str, object]]) -> str:
    """A row's first cell is left empty where it repeats the one above."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [f"| {' | '.join(columns)} |", "|---" * len(columns) + "|"]
    above = None
    for row in rows:
        first, *rest = (cell(row.get(column, "")) for column in columns)
        lines.append(f"| {' | '.join(['' if first == above else first, *rest])} |")
        above = first
    return "\n".join(lines)


def cell(value: object) -> str:
    if isinstance(value, Estimate):
        return _signed(with_interval(*value))
    if isinstance(value, float):
        return _signed(f"{value:.2f}")
    return f"{value:,}" if isinstance(value, int) else str(value)


def _signed(text: str) -> str:
    return text.replace("-0.00", "0.00").replace("-", "−")
