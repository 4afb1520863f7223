"""The processes of a run, one or those that torchrun started, and how they agree to stop."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr
from datetime import timedelta
from typing import Any, TypeVar

from fla_layers.cli.console import CommandError, PipeSafeStream, Stopped

Result = TypeVar("Result")

LONGEST_WAIT = timedelta(days=7)  # for the first process, which may be tokenizing terabytes
SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGHUP") if hasattr(signal, name)]


class Ranks:
    """Imports torch only under torchrun, so that a single process reports mistakes at once."""

    def __init__(self) -> None:
        self.launched = "LOCAL_RANK" in os.environ and "WORLD_SIZE" in os.environ
        self.count = int(os.environ["WORLD_SIZE"]) if self.launched else 1
        self.is_first = not self.launched or os.environ["RANK"] == "0"
        self._group: Any = None

    @contextmanager
    def others_muted(self) -> Iterator[None]:
        """Only the first process shows progress."""
        with open(os.devnull, "w", encoding="utf-8") as nowhere:
            stream: Any = PipeSafeStream(sys.stderr if self.is_first else nowhere)
            with redirect_stderr(stream):
                yield

    @contextmanager
    def joined(self, share_gpus: bool, device: str | None) -> Iterator[None]:
        """Waits for all processes, and gives each its GPU."""
        if not self.launched:
            yield
            return
        import torch
        import torch.distributed as dist

        if device not in (None, "cpu", "cuda"):
            raise CommandError(f"--device is {device!r}, expected cpu or cuda: torchrun gives each process its GPU")
        backend = "gloo"
        if torch.cuda.is_available() and device != "cpu":
            processes, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.cuda.device_count()
            if share_gpus:  # which NCCL cannot do
                os.environ["LOCAL_RANK"] = str(int(os.environ["LOCAL_RANK"]) % gpus)  # accelerate's choice of GPU
            elif processes > gpus:
                raise CommandError(
                    f"--nproc-per-node is {processes}, more than this machine's GPUs ({gpus}); see --share-gpus"
                )
            else:
                backend = "nccl"
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group(backend)
        # On the CPU, so that talking here never waits for a GPU's queue.
        self._group = dist.new_group(backend="gloo", timeout=LONGEST_WAIT)
        try:
            yield
        except (CommandError, Stopped):  # after any other fault, some processes may still be in a collective
            dist.destroy_process_group()
            raise
        dist.destroy_process_group()

    def on_first(self, work: Callable[[], Result]) -> Result:
        """Runs `work` in the first process. All get its result, or its error."""
        if self._group is None:
            return work()
        import torch.distributed as dist

        outcome: list[Any] = [None, None]
        if self.is_first:
            try:
                outcome[0] = work()
            except (CommandError, OSError) as error:
                outcome[1] = error
        dist.broadcast_object_list(outcome, src=0, group=self._group)
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]

    def largest(self, value: int) -> int:
        if self._group is None:
            return value
        import torch
        import torch.distributed as dist

        values = torch.tensor([value])
        dist.all_reduce(values, dist.ReduceOp.MAX, self._group)
        return int(values)


class StopRequest(ExitStack):
    """Holds back SIGTERM, Ctrl-C and a terminal's hang-up until the run has saved."""

    def __init__(self, ranks: Ranks) -> None:
        super().__init__()
        self.agreed = 0  # the signal that all processes know of
        self._received = 0
        self._ranks = ranks

    def poll(self) -> bool:
        """Every process must ask at the same step, since a signal may reach only one."""
        self.agreed = self._ranks.largest(self._received)
        return bool(self.agreed)

    def listen(self) -> None:
        """From now until the `with` block ends."""
        if threading.current_thread() is threading.main_thread():  # the only one that gets signals
            for number in SIGNALS:
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self.callback(signal.signal, number, signal.signal(number, self._note))

    def _note(self, number: int, _: object) -> None:
        # A second SIGTERM is no impatience: a scheduler sends one, and torchrun passes on its own.
        if number == signal.SIGINT and self._received:
            raise KeyboardInterrupt
        self._received = number
