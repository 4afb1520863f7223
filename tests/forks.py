"""Processes forked from one that has imported the libraries, since that takes longer than most tests.

A test of what happens at import or at the interpreter's exit needs `subprocess` instead.
"""

import gc
import multiprocessing
import os
import runpy
import signal
import sys
import tempfile
import time
from multiprocessing import forkserver
from pathlib import Path
from unittest.mock import patch

from tests.overhead import with_stack_room

PATIENCE = 240  # seconds, for compiling kernels on a busy machine


def fork_context():
    context = multiprocessing.get_context("forkserver")
    # None of these may start CUDA, which a fork cannot inherit.
    context.set_forkserver_preload(["torch._dynamo", "fla_layers.models", "fla_layers.cli.training.run"])
    with patch.dict(os.environ, HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1"):
        forkserver.ensure_running()
    return context


class ForkedPython:
    """Starts the like of `python *arguments`, offline, with these environment variables."""

    def __init__(self, *arguments, cwd, **variables):
        self._folder = tempfile.TemporaryDirectory()
        self._files = [Path(self._folder.name, name) for name in ("stdout", "stderr")]
        for file in self._files:
            file.touch()
        call = _run, [*map(str, arguments)], cwd, variables, self._files
        self._process = fork_context().Process(target=with_stack_room, args=call)
        self._process.start()
        self.pid = self._process.pid

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for stop in (self._process.terminate, self._process.kill):  # torchrun hands a SIGTERM on to its ranks
            stop()
            self._process.join(60)
        self._read()
        self._folder.cleanup()

    def wait(self):
        self._process.join(PATIENCE)
        self._read()
        assert self.returncode is not None, f"it hangs after:\n{self.stderr}"
        return self

    def wait_for(self, text):
        """Returns once `text` is on stderr."""
        deadline = time.monotonic() + PATIENCE
        self._read()
        while text not in self.stderr:
            assert self.returncode is None and time.monotonic() < deadline, f"no {text!r} in:\n{self.stderr}"
            self._process.join(0.02)
            self._read()

    def _read(self):
        self.returncode = self._process.exitcode
        self.stdout, self.stderr = (file.read_text("utf-8", "replace") for file in self._files)


def run_forked(*arguments, cwd, **variables):
    with ForkedPython(*arguments, cwd=cwd, **variables) as process:
        return process.wait()


def _run(arguments, cwd, variables, files):
    gc.freeze()  # a collection would copy every page that holds an object
    for descriptor, file in enumerate(files, 1):
        os.dup2(os.open(file, os.O_WRONLY | os.O_APPEND), descriptor)
    os.chdir(cwd)
    os.environ.update(variables)
    multiprocessing.set_start_method(None, force=True)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background ignores it
    match arguments:
        case ["-c", source, *rest]:
            sys.argv = ["-c", *rest]
            exec(source, {"__name__": "__main__"})
        case ["-m", module, *rest]:
            sys.argv = [module, *rest]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case [script, *_]:
            sys.argv = arguments
            runpy.run_path(script, run_name="__main__")
