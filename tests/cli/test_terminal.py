"""`chat` and `generate` while someone waits for their answer: on a pseudo-terminal, or behind a pipe."""

import fcntl
import os
import pty
import select
import signal
import struct
import termios
import time
from contextlib import ExitStack

import pytest

from tests.cli.chat_support import END, chat_model, reciting, save_chat_model
from tests.forks import PATIENCE, ForkedPython

CONNECTED = """
import os, sys
for descriptor in map(int, sys.argv[2]):
    os.dup2(os.open(sys.argv[1], os.O_NOCTTY | (os.O_WRONLY if descriptor else os.O_RDONLY)), descriptor)
sys.stdin, sys.stdout = open(0, encoding="utf-8"), open(1, "w", encoding="utf-8")
from fla_layers.cli.main import main
sys.exit(main(sys.argv[3:]))
"""


class Terminal:
    def __init__(self, cleanup, folder, descriptors, *arguments):
        self._screen, device = pty.openpty()
        cleanup.callback(os.close, self._screen)
        cleanup.callback(os.close, device)
        fcntl.ioctl(device, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
        arguments = "-c", CONNECTED, os.ttyname(device), descriptors, *arguments
        self.process = cleanup.enter_context(ForkedPython(*arguments, cwd=folder, TERM="dumb"))
        self._unread = b""

    def type(self, keys):
        os.write(self._screen, keys)

    def has_output(self, seconds):
        return bool(select.select([self._screen], [], [], seconds)[0])

    def until(self, text):
        """What has appeared since the last call, up to `text`."""
        deadline = time.monotonic() + PATIENCE
        while text not in self._unread:
            self.process.wait_for("")  # looks whether it has ended
            if self.has_output(seconds=0.1):
                self._unread += os.read(self._screen, 4096)
            else:
                assert self.process.returncode is None and time.monotonic() < deadline, self._unread
        before, _, self._unread = self._unread.partition(text)
        return before

    def interrupt(self):
        os.kill(self.process.pid, signal.SIGINT)


@pytest.fixture
def terminal(tmp_path):
    """Takes the descriptors to connect, and the command line."""
    with ExitStack() as cleanup:
        yield lambda *arguments: Terminal(cleanup, tmp_path, *arguments)


@pytest.fixture(scope="module")
def greeter(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("greeter"), chat_model("gla"), **reciting(*b"\nHi", END))


@pytest.fixture(scope="module")
def endless(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("endless"), chat_model("gla"), **reciting(*b"\nHaH"))


def test_only_replies_go_to_standard_output_and_a_bad_line_is_not_the_end(terminal, greeter):
    user = terminal("02", "chat", "--model", greeter)
    assert b"\rLoading weights" in user.until(b"> ")
    for line, answer in (b"caf\xe9", b"Not sent"), (b"a" * 4095, b"cuts a line off"), (b"a", b"20 prompt tokens"):
        user.type(line + b"\n")
        assert answer in user.until(b"> ")
    user.type(b"\4")
    assert (user.process.wait().returncode, user.process.stdout) == (0, "Hi\n")


def test_ctrl_c_stops_a_reply_and_then_the_chat(terminal, endless):
    user = terminal("012", "chat", "--model", endless, "--max-new-tokens", 10**6)
    notes = []
    user.until(b"> ")
    for line in (b"ab\2\4", b"b"):  # the line editor takes the b back
        user.type(line + b"\n")
        user.until(b"HaH")
        user.interrupt()
        notes.append(user.until(b"> "))
    assert b"20 prompt tokens, " in notes[0] and b" cached)" in notes[1] and b"cut off" not in b"".join(notes)
    for _ in range(10):  # Python's line editor misses a signal that comes just before it waits for a key
        user.interrupt()
        if user.has_output(seconds=2):
            break
    assert b"Traceback" not in user.until(b"fla-layers: interrupted")
    assert user.process.wait().returncode == 130


def test_behind_a_pipe_a_reply_streams_before_the_next_line_and_ctrl_c_ends_the_chat(endless, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    arguments = "-c", CONNECTED, "pipe", "0", "chat", "--model", endless, "--max-new-tokens", 10**6
    with ForkedPython(*arguments, cwd=tmp_path) as process, open(tmp_path / "pipe", "r+b", buffering=0) as pipe:
        pipe.write(b"a\n")
        deadline = time.monotonic() + PATIENCE
        process.wait_for("")  # reads its output so far
        while "HaH" not in process.stdout:
            assert process.returncode is None and time.monotonic() < deadline, process.stderr
            time.sleep(0.01)
            process.wait_for("")
        os.kill(process.pid, signal.SIGINT)
        assert process.wait().returncode == 130 and process.stderr.endswith("fla-layers: interrupted\n")


def test_generate_does_not_wait_for_a_prompt_from_a_terminal(terminal, greeter):
    process = terminal("0", "generate", "--model", greeter).process.wait()
    assert process.returncode == 2 and "pass --prompt, or pipe one" in process.stderr
