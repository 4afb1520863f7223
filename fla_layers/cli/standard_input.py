"""Read standard input: whole, as the prompt of `generate`, or line by line, as the messages of `chat`."""

import io
import sys
from contextlib import suppress
from importlib import import_module

from fla_layers.cli.console import CommandError
from fla_layers.cli.data.text_files import NOT_TEXT, document_parts, open_text
from fla_layers.cli.flags import UsageError

MAX_INPUT = 4_000_000  # bytes in a prompt, characters in a message
MAX_TERMINAL_LINE = 4095  # bytes; Linux drops what is typed or pasted beyond them


def read_prompt(encoding: str) -> str:
    """Decoded like a text file, without the newline that `echo` and editors put at the end."""
    if sys.stdin is None or sys.stdin.isatty():
        raise UsageError("there is no prompt: pass --prompt, or pipe one to standard input (see --help)")
    data = sys.stdin.buffer.read(MAX_INPUT + 1)
    if len(data) > MAX_INPUT:
        raise CommandError(f"standard input holds more than {MAX_INPUT:,} bytes, the limit for a prompt")
    with open_text("standard input", lambda: io.BytesIO(data), encoding) as text:
        prompt = "".join(part for part, _ in document_parts(text))
    if not prompt:
        raise CommandError("standard input is empty or blank, and there is no --prompt; --prompt '' starts a document")
    return prompt.removesuffix("\n")


def check_argument(text: str, name: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise CommandError(f"{name} holds bytes that are not text in the terminal's encoding") from None


class MessageReader:
    """Reads no further than the line that it returns, so another program can wait for each reply."""

    def __init__(self) -> None:
        if sys.stdin is None:
            raise CommandError("standard input is closed, and chat reads its messages there")
        self.is_interactive = sys.stdin.isatty()
        self._line = 0
        if isinstance(sys.stdin, io.TextIOWrapper):
            encoding = sys.stdin.encoding if self.is_interactive else "UTF-8"
            sys.stdin.reconfigure(encoding=encoding, errors="surrogateescape", newline=None)
        # The line editor draws on standard output, so not if the replies or the notes go elsewhere.
        self._edits_lines = False
        if self.is_interactive and sys.stdout.isatty() and sys.stderr.isatty():
            with suppress(ImportError):  # Windows has none
                import_module("readline")  # from now on, `input` uses it
                self._edits_lines = True

    def read(self) -> str | None:
        """The next line that is not blank, or None at the end of input."""
        while line := self._next_line():
            self._line += 1
            message = line.removesuffix("\n").lstrip("\ufeff")
            self._check(message)
            if message.strip():
                return message
        if self.is_interactive:
            print("\n", end="", file=sys.stderr)  # Ctrl-D leaves the cursor behind the prompt
        return None

    def _next_line(self) -> str:
        if self._edits_lines:
            try:
                return input("> ") + "\n"
            except EOFError:
                return ""
        if self.is_interactive:
            print("> ", end="", file=sys.stderr, flush=True)
        return sys.stdin.readline(MAX_INPUT + 1)

    def _check(self, message: str) -> None:
        place = f"standard input, line {self._line}"
        if fault := NOT_TEXT.search(message):
            raise CommandError(f"{place}: byte 0x{ord(fault[0]) & 0xFF:02x} is not valid {sys.stdin.encoding} text")
        if len(message) > MAX_INPUT:
            raise CommandError(f"{place}: a message may hold {MAX_INPUT:,} characters")
        if self.is_interactive and not self._edits_lines and len(message.encode()) >= MAX_TERMINAL_LINE:
            raise CommandError(f"{place}: a terminal cuts a line off at {MAX_TERMINAL_LINE:,} bytes; pipe it in")
