"""Turn paths, folders and globs into the files to read."""

import glob
import os
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import takewhile
from pathlib import Path

from fla_layers.cli.console import CommandError, report
from fla_layers.cli.data.formats import REFUSED, ending, format_of
from fla_layers.cli.data.splits import PAPERWORK, split_in_name, splits_in

# What operating systems, Spark and `datasets` leave beside data, and pictures.
BYPRODUCT = re.compile(
    r"thumbs\.db|desktop\.ini|_success|_(common_)?metadata|dataset_(infos?|dict)\.json"
    r"|.*\.(crc|md5|sha256|pyc|png|jpe?g|gif|webp|ico)",
    re.IGNORECASE,
)


def list_files(names: Sequence[str], all_splits: bool, read_before: Collection[str] | None = None) -> list[Path]:
    """The files in the order of `names`, and within a folder or glob in order of path.

    A resumed run passes the paths that it began with as `read_before`, and so keeps leaving out what it left out then.
    """
    files: dict[Path, Path] = {}  # by real path: a file reached twice could land on both sides of the held-out split
    splits: dict[Path, str] = {}
    for name in names:
        named = {Path(name): split_in_name(Path(Path(name).name))}
        for file, split in (named if os.path.isfile(name) else _search(name, all_splits, read_before)).items():
            if ending(file) in REFUSED:
                advice = "unpack it, or save it as text, CSV, JSON Lines or Parquet, or leave it out of --data"
                raise CommandError(f"{file}: {ending(file)} files cannot be read; {advice}")
            splits[files.setdefault(file.resolve(), file)] = split or "train"
    for what, kinds in {"splits": splits, "formats": {file: format_of(file) for file in splits}}.items():
        if len(counts := Counter(kinds.values()).most_common()) > 1:
            odd_one = next(file for file, kind in kinds.items() if kind == counts[-1][0])
            shares = ", ".join(f"{count:,} {kind}" for kind, count in counts)
            report(f"Reading files of several {what} ({shares}), among them {odd_one}")
    return list(files.values())


def _search(name: str, all_splits: bool, read_before: Collection[str] | None) -> dict[Path, str | None]:
    """The files of a folder or glob, with their splits."""
    folder, roots = Path(name), [Path(name)]
    if not os.path.lexists(name) and glob.escape(name) != name:
        folder = Path(*takewhile(lambda part: glob.escape(part) == part, folder.parts))
        roots = sorted(map(Path, glob.glob(name, recursive=True)))
    found = list(dict.fromkeys(file for root in roots for file in _walk(root, ancestors=())))

    files = [file for file in found if not BYPRODUCT.fullmatch(file.name)]
    if any(format_of(file) != "text" for file in files):
        files = [file for file in files if not PAPERWORK.fullmatch(file.name)]
    _report_left_out(name, "not data", set(found) - set(files))

    asked_for = split_in_name(Path(re.sub(r"[*?]", "-", str(Path(name).relative_to(folder)))))  # as by test-*.jsonl
    splits = splits_in(folder, files, read_before)
    kept = {file: split for file, split in splits.items() if all_splits or split in (None, "train", asked_for)}
    _report_left_out(name, "another split than train (to read a file, name it)", splits.keys() - kept)
    if not kept:
        raise CommandError(f"{name} holds no files to read")
    return kept


def _report_left_out(name: str, cause: str, files: set[Path]) -> None:
    if files:
        more = f" and {len(files) - 3:,} more" if len(files) > 3 else ""
        report(f"Left out of {name}, as {cause}: {', '.join(map(str, sorted(files)[:3]))}{more}")


def _walk(path: Path, ancestors: tuple[Path, ...]) -> Iterator[Path]:
    if path.is_file():
        yield path
    elif not path.exists():
        raise CommandError(f"{path} does not exist")
    elif not path.is_dir():
        raise CommandError(f"{path} is no regular file; data is read more than once, so save a pipe to a file")
    elif path.resolve() not in ancestors:  # a link may lead back up
        for child in sorted(path.iterdir()):
            if not child.name.startswith("."):
                yield from _walk(child, (*ancestors, path.resolve()))
