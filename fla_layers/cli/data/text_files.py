"""Read a file as text, and name the line of anything that is wrong in it."""

import codecs
import io
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain, pairwise
from pathlib import Path
from typing import BinaryIO

from fla_layers.cli.console import CommandError
from fla_layers.cli.data import formats

CHUNK_CHARACTERS = 2**16
# UTF-32 comes first, as its mark starts like UTF-16's.
MARKS = {"\ufeff".encode(name): name for name in ["utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be", "UTF-8"]}
NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # `surrogateescape` turns a byte that does not decode into one of the latter
EVERY_FILE = "--encoding covers every file, so if they differ, convert the odd ones to UTF-8 and drop the flag"


class Text:
    """A file's text with LF line ends, and how far it has been read."""

    def __init__(self, name: str, content: io.BufferedReader, encoding: str) -> None:
        self._name = name
        self.start = content.peek().decode(encoding, "ignore").lstrip("\ufeff \t\r\n")
        self.line = self.record_line = 1
        self.record_length = 0  # a reader of records resets it after each
        self._stream = io.TextIOWrapper(content, encoding, errors="surrogateescape")

    @property
    def place(self) -> str:
        return f"{self._name}, line {self.record_line}"

    def chunks(self) -> Iterator[str]:
        while chunk := self._stream.read(CHUNK_CHARACTERS):
            self.record_line = self.line
            yield self._checked(chunk)

    def lines(self, limit: int | None = None) -> Iterator[str]:
        """In parts, if longer than `limit`. Files joined with `cat` have byte-order marks at the start of a line."""
        starts_line = True
        while line := self._stream.readline(limit or formats.MAX_RECORD_CHARACTERS + 1):
            if starts_line and not self.record_length:
                self.record_line, line = self.line, line.lstrip("\ufeff")
            starts_line = line.endswith("\n")
            if self.record_length or line.strip("[, \n"):  # what lies between records belongs to none
                self.record_length += len(line)
            formats.check_length(self.record_length)
            yield self._checked(line)

    def _checked(self, text: str) -> str:
        if ("\0" in text or not text.isascii()) and (fault := NOT_TEXT.search(text)):
            self.record_line = self.line + text.count("\n", 0, fault.start())
            raise formats.RecordError(
                f"byte 0x{ord(fault[0]) & 0xFF:02x} is not valid {self._stream.encoding} text; the file is binary,"
                f" compressed under a plain name, or needs --encoding cp1252, utf-16-le, utf-16-be...; {EVERY_FILE}"
            )
        self.line += text.count("\n")
        return text


@contextmanager
def open_text(name: str, open_file: Callable[[], BinaryIO], encoding: str) -> Iterator[Text]:
    text = None
    with formats.faults_at(lambda: text.place if text else f"{name}, line 1"), open_file() as stored:
        content = io.BufferedReader(formats.unpacked(stored, name))
        marked = next((MARKS[mark] for mark in MARKS if content.peek().startswith(mark)), None)
        if not marked and _would_garble(name, open_file, encoding):
            raise CommandError(f"{name} is UTF-8, which {encoding} would garble; {EVERY_FILE}")
        yield (text := Text(name, content, marked or encoding))
        if stored.read(1):  # bz2 and lzma take a damaged later stream for the end
            raise ValueError("more follows the end of the compressed data")


def _would_garble(name: str, open_file: Callable[[], BinaryIO], encoding: str) -> bool:
    """Most encodings take any bytes, and so would silently misread UTF-8, with or without a few stray bytes."""
    if codecs.lookup(encoding).name.startswith("utf-8"):
        return False
    plain = wide = stray = 0
    with open_file() as stored, io.TextIOWrapper(formats.unpacked(stored, name), "UTF-8", "surrogateescape") as stream:
        while stray < wide + 1000 and (chunk := stream.read(CHUNK_CHARACTERS)):  # by then it is not UTF-8
            in_ascii, faults = len(chunk.encode("ascii", "ignore")), len(NOT_TEXT.findall(chunk))
            plain, wide, stray = plain + in_ascii, wide + len(chunk) - in_ascii - faults, stray + faults
    return wide > stray or (plain > 0 and not stray and "a".encode(encoding) != b"a")


def document_parts(text: Text) -> Iterator[tuple[str, bool]]:
    """The file as one document, and whether each part is the last. Nothing, if it is blank."""
    chunks, start = text.chunks(), ""
    while not start.strip() and (chunk := next(chunks, None)):
        start = (start + chunk).lstrip("\ufeff")
    if start.strip():
        yield from ((part, not following) for part, following in pairwise(chain([start], chunks, [""])))


def read_text(file: Path, encoding: str = "UTF-8") -> str:
    """The whole of one text file, which must not be blank."""
    if not file.exists():
        raise CommandError(f"{file} does not exist")
    with open_text(str(file), lambda: file.open("rb"), encoding) as text:
        if whole := "".join(part for part, _ in document_parts(text)):
            return whole
    raise CommandError(f"{file} is empty")
