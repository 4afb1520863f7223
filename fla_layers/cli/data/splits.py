"""Which split the `datasets` library takes a file for. Restated here, since local files are read without it."""

import re
from collections.abc import Sequence
from pathlib import Path, PurePath

from fla_layers.cli.console import report

KEYWORDS = {"test": "test|testing|eval|evaluation", "validation": "validation|valid|dev|val", "train": "train|training"}
# Unlike that library, we also take a name that is a keyword alone in any case, as in Test.csv.
NAMES = {
    split: re.compile(rf"(^|[-._ 0-9])({words})([-._ 0-9]|$)|^(?i:{words})(\.|$)") for split, words in KEYWORDS.items()
}
SHARD = re.compile(r"data/(\w+)-\d{5}-of-\d{5}.*\..*")


def split_in_name(path: PurePath) -> str | None:
    """Folders count before the file's name."""
    for names in (path.parts[:-1], path.parts[-1:]):
        for split, pattern in NAMES.items():
            if any(map(pattern.search, names)):
                return split
    return None


def splits_in(folder: Path, files: Sequence[Path]) -> dict[Path, str | None]:
    """By the folder's card, then as in data/SPLIT-00000-of-00001.parquet, then by keyword."""
    paths = {file: file.relative_to(folder) for file in files}
    shards = {file: shard[1] for file, path in paths.items() if (shard := SHARD.fullmatch(path.as_posix()))}
    declared = (shards if "train" in shards.values() else {}) | _card_splits(folder)
    return {file: declared.get(file) or split_in_name(path) for file, path in paths.items()}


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
