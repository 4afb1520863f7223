"""Tell whether files are still what they were."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from fla_layers.cli.console import progress_bar

BLOCK_BYTES = 2**20


def checksums(files: Iterable[Path]) -> dict[Path, str]:
    """The SHA-256 of each file."""
    digests = {file: hashlib.sha256() for file in files}
    with progress_bar("Checksums", sum(file.stat().st_size for file in digests), "B") as bar:
        for file, digest in digests.items():
            with file.open("rb") as opened:
                while block := opened.read(BLOCK_BYTES):
                    digest.update(block)
                    bar.update(len(block))
    return {file: digest.hexdigest() for file, digest in digests.items()}


def folder_checksums(folder: Path, patterns: Iterable[str]) -> dict[str, str]:
    files = sorted({file for pattern in patterns for file in folder.glob(pattern) if file.is_file()})
    return {file.name: digest for file, digest in checksums(files).items()}


def first_difference(now: dict[str, str], then: dict[str, str]) -> str | None:
    for name in then | now:
        if now.get(name) != then.get(name):
            return f"{name} {'is new' if name not in then else 'is missing' if name not in now else 'has changed'}"
    return None
