"""What a command prints: results on standard output, and one-line messages on standard error."""

import sys
from typing import Any

warned: set[str] = set()  # what this command has warned of, which it then says no second time


def say(message: object) -> None:
    print(" ".join(str(message).split()), file=sys.stderr)


def warn_once(message: object, *_: Any, **__: Any) -> None:
    if str(message) not in warned:
        warned.add(str(message))
        say(f"Warning: {message}")


def show(result: object) -> None:
    lines = [line for line in str(result).split("\n") if line not in warned]
    print("\n".join(lines), end="\n\n", flush=True)
