"""The ways to measure time, memory and error."""

import cProfile
import statistics
import time
from collections.abc import Callable, Sequence

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ROUNDS = 5

Work = Callable[[], object]


def now_ms() -> float:
    """Once the GPU has finished."""
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return 1e3 * time.perf_counter()


def clock_ms(call: Work) -> float:
    started = now_ms()
    call()
    return now_ms() - started


def alternating_ms(calls: Sequence[Work], rounds: int = ROUNDS, prepare: Work = lambda: None) -> list[float]:
    """The median wall time of each. They take turns, since the host's speed drifts. `prepare` is not timed."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds):
        for call, each in zip(calls, times, strict=True):
            prepare()
            each.append(clock_ms(call))
    return [statistics.median(each) for each in times]


def event_ms(call: Work) -> float:
    """The median time between CUDA events, each call starting on a cold L2 cache."""
    from triton.testing import do_bench

    return do_bench(call, return_mode="median")


def kernel_ms(call: Work) -> float:
    """The sum over all that one call ran on the GPU, copies included."""
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        call()
        torch.cuda.synchronize()
    return sum(event.device_time for event in trace.events() if event.device_type == DeviceType.CUDA) / 1e3


def peak_mib(call: Work) -> float:
    """Above what was allocated before."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def python_calls(call: Work) -> int:
    """Of functions written in Python, recursive calls included."""
    profiler = cProfile.Profile(builtins=False)
    profiler.runcall(call)
    return sum(entry.callcount for entry in profiler.getstats())


def difference(ours: Sequence[torch.Tensor], peer: Sequence[torch.Tensor]) -> float:
    """The largest relative error among the pairs of tensors."""
    errors = [(a.double() - b).norm() / b.double().norm() for a, b in zip(ours, peer, strict=True)]
    return torch.stack(errors).max().item()


def check_agreement(ours: Sequence[torch.Tensor], peer: Sequence[torch.Tensor], limit: float) -> float:
    if not (error := difference(ours, peer)) < limit:
        raise ValueError(f"the two sides differ by {error:.1e}, expected under {limit:.0e}; not timing them")
    return error


def check_finite(results: Sequence[torch.Tensor]) -> None:
    if not all(x.isfinite().all() for x in results):
        raise ValueError("a result is infinite or NaN, expected finite numbers; not timing it")
