"""Read a file as text, and name the line of anything in it that is not text."""

import codecs
import io
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from fla_layers.cli.console import CommandError
from fla_layers.cli.data.formats import READ_ERRORS, decompressed

CHUNK_CHARACTERS = 2**16
NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # `surrogateescape` turns a byte that does not decode into one of the latter
EVERY_FILE = "--encoding covers every file, so if they differ, convert the odd ones to UTF-8 and drop the flag"


def read_text(file: Path, encoding: str = "UTF-8") -> str:
    """The whole of one text file, which must not be blank."""
    if not file.exists():
        raise CommandError(f"{file} does not exist")
    check_encoding(lambda: file.open("rb"), str(file), encoding)
    with file.open("rb") as stored:
        text = "".join(decode(stored, str(file), encoding))
    if not text.strip():
        raise CommandError(f"{file} is empty")
    return text


def decode(stored: BinaryIO, name: str, encoding: str, max_line: int | None = None) -> Iterator[str]:
    """The text in chunks, or with `max_line` in lines. Line ends are LF, and there is no byte-order mark."""
    line, started = 1, False
    try:
        with io.TextIOWrapper(decompressed(stored, name), encoding, errors="surrogateescape") as text:
            while chunk := text.readline(max_line) if max_line else text.read(CHUNK_CHARACTERS):
                if ("\0" in chunk or not chunk.isascii()) and (fault := NOT_TEXT.search(chunk)):
                    line += chunk.count("\n", 0, fault.start())
                    raise CommandError(f"{name}, line {line}: {_not_text(fault, encoding)}; {EVERY_FILE}")
                if started or (chunk := chunk.lstrip("\ufeff")):
                    started = True
                    yield chunk
                    line += chunk.count("\n")
    except UnicodeError as error:
        unmarked = f"has no byte-order mark; pass --encoding {encoding}-le or {encoding}-be"
        cause = unmarked if "BOM" in str(error) else f"is damaged, or not {encoding} ({error})"
        raise CommandError(f"{name} {cause}; {EVERY_FILE}") from None
    except ConnectionError:  # no fault of the file's
        raise
    except READ_ERRORS as error:
        raise CommandError(f"{name}, line {line} or soon after: the file is cut short or damaged ({error})") from None


def _not_text(fault: re.Match[str], encoding: str) -> str:
    cause = "a NUL byte" if fault[0] == "\0" else f"byte 0x{ord(fault[0]) & 0xFF:02x} is not valid {encoding}"
    if "\0" in fault.string or fault[0] in "\udcfe\udcff":
        wide = "--encoding utf-16 (without a byte-order mark, utf-16-le or utf-16-be) or utf-32"
        return f"{cause}; the file is binary, or needs {wide}"
    return f"{cause}; if it is text, name its encoding, as in --encoding cp1252"


def check_encoding(open_file: Callable[[], BinaryIO], name: str, encoding: str) -> None:
    """Refuse UTF-8 under another encoding's name: most encodings take any bytes, and would garble it silently."""
    if codecs.lookup(encoding).name.startswith("utf-8"):
        return
    with open_file() as stored:
        try:
            plain = {chunk.isascii() for chunk in decode(stored, name, "UTF-8")}
        except CommandError:
            return
    if False in plain or (plain and "a".encode(encoding) != b"a"):
        raise CommandError(f"{name} is UTF-8, which {encoding} would garble; {EVERY_FILE}")
