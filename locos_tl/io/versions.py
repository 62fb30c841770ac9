"""Our version, and those of the libraries that a result depends on."""

from functools import cache
from importlib.metadata import version

__version__ = "0.3.0"

_installed = cache(version)


def library_versions() -> dict[str, str]:
    others = ("transformer-lens", "transformers", "torch")
    return {"locos-tl": __version__} | {name: _installed(name) for name in others}
