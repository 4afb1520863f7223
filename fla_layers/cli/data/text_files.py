"""Decode a file a little at a time, however an editor saved it."""

import codecs
from collections.abc import Iterator
from io import BufferedIOBase, IncrementalNewlineDecoder
from pathlib import Path

from fla_layers.cli.console import CommandError
from fla_layers.cli.data.formats import GZIP_ERRORS

CHUNK_BYTES = 2**16

# UTF-32 comes first because its little-endian mark starts with UTF-16's.
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "UTF-32-LE",
    codecs.BOM_UTF32_BE: "UTF-32-BE",
    codecs.BOM_UTF16_LE: "UTF-16-LE",
    codecs.BOM_UTF16_BE: "UTF-16-BE",
    codecs.BOM_UTF8: "UTF-8",
}


def read_text(file: Path, encoding: str = "UTF-8") -> str:
    """The whole of one text file, which must not be blank."""
    if not file.exists():
        raise CommandError(f"{file} does not exist")
    with file.open("rb") as content:
        text = "".join(text_chunks(content, file, encoding))
    if not text.strip():
        raise CommandError(f"{file} is empty")
    return text


def text_chunks(content: BufferedIOBase, file: Path, unmarked_encoding: str) -> Iterator[str]:
    """The text in chunks that are never empty, with LF line ends and without the byte-order mark."""
    line = 1
    try:
        block = content.read(4)
        marked = next((name for mark, name in BYTE_ORDER_MARKS.items() if block.startswith(mark)), None)
        encoding = marked or unmarked_encoding
        if block and codecs.lookup(encoding).name in ("utf-16", "utf-32"):
            raise CommandError(f"{file} has no byte-order mark; pass --encoding {encoding}-le or {encoding}-be")
        decoder = codecs.getincrementaldecoder(encoding)()
        newlines = IncrementalNewlineDecoder(None, translate=True)
        block += content.read1(CHUNK_BYTES)
        started = False
        while True:
            text = newlines.decode(decoder.decode(block, final=not block), final=not block)
            if "\0" in text:
                raise _binary_file(file, line + text.count("\n", 0, text.index("\0")))
            if text := text if started else text.lstrip("\ufeff"):
                started = True
                yield text
                line += text.count("\n")
            if not block:
                return
            # Unlike read, read1 hands over what precedes the damage in a gzip file, so that the line is right.
            block = content.read1(CHUNK_BYTES)
    except GZIP_ERRORS as error:
        raise CommandError(f"{file}, line {line}: the gzip file is cut short or damaged ({error})") from None
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(encoding, errors="replace")
        line += newlines.decode(before, final=True).count("\n")
        if not marked and "\0" in error.object.decode(encoding, errors="replace"):
            raise _binary_file(file, line) from None
        advice = "the file is damaged" if marked else "if it is text, name its encoding, as in --encoding cp1252"
        raise CommandError(
            f"{file}, line {line}: byte 0x{error.object[error.start]:02x} is not valid {encoding}; {advice}"
        ) from None


def _binary_file(file: Path, line: int) -> CommandError:
    return CommandError(
        f"{file}, line {line}: a NUL byte; the file is binary, or UTF-16 without a byte-order mark"
        " (for that, pass --encoding utf-16-le or utf-16-be)"
    )
