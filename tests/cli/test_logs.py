"""Standard error in a file holds plain lines. On a terminal it keeps its bars."""

import io
import logging
import os
import re
import sys
from types import SimpleNamespace

import pytest
from huggingface_hub.utils import is_tqdm_disabled
from huggingface_hub.utils import tqdm as hub_tqdm

from fla_layers.cli import console
from fla_layers.cli.console import LogStream, plain_logs, progress_bar, report
from tests.cli.chat_support import chat_model, save_chat_model
from tests.cli.support import QUICK, run_python
from tests.forks import run_forked

# The forks' own files are read with universal newlines, which would hide a carriage return.
LOGGED = """
import os, sys
os.dup2(os.open("input", os.O_RDONLY), 0)
os.dup2(os.open("log", os.O_WRONLY | os.O_CREAT), 2)
sys.stdin = open(0)
from fla_layers.cli import console, main
console.SECONDS_BETWEEN_PROGRESS_LINES = 0
sys.exit(main.main())
"""


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(console, "time", clock := SimpleNamespace(now=0, monotonic=lambda: clock.now))
    return clock


@pytest.mark.parametrize("run", [run_forked, pytest.param(run_python, marks=pytest.mark.slow)])
@pytest.mark.parametrize("command", ["train", "generate", "evaluate", "chat"])
def test_a_commands_log_has_progress_and_no_control_characters(tmp_path, text_file, run, command):
    model = ["--model", save_chat_model(tmp_path / "model", chat_model("gla"))]
    flags = {
        "train": ["--data", text_file, "--output-dir", "out", *QUICK],
        "evaluate": ["--data", text_file, "--max-bytes", 50],
    }.get(command, ["--max-new-tokens", 2])
    (tmp_path / "input").write_text("Hello\n")
    done = run("-c", LOGGED, command, *model, *flags, cwd=tmp_path)
    log = (tmp_path / "log").read_bytes().decode()
    assert done.returncode == 0, log
    assert not re.search("[\r\x1b\b]", log) and log.endswith("\n")
    label = "Training" if command == "train" else "Loading weights"
    assert re.search(rf"^{label}: \d+% \d+/\d+ \[.*\]$", log, re.MULTILINE), log


def test_each_bar_gets_a_line_every_ten_seconds(capsys, clock):
    with plain_logs(), progress_bar("Outer", 30, "step", delay=0) as outer, progress_bar("In", None, "B", 0) as inner:
        for clock.now in range(1, 26):
            outer.n = inner.n = clock.now
            outer.refresh()
            inner.refresh()
            if clock.now == 15:
                report("a note")
    lines = [line.partition(" [")[0] for line in capsys.readouterr().err.split("\n")]
    assert lines == ["Outer: 33% 10/30", "In: 10.0B", "a note", "Outer: 67% 20/30", "In: 20.0B", ""]


def test_downloads_show_progress_although_the_hubs_bars_are_for_terminals(capsys, clock):
    before = dict(os.environ), sys.stderr
    with plain_logs(), hub_tqdm(desc="weights", total=4, disable=is_tqdm_disabled(logging.WARNING)) as bar:
        clock.now, bar.n = 10, 1
        bar.refresh()
    assert re.fullmatch(r"weights: 25% 1/4 \[.*\]\n", capsys.readouterr().err)
    assert (dict(os.environ), sys.stderr) == before


def test_other_text_loses_only_its_control_characters(clock):
    stream = LogStream(log := io.StringIO(newline=""))
    for text in ["\x1b[1mREPORT\x1b[0m a|b|c\r\n\nx\ry", "\n", "\ra whole line\n", "half", "\rBar: 1", "\rBar: 2"]:
        assert stream.write(text) == len(text)
        clock.now += 10
    assert log.getvalue() == "REPORT a|b|c\n\nx\ny\n\na whole line\nhalf\nBar: 2\n"
