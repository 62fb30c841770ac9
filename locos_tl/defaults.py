"""Our version, and the defaults that the functions and the command share.

This imports no large library, so `--help` is quick.
"""

from functools import cache
from importlib.metadata import version

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_NEW_TOKENS = 50
THINKING_BUDGET = 1024
SINK = 4  # first tokens that a small cache always keeps
RECENT = 16  # and last tokens
STEERING_HEADS = 40
EDGES = 400  # that a circuit keeps
STEPS = 5  # of the integrated gradient that scores them

__version__ = "0.3.0"

_installed = cache(version)


def library_versions() -> dict[str, str]:
    others = ("transformer-lens", "transformers", "torch")
    return {"locos-tl": __version__} | {name: _installed(name) for name in others}
