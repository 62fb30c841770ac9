"""Our version, and those of the libraries that a result depends on."""

from importlib.metadata import version

__version__ = "0.2.0"


def library_versions() -> dict[str, str]:
    others = ("transformer-lens", "transformers", "torch")
    return {"locos-tl": __version__} | {name: version(name) for name in others}
