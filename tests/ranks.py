"""Processes that stay up from test to test, joined by gloo. Where there is a GPU, they share it."""

import gc
import io
import os
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from tests.forks import PATIENCE, fork_context
from tests.overhead import quick_compiler, with_stack_room

RANKS = 4
_groups = {}


class RankPool:
    def __init__(self, folders):
        self._folders, self._workers, self._pids = folders, [], []

    def run(self, ranks, work, *arguments):
        """The results of `work(group, *arguments)` in each process of a group of so many."""
        if not self._workers:
            self._start()
        # The last processes, so that a rank in the group is not always the rank in the world.
        return self._results([worker.submit(_call, ranks, work, _dump(arguments)) for worker in self._workers[-ranks:]])

    def close(self):
        for pid in self._pids:
            os.kill(pid, 9)
        for worker in self._workers:
            worker.shutdown()
        self._workers, self._pids = [], []

    def _start(self):
        self._workers = [ProcessPoolExecutor(1, fork_context()) for _ in range(RANKS)]
        self._pids = [worker.submit(os.getpid).result() for worker in self._workers]
        store = self._folders.mktemp("ranks") / "store"
        self._results([worker.submit(_join, rank, store) for rank, worker in enumerate(self._workers)])

    def _results(self, futures):
        done, waiting = wait(futures, PATIENCE, FIRST_EXCEPTION)
        if waiting or any(future.exception() for future in done):
            self.close()  # some may be stuck in a collective
            raise next((future.exception() for future in done if future.exception()), TimeoutError("the ranks hang"))
        return [_load(future.result()) for future in futures]


def _join(rank, store):
    gc.freeze()
    gc.set_threshold(700 if torch.cuda.is_available() else 20_000)  # as in conftest.py
    torch.set_num_threads(1)
    quick_compiler()
    if not torch.cuda.is_available():
        from tests.interpreter import speed_up

        speed_up(pytest.MonkeyPatch())
    dist.init_process_group("gloo", store.as_uri(), timedelta(seconds=PATIENCE), world_size=RANKS, rank=rank)
    _groups.update({ranks: dist.new_group([*range(RANKS - ranks, RANKS)]) for ranks in range(1, RANKS + 1)})
    return _dump(None)


def _call(ranks, work, arguments):
    return _dump(with_stack_room(work, _groups[ranks], *_load(arguments)))


def _dump(value):
    """A copy. multiprocessing would make the processes share a tensor's memory."""
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


def _load(data):
    return torch.load(io.BytesIO(data), weights_only=False)
