"""Read text files and folders, however an editor saved them."""

import codecs
from collections.abc import Iterator, Sequence
from pathlib import Path

from fla_layers.cli.console import CommandError, report, with_progress

MAX_CORPUS_BYTES = 250_000_000

# UTF-32 comes first because its little-endian mark starts with UTF-16's.
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "UTF-32",
    codecs.BOM_UTF32_BE: "UTF-32",
    codecs.BOM_UTF16_LE: "UTF-16",
    codecs.BOM_UTF16_BE: "UTF-16",
    codecs.BOM_UTF8: "UTF-8",
}


def read_documents(paths: Sequence[Path], encoding: str = "UTF-8") -> list[str]:
    """One document for each file. `encoding` applies to files without a byte-order mark."""
    files = _list_files(paths)
    size = sum(file.stat().st_size for file in files)
    if size > MAX_CORPUS_BYTES:
        raise CommandError(f"--data holds {size:,} bytes; it is read into memory, so the limit is {MAX_CORPUS_BYTES:,}")

    documents = []
    for file in with_progress(files, "Reading", "file"):
        text = _read_text(file, encoding)
        if text.strip():
            documents.append(text)
        elif file in paths:
            raise CommandError(f"{file} is empty")
    if not documents:
        raise CommandError(f"every file in {', '.join(map(str, paths))} is empty")
    if len(documents) < len(files):
        report(f"Left out {len(files) - len(documents):,} empty of {len(files):,} files")
    return documents


def read_text(file: Path, encoding: str = "UTF-8") -> str:
    """The whole of one text file, which must not be blank."""
    (text,) = read_documents([file], encoding)
    return text


def _list_files(paths: Sequence[Path]) -> list[Path]:
    # A file reached twice could land on both sides of the held-out split.
    files: dict[Path, Path] = {}
    for path in paths:
        found = list(_walk(path, ancestors=()))
        if not found:
            raise CommandError(f"{path} holds no files")
        for file in found:
            files.setdefault(file.resolve(), file)
    return list(files.values())


def _walk(path: Path, ancestors: tuple[Path, ...]) -> Iterator[Path]:
    if path.is_file():
        yield path
    elif not path.exists():
        raise CommandError(f"{path} does not exist")
    elif not path.is_dir():
        raise CommandError(f"{path} is neither a regular file nor a folder")
    elif path.resolve() not in ancestors:  # a link may lead back up
        for child in sorted(path.iterdir()):
            if not child.name.startswith("."):
                yield from _walk(child, (*ancestors, path.resolve()))


def _read_text(file: Path, unmarked_encoding: str) -> str:
    content = file.read_bytes()
    marked = next((name for mark, name in BYTE_ORDER_MARKS.items() if content.startswith(mark)), None)
    encoding = marked or unmarked_encoding
    if "\0" in content.decode(encoding, errors="replace"):
        raise CommandError(
            f"{file} holds NUL bytes: it is binary, or UTF-16 without a byte-order mark"
            " (for that, pass --encoding utf-16-le or utf-16-be)"
        )
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = _unix_newlines(content[: error.start].decode(encoding, errors="replace")).count("\n") + 1
        advice = "the file is damaged" if marked else "if it is text, name its encoding, as in --encoding cp1252"
        raise CommandError(
            f"{file}, line {line}: byte 0x{content[error.start]:02x} is not valid {encoding}; {advice}"
        ) from None
    return _unix_newlines(text.lstrip("\ufeff"))


def _unix_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
