"""Data sets on the Hugging Face Hub, or in a local folder with the same layout."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from locos_tl.errors import InputError, first_line

PREFIX = "hf:"
_NOLIMA = ["needlesets/*.json", "haystack/rand_shuffle/*.txt"]


def open_dataset(source: str | Path, subset: str | None, split: str | None) -> Path | Iterable[Any]:
    """The rows of `hf:owner/name` or of a folder; for NoLiMa's layout, the needle set's path."""
    name = str(source).removeprefix(PREFIX)
    try:
        folder = source if isinstance(source, Path) else _download_nolima(name)
        if folder is not None and (folder / "needlesets").is_dir():
            return _needle_set(folder, subset, split)
        from datasets import load_dataset

        splits = load_dataset(name, subset)
    except InputError:
        raise
    except Exception as error:  # the Hub, datasets and pyarrow share no base class
        raise InputError(
            f"Cannot load the data set {name}: {first_line(error)} Check its name and subset, "
            "and your connection."
        ) from error
    chosen = split or (next(iter(splits)) if len(splits) == 1 else None)
    if chosen not in splits:
        raise InputError(
            f"The data set {name} has the splits {', '.join(splits)}: choose one with split=."
        )
    return splits[chosen]


def _download_nolima(name: str) -> Path | None:
    """NoLiMa's files are not a table, so `datasets` cannot load them."""
    import huggingface_hub as hub

    try:
        folder = hub.snapshot_download(name, repo_type="dataset", allow_patterns=_NOLIMA)
    except hub.errors.LocalEntryNotFoundError:  # offline; `datasets` has a cache of its own
        return None
    return Path(folder)


def _needle_set(folder: Path, subset: str | None, split: str | None) -> Path:
    sets = {path.stem: path for path in sorted((folder / "needlesets").glob("*.json"))}
    if split or (subset or "needle_set") not in sets:
        raise InputError(
            f"{folder} has no splits, and the needle sets {', '.join(sets)}: choose one with "
            f"subset=."
        )
    return sets[subset or "needle_set"]


def haystacks_beside(needle_set: Path) -> list[Path]:
    """NoLiMa's own books, if the needle set lies in its usual folder."""
    books = needle_set.absolute().parent.parent.glob(_NOLIMA[1])
    return sorted(books) if needle_set.absolute().parent.name == "needlesets" else []
