"""Fills the site's reference from the one list of public names."""

import re
from pathlib import Path
from typing import Any

_PUBLIC = Path(__file__).parents[1] / "locos_tl" / "__init__.pyi"


def on_page_markdown(markdown: str, **_: Any) -> str:
    names = re.findall(r"from (\.\w\S*) import ([a-zA-Z]\w*)", _PUBLIC.read_text(encoding="utf-8"))
    entries = [f"::: locos_tl{module}.{name}" for module, name in names]
    return markdown.replace("<!-- public names -->", "\n\n".join(entries))
