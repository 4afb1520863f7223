"""What a command tells its user. It all goes to standard error, which leaves standard output to results."""

import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any, TextIO, TypeVar

from tqdm import tqdm

Item = TypeVar("Item")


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


def discard_output(stream: TextIO) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def report(line: str) -> None:
    tqdm.write(line, file=sys.stderr)


def progress_bar(description: str, total: int | None, unit: str, delay: float = 1, done: int = 0) -> tqdm:
    """A bar that appears after `delay` seconds, and redraws rarely when it goes to a log file."""
    interval = 0.1 if sys.stderr.isatty() else 10
    return tqdm(
        desc=description,
        total=total,
        initial=done,
        unit=unit,
        unit_scale=unit == "B",
        delay=delay,
        mininterval=interval,
        leave=False,
        dynamic_ncols=True,
    )


def with_progress(items: Sequence[Item], description: str, unit: str) -> Iterator[Item]:
    with progress_bar(description, len(items), unit) as bar:
        for item in items:
            yield item
            bar.update()
