"""The processes of a run: one, or those that torchrun started."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr
from datetime import timedelta
from typing import Any, TypeVar

from fla_layers.cli.console import CommandError, Stopped, UnbreakableStream

Result = TypeVar("Result")

LONGEST_WAIT = timedelta(days=7)  # for the first process, which may be tokenizing terabytes


class Ranks:
    """Imports torch only under torchrun, so that a single process reports mistakes at once."""

    def __init__(self) -> None:
        self.launched = "LOCAL_RANK" in os.environ and "WORLD_SIZE" in os.environ
        self.count = int(os.environ["WORLD_SIZE"]) if self.launched else 1
        self.is_first = not self.launched or os.environ["RANK"] == "0"
        self._group: Any = None

    @contextmanager
    def one_voice(self) -> Iterator[None]:
        """Only the first process shows progress."""
        with ExitStack() as stack:
            stream = sys.stderr if self.is_first else stack.enter_context(open(os.devnull, "w", encoding="utf-8"))
            stack.enter_context(redirect_stderr(UnbreakableStream(stream)))  # type: ignore[type-var]
            yield

    @contextmanager
    def joined(self, share_gpus: bool) -> Iterator[None]:
        """Waits for all processes, and gives each its GPU."""
        if not self.launched:
            yield
            return
        import torch
        import torch.distributed as dist

        backend = "gloo"
        if torch.cuda.is_available():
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
