"""Sources of rows: a file, a folder, a table in memory, or a data set on the Hugging Face Hub."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from locos_tl.errors import InputError, first_few, first_line, warn
from locos_tl.io.containers import SUFFIXES, file_rows
from locos_tl.io.rows import Expected, Row, frame_rows, mapping_rows

_HUB_PREFIX = "hf:"
_NEEDLE_SETS = ("needlesets/*.json", "data/needlesets/*.json", "needle_set*.json")
_BOOKS = "haystack/rand_shuffle/*.txt"
_SHARD = re.compile(r"-\d+-of-\d+$")

Split = list[Path] | Iterable[Any]  # files that we read ourselves, or rows


def open_dataset(source: str | Path, subset: str | None, split: str | None) -> Split:
    """One split of `hf:owner/name` or of a folder."""
    name = str(source).removeprefix(_HUB_PREFIX)
    try:
        folder = source if isinstance(source, Path) else _download_nolima(name)
        if folder is not None and (needle_sets := _needle_sets(folder)):
            return [_choose_needle_set(folder, needle_sets, subset, split)]
        if isinstance(source, Path):
            return _in_folder(source, subset, split)
        from datasets import load_dataset

        return _choose_split(name, load_dataset(name, subset), split)
    except InputError:
        raise
    except Exception as error:  # the Hub, datasets and pyarrow share no base class
        raise InputError(
            f"Cannot load the data set {name}: {first_line(error)} Check its name and subset, "
            "and your connection."
        ) from error


def _in_folder(folder: Path, subset: str | None, split: str | None) -> Split:
    import datasets

    if subset and _is_saved(folder / subset):
        folder = folder / subset
    if _is_saved(folder):
        saved = datasets.load_from_disk(str(folder))
        if isinstance(saved, datasets.DatasetDict):
            return _choose_split(str(folder), saved, split)
        return _choose_split(str(folder), {str(saved.split or "train"): saved}, split)
    builder = datasets.load_dataset_builder(str(folder), subset)
    splits = {
        str(name): [Path(file) for file in files]
        for name, files in builder.config.data_files.items()
    }
    if any(file.suffix not in SUFFIXES for files in splits.values() for file in files):
        return _choose_split(str(folder), datasets.load_dataset(str(folder), subset), split)
    if list(splits) == ["train"] and split != "train":
        return _among_files(folder, splits["train"], split)
    return _choose_split(str(folder), splits, split)


def _is_saved(folder: Path) -> bool:
    """Whether `save_to_disk` wrote it."""
    return (folder / "dataset_dict.json").is_file() or (folder / "state.json").is_file()


def _among_files(folder: Path, files: list[Path], split: str | None) -> list[Path]:
    """A split's files. Where their names tell no split, `datasets` calls them all "train"."""
    by_name: dict[str, list[Path]] = {}
    for file in files:
        by_name.setdefault(_SHARD.sub("", file.name.partition(".")[0]), []).append(file)
    if split:
        return _choose_split(str(folder), by_name, split)
    if len(by_name) > 1:
        warn(
            f"{folder} names no splits, so {first_few(list(by_name))} are read as one set. "
            "split= (--split) chooses one of them."
        )
    return files


def _choose_split(name: str, splits: Mapping[str, Any], split: str | None) -> Any:
    if split is None and len(splits) == 1:
        [split] = splits
    if split is None or split not in splits:
        raise InputError(
            f"The data set {name} has the splits {', '.join(splits)}: choose one with split= "
            f"(--split), or after its name, as in {name}::{next(iter(splits))}."
        )
    return splits[split]


def _download_nolima(name: str) -> Path | None:
    """Download NoLiMa's files, which are no table that `datasets` could load."""
    import huggingface_hub as hub

    try:
        folder = hub.snapshot_download(
            name, repo_type="dataset", allow_patterns=[_NEEDLE_SETS[0], _BOOKS]
        )
    except hub.errors.LocalEntryNotFoundError:  # offline; `datasets` has a cache of its own
        return None
    return Path(folder)


def _needle_sets(folder: Path) -> dict[str, Path]:
    """NoLiMa's needle sets in a folder: as on the Hub, in a clone, or as LOCOS saves them."""
    return {path.stem: path for pattern in _NEEDLE_SETS for path in sorted(folder.glob(pattern))}


def _choose_needle_set(
    folder: Path, needle_sets: Mapping[str, Path], subset: str | None, split: str | None
) -> Path:
    chosen = subset or "needle_set"
    if split or chosen not in needle_sets:
        raise InputError(
            f"{folder} has no splits, and the needle sets {', '.join(needle_sets)}: choose one "
            "with subset= (--subset)."
        )
    return needle_sets[chosen]


def books_beside(needle_set: Path) -> list[Path]:
    """NoLiMa's own haystacks, if they lie where one of its layouts has them."""
    folder = needle_set.absolute().parent
    if folder.name == "needlesets":
        folder = folder.parent
    return sorted(folder.glob(_BOOKS)) or sorted(folder.glob("haystack/rand_book_*.txt"))


@dataclass(frozen=True)
class ReadOptions:
    """A text file's `encoding`; a data set's `subset` and `split`, which is a workbook's sheet."""

    encoding: str | None = None
    subset: str | None = None
    split: str | None = None


class Opened(NamedTuple):
    name: str
    rows: Iterable[Row]
    file: Path | None


def open_rows(source: Any, expected: Expected, options: ReadOptions) -> Opened:
    """The rows of a file, a data set's folder, "hf:owner/name", a DataFrame, or mappings."""
    if isinstance(source, (str, os.PathLike)):
        return _open_named(str(source), expected, options)
    name = f"The {type(source).__name__}"
    if options.subset or options.split:
        raise InputError(f"{name} is not a data set's folder or hf:name, so it has no splits.")
    if isinstance(source, pd.DataFrame):
        return Opened(name, frame_rows(source, name), None)
    if isinstance(source, Mapping):
        source = [source]
    if not isinstance(source, Iterable):
        raise InputError(
            f"Cannot read rows from {source!r:.40}: give a path, a DataFrame or a list of dicts."
        )
    return Opened(name, mapping_rows(source, name), None)


def _open_named(name: str, expected: Expected, options: ReadOptions) -> Opened:
    """`NAME::SPLIT` and `NAME::SUBSET/SPLIT` choose a part where no option could."""
    if "::" in name and not Path(name).exists():
        name, _, part = name.rpartition("::")
        subset, _, split = part.rpartition("/")
        options = replace(options, subset=subset or options.subset, split=split or options.split)
    path = Path(name).expanduser()
    if name.startswith(_HUB_PREFIX):
        found = open_dataset(name, options.subset, options.split)
    elif path.is_dir():
        found = open_dataset(path, options.subset, options.split)
    elif options.subset:
        raise InputError(f"{name} is not a data set's folder or hf:name, so it has no subsets.")
    else:
        return Opened(name, file_rows(path, expected, options.encoding, options.split), path)
    if not isinstance(found, list):
        return Opened(name, mapping_rows(found, name), None)
    rows = chain.from_iterable(file_rows(file, expected, options.encoding) for file in found)
    return Opened(name, rows, found[0])


def read_options(options: Any) -> ReadOptions:
    """The `ReadOptions` among a command's options."""
    return ReadOptions(options.encoding, options.subset, options.split)
