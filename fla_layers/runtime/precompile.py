"""Compiles the kernels of an op's two passes side by side. Left to their first launches, each waits for the last."""

import os
import threading
import warnings
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from fla_layers.runtime.backend import runs_kernels
from fla_layers.runtime.toolchain import is_interpreting

MOST_THREADS = 8


class _DryRun(threading.local):
    builds: dict[object, Callable[[], None]] | None = None  # during one, a launch adds its build and runs nothing


dry_run = _DryRun()


def kind_of(record: Sequence[Any]) -> Hashable:
    """Most of what tells builds apart, and no length. Builds that it confuses are left to their first launches."""
    kind: list[Hashable] = []
    for x in record:
        if isinstance(x, Tensor):
            kind += x.dtype, x.device, x.requires_grad, x.shape[-1:] if x.is_floating_point() else ()
        elif isinstance(x, tuple | list):
            kind.append(kind_of(x))
        elif x is None or isinstance(x, bool | str):
            kind.append(x)
    return tuple(kind)


def can_precompile(backend: str, tensors: Sequence[Tensor]) -> bool:
    """A CUDA graph would take in PyTorch's share of a dry run."""
    if not (tensors[0].is_cuda and runs_kernels(backend, *tensors)) or is_interpreting():
        return False
    return _cores() > 1 and not torch.cuda.is_current_stream_capturing()


def compile_launches_of(work: Callable[[], object]) -> None:
    """Does a dry run of `work`, and returns when its kernels are built. Any fault is left for the real run to raise."""
    builds: dict[object, Callable[[], None]] = {}
    dry_run.builds = builds
    try:
        with suppress(Exception), torch.no_grad():
            work()
    finally:
        dry_run.builds = None
    # The compiler releases the GIL. Triton 3.6 swaps the warning filters, which threads would leave mixed up.
    with warnings.catch_warnings(), ThreadPoolExecutor(min(_cores(), MOST_THREADS)) as pool, suppress(RuntimeError):
        for build in builds.values():
            pool.submit(build)  # refused if no thread can start


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
