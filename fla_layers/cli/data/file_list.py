"""Turn paths, folders and globs into the files to read."""

import glob
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path

from fla_layers.cli.console import CommandError, report
from fla_layers.cli.data.formats import REFUSED, ending, format_of
from fla_layers.cli.data.splits import split_in_name, splits_in

# What operating systems, Spark and `datasets` leave beside data, and pictures.
BYPRODUCT = re.compile(
    r"thumbs\.db|desktop\.ini|_success|_(common_)?metadata|dataset_(infos?|dict)\.json"
    r"|.*\.(crc|md5|sha256|pyc|png|jpe?g|gif|webp|ico)",
    re.IGNORECASE,
)
# Beside records these describe the data. Among text files they are text like the rest.
PAPERWORK = re.compile(r"(readme|licen[cs]e|copying|notice|citation|changelog)(\.(md|txt|rst|cff))?", re.IGNORECASE)


def list_files(names: Sequence[str], all_splits: bool) -> list[Path]:
    """The files in the order of `names`, and within a folder or glob in order of path."""
    # A file reached twice could land on both sides of the held-out split.
    files: dict[Path, Path] = {}
    splits: dict[Path, str | None] = {}
    for name in names:
        if os.path.isfile(name):
            found, wanted = {Path(name): split_in_name(Path(Path(name).name))}, None
        else:
            found, wanted = _search(name)
        splits |= found
        for file, split in found.items():
            if all_splits or file == Path(name) or split in (None, "train", wanted):
                if advice := REFUSED.get(ending(file)):
                    way_around = "" if file == Path(name) else ", or pick the other files with a glob"
                    raise CommandError(f"{file}: {ending(file)} files cannot be read; {advice}{way_around}")
                files.setdefault(file.resolve(), file)
    if held_out := [file for file in splits if file.resolve() not in files]:
        if not files:
            raise CommandError(f"every file is test or validation data; to train on it, name it: {_shown(held_out)}")
        report(f"Left out as another split than train (to read a file, name it): {_shown(held_out)}")
    if all_splits and not all(map(os.path.isfile, names)):
        report(f"Reading {_shown(list(files.values()))}")
    _report_mixture("splits", {file: splits[file] or "train" for file in files.values()})
    _report_mixture("formats", {file: format_of(file) for file in files.values()})
    return list(files.values())


def _search(name: str) -> tuple[dict[Path, str | None], str | None]:
    """The files with their splits, and the split that a glob such as test-*.jsonl asks for."""
    folder, roots = Path(name), [Path(name)]
    if not os.path.lexists(name) and glob.escape(name) != name:
        folder = Path(*takewhile(lambda part: glob.escape(part) == part, folder.parts))
        if not (roots := sorted(map(Path, glob.glob(name, recursive=True)))):
            raise CommandError(f"no file matches {name}")
    found = list(dict.fromkeys(file for root in roots for file in _walk(root, ancestors=())))

    files = [file for file in found if not BYPRODUCT.fullmatch(file.name)]
    if any(format_of(file) != "text" for file in files):
        files = [file for file in files if not PAPERWORK.fullmatch(file.name)]
    if not files:
        raise CommandError(f"{name} holds no files of text or records")
    if strays := sorted(set(found) - set(files)):
        report(f"Left out of {name}, as not data: {_shown([file.name for file in strays])}")
    return splits_in(folder, files), split_in_name(Path(re.sub(r"[*?]", "-", str(Path(name).relative_to(folder)))))


def _shown(files: Sequence[object]) -> str:
    return ", ".join(map(str, files[:3])) + (f" and {len(files) - 3:,} more" if files[3:] else "")


def _report_mixture(of_what: str, kinds: dict[Path, str]) -> None:
    if len(counts := Counter(kinds.values()).most_common()) > 1:
        odd_one = next(file for file, kind in kinds.items() if kind == counts[-1][0])
        shares = ", ".join(f"{count:,} {kind}" for kind, count in counts)
        report(f"Reading files of several {of_what} ({shares}), among them {odd_one}")


def _walk(path: Path, ancestors: tuple[Path, ...]) -> Iterator[Path]:
    if path.is_file():
        yield path
    elif not path.exists():
        raise CommandError(f"{path} does not exist")
    elif not path.is_dir():
        raise CommandError(
            f"{path} is neither a regular file nor a folder; data is read more than once, so save a pipe to a file"
        )
    elif path.resolve() not in ancestors:  # a link may lead back up
        for child in sorted(path.iterdir()):
            if not child.name.startswith("."):
                yield from _walk(child, (*ancestors, path.resolve()))
