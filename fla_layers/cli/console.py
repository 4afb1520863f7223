"""What a command tells its user. It all goes to standard error, which leaves standard output to results."""

import os
import re
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr
from typing import Any, TextIO, TypeVar

from tqdm import tqdm

Item = TypeVar("Item")

SECONDS_BETWEEN_PROGRESS_LINES = 10
ESCAPE = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~])?")  # colours and cursor movements


class CommandError(Exception):
    """A fault that the user can fix, shown as one line without a traceback."""


class Stopped(Exception):
    """A signal asked the command to end, and it did so in good order."""

    def __init__(self, signal_number: int, message: str) -> None:
        super().__init__(message)
        self.signal_number = signal_number


class PipeSafeStream:
    """Writes to nowhere once the reader has gone. A signal ends `tee` or a terminal before a run has saved."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError:
            discard_output(self._stream)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class LogStream:
    """Turns what was meant for a terminal into plain lines, whichever library wrote it."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._in_line = False
        self._shown: dict[str, float] = {}  # by a bar's label: when it appeared, or last got a line

    def write(self, text: str) -> int:
        plain = ESCAPE.sub("", text)
        if plain.startswith("\r") and "\n" not in plain:  # how a bar is drawn or erased
            plain = self._progress_line(plain.rpartition("\r")[2].strip())
        elif not (self._in_line or plain.strip("\n")):  # how the cursor moves down to a second bar
            plain = ""
        if plain := re.sub("\r\n?", "\n", plain):
            self._stream.write(plain)
            self._in_line = not plain.endswith("\n")
        return len(text)

    def _progress_line(self, bar: str) -> str:
        label, now = re.split(r"[\d:]", bar)[0], time.monotonic()
        if not bar or now - self._shown.setdefault(label, now) < SECONDS_BETWEEN_PROGRESS_LINES:
            return ""
        self._shown[label] = now
        return "\n" * self._in_line + " ".join(re.sub(r"\|[^|]*\|", " ", bar).split()) + "\n"

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def plain_logs() -> Iterator[None]:
    """Unless standard error is a terminal. Enter it before importing a library, whose logger keeps the stream."""
    with ExitStack() as stack:
        if sys.stderr is not None and not sys.stderr.isatty():
            stream: Any = LogStream(sys.stderr)
            stack.enter_context(redirect_stderr(stream))
            if "TQDM_POSITION" not in os.environ:
                # Without this, huggingface_hub and datasets show their progress only on a terminal.
                os.environ["TQDM_POSITION"] = "-1"
                stack.callback(os.environ.pop, "TQDM_POSITION", None)
        yield


def discard_output(stream: TextIO) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def report(line: str) -> None:
    tqdm.write(line, file=sys.stderr)


def progress_bar(description: str, total: int | None, unit: str, delay: float = 1, done: int = 0) -> tqdm:
    """A bar that appears after `delay` seconds. In a log file, `plain_logs` makes it a line now and then."""
    return tqdm(
        desc=description,
        total=total,
        initial=done,
        unit=unit,
        unit_scale=unit == "B",
        delay=delay,
        leave=False,
        dynamic_ncols=True,
    )


def with_progress(items: Sequence[Item], description: str, unit: str) -> Iterator[Item]:
    with progress_bar(description, len(items), unit) as bar:
        for item in items:
            yield item
            bar.update()
