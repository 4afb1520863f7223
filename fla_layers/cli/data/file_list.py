"""Turn paths, folders and globs into the files to read."""

import glob
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from fla_layers.cli.console import CommandError, report
from fla_layers.cli.data.formats import REFUSED, Format, ending, format_of

# What operating systems, Spark and `datasets` leave beside data, and pictures.
BYPRODUCT = re.compile(
    r"thumbs\.db|desktop\.ini|_success|_(common_)?metadata|dataset_(infos?|dict)\.json"
    r"|.*\.(crc|md5|sha256|pyc|png|jpe?g|gif|webp|ico)",
    re.IGNORECASE,
)
# Beside records these describe the data. Among text files they are text like the rest.
PAPERWORK = re.compile(r"(readme|licen[cs]e|copying|notice|citation|changelog)(\.(md|txt|rst|cff))?", re.IGNORECASE)


def list_files(names: Sequence[str]) -> list[Path]:
    """The files in the order of `names`, and within a folder or glob in order of path."""
    # A file reached twice could land on both sides of the held-out split.
    files: dict[Path, Path] = {}
    for name in names:
        for file in [Path(name)] if os.path.isfile(name) else _search(name):
            if advice := REFUSED.get(ending(file)):
                way_around = "" if file == Path(name) else ", or pick the other files with a glob"
                raise CommandError(f"{file}: {ending(file)} files cannot be read; {advice}{way_around}")
            files.setdefault(file.resolve(), file)
    _report_mixture(list(files.values()))
    return list(files.values())


def _search(name: str) -> list[Path]:
    if os.path.lexists(name) or glob.escape(name) == name:
        roots = [Path(name)]
    elif not (roots := sorted(map(Path, glob.glob(name, recursive=True)))):
        raise CommandError(f"no file matches {name}")
    found = list(dict.fromkeys(file for root in roots for file in _walk(root, ancestors=())))

    files = [file for file in found if not BYPRODUCT.fullmatch(file.name)]
    if any(format_of(file) is not Format.TEXT for file in files):
        files = [file for file in files if not PAPERWORK.fullmatch(file.name)]
    if not files:
        raise CommandError(f"{name} holds no files of text or records")
    if strays := sorted(set(found) - set(files)):
        shown = ", ".join(file.name for file in strays[:3]) + (f" and {len(strays) - 3:,} more" if strays[3:] else "")
        report(f"Left out of {name}, as not data: {shown}")
    return files


def _report_mixture(files: Sequence[Path]) -> None:
    counts = Counter(map(format_of, files)).most_common()
    if len(counts) > 1:
        odd_one = next(file for file in files if format_of(file) is counts[-1][0])
        kinds = ", ".join(f"{count:,} {kind.value}" for kind, count in counts)
        report(f"Reading files of several formats ({kinds}), among them {odd_one}")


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
