"""Tell which split each file of a folder belongs to.

The rules are those of the `datasets` library, restated here so that local files do not need it. It takes any keyword in
a name for a split, though, which in a folder of documents would lose `unit-test.md`.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path, PurePath

from fla_layers.cli.console import report
from fla_layers.cli.data.formats import ending, format_of

# Beside records these describe the data. Among text files they are text like the rest.
PAPERWORK = re.compile(r"(readme|licen[cs]e|copying|notice|citation|changelog)(\.(md|txt|rst|cff))?", re.IGNORECASE)

KEYWORDS = {"test": "test|testing|eval|evaluation", "validation": "validation|valid|dev|val", "train": "train|training"}
# Unlike that library, we also take a name that is a keyword alone in any case, as in Test.csv.
NAMES = {
    split: re.compile(rf"(^|[-._ 0-9])({words})([-._ 0-9]|$)|^(?i:{words})(\.|$)") for split, words in KEYWORDS.items()
}
SHARD = re.compile(r"data/(\w+)-\d{5}-of-\d{5}.*\..*")
MARKUP = re.compile(r"\.(rst|md)\.txt", re.IGNORECASE)  # as Sphinx publishes its sources


def split_in_name(path: PurePath) -> str | None:
    """Folders count before the file's name."""
    for names in (path.parts[:-1], path.parts[-1:]):
        for split, pattern in NAMES.items():
            if any(map(pattern.search, names)):
                return split
    return None


def splits_in(folder: Path, files: Sequence[Path], read_before: Collection[str] | None) -> dict[Path, str | None]:
    """By the folder's card, then as in data/SPLIT-00000-of-00001.parquet, then by keyword."""
    paths = {file: file.relative_to(folder) for file in files}
    shards = {file: shard[1] for file, path in paths.items() if (shard := SHARD.fullmatch(path.as_posix()))}
    declared = (shards if "train" in shards.values() else {}) | _card_splits(folder)
    by_keyword = _keyword_splits(list(paths.values()))
    if read_before is not None:
        tails = {
            PurePath(*parts[n:]) for parts in (PurePath(file).parts for file in read_before) for n in range(len(parts))
        }
        by_keyword |= {path: split_in_name(path) for path in paths.values() if path not in tails}  # it may have moved
    return {file: declared.get(file) or by_keyword[path] for file, path in paths.items()}


def _keyword_splits(paths: Sequence[PurePath]) -> dict[PurePath, str | None]:
    """A keyword counts in a folder that is laid out in splits, or where it is all of a data file's name."""
    entries: dict[tuple[str, ...], set[str]] = defaultdict(set)
    for path in paths:
        if not PAPERWORK.fullmatch(path.name):
            for depth, name in enumerate(path.parts):
                entries[path.parts[:depth]].add(name)
    with_train = {parent for parent, names in entries.items() if _has_train_split(names)}
    only_splits = {parent for parent in with_train if all(map(_split_of, entries[parent]))}

    def is_marked(path: PurePath, split: str) -> bool:
        has_records = format_of(path) != "text"
        is_data = has_records or (ending(path) == ".txt" and not MARKUP.search(path.name))
        for depth, name in enumerate(path.parts):
            if NAMES[split].search(name):
                in_layout = path.parts[:depth] in (with_train if is_data else only_splits)
                if in_layout or (not _rest_of(name) and (is_data if name == path.name else has_records)):
                    return True
        return False

    return {path: split if (split := split_in_name(path)) and is_marked(path, split) else None for path in paths}


def _has_train_split(names: Collection[str]) -> bool:
    """Whether there is `train` alone, or a pair such as `wiki.train.raw` and `wiki.test.raw`."""
    train = {_rest_of(name) for name in names if _split_of(name) == "train"}
    return () in train or any(_rest_of(name) in train for name in names if _split_of(name) not in ("train", None))


def _split_of(name: str) -> str | None:
    return split_in_name(PurePath(name))


def _rest_of(name: str) -> tuple[str, ...]:
    """The words of a name, without its ending, keywords, numbers and shard."""
    stem = re.sub(r"\d+-of-\d+.*", "", name.lower())
    if suffix := ending(stem):
        stem = stem[: stem.rindex(suffix)]
    return tuple(word for word in re.findall(r"[^\W\d_]+", stem) if not _split_of(word))


def _card_splits(folder: Path) -> dict[Path, str]:
    if not (folder / "README.md").is_file():
        return {}
    from huggingface_hub import metadata_load

    splits: dict[Path, str] = {}
    try:
        for config in (metadata_load(folder / "README.md") or {}).get("configs", []):
            for entry in filter(lambda entry: isinstance(entry, dict), config.get("data_files", [])):
                split = split_in_name(PurePath(entry["split"])) or entry["split"]
                for pattern in [entry["path"]] if isinstance(entry["path"], str) else entry["path"]:
                    splits |= dict.fromkeys((folder / config.get("data_dir", "")).glob(pattern), split)
    except Exception:  # a README may start with anything
        report(f"{folder / 'README.md'} is not a data set's card, so the files' names give their splits")
        return {}
    return splits if "train" in splits.values() else {}
