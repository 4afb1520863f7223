"""Checks that both sides of a case agree, then measures their time and memory."""

import statistics
import time
import timeit
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from scripts.benchmark_cases.case import Call, Case

AGREEMENT = 2e-2  # between two half-precision results; accuracy itself is the tests' job


class Ceilings(NamedTuple):
    bytes_per_second: float  # read plus written
    operations_per_second: float  # bfloat16 matmul


def measure_ceilings() -> Ceilings:
    source = torch.randn(2**28, device="cuda")
    target = torch.empty_like(source)
    matrix = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    return Ceilings(
        2e3 * source.nbytes / _gpu_ms(lambda: target.copy_(source)), 2e3 * 8192**3 / _gpu_ms(lambda: matrix @ matrix)
    )


def clock_ms(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    started = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - started)


def kernel_ms(call: Callable[[], object]) -> float:
    """The sum over all that one call ran on the GPU, copies included."""
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        call()
        torch.cuda.synchronize()
    return sum(event.device_time for event in trace.events() if event.device_type == DeviceType.CUDA) / 1e3


def peak_mib(call: Callable[[], object]) -> float:
    """Above what was allocated before."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


@contextmanager
def noting_failure(result: dict[str, Any]) -> Iterator[None]:
    """A fault goes into the result and the log, and the run carries on with its other cases."""
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        result["failed"] = f"{type(error).__name__}: {error}".splitlines()[0][:200]


def exit_if_failed(results: Sequence[dict[str, Any]]) -> None:
    if failures := [f"{result['case']}: {result['failed']}" for result in results if "failed" in result]:
        raise SystemExit("\n".join(failures))


def measure_case(case: Case, ceilings: Ceilings | None, with_peer: bool) -> dict[str, Any]:
    """`ceilings` is None for a case that runs on the CPU."""
    torch.manual_seed(0)
    contest = case.build()
    result: dict[str, Any] = {}
    started = time.perf_counter()
    first = contest.ours()
    first[-1].flatten()[0].item()
    result["first_call_s"] = time.perf_counter() - started
    measure = _measure_on_gpu if ceilings else _measure_on_cpu
    if with_peer:
        result["difference"] = difference(first, contest.peer())
        if not result["difference"] < AGREEMENT:
            raise ValueError(f"ours and {case.peer} differ by {result['difference']:.1e}; not timing them")
        result["peer"] = {"name": case.peer, **measure(contest.peer)}
    result["ours"] = measure(contest.ours)
    result["beside"] = {name: measure(call) for name, call in contest.beside.items()}
    if ceilings:
        result["floor_ms"] = 1e3 * max(
            contest.least_bytes / ceilings.bytes_per_second, contest.operations / ceilings.operations_per_second
        )
    return result


def difference(ours: Sequence[torch.Tensor], peer: Sequence[torch.Tensor]) -> float:
    """The largest relative error among the pairs of tensors."""
    errors = [(a.double() - b).norm() / b.double().norm() for a, b in zip(ours, peer, strict=True)]
    return torch.stack(errors).max().item()


def _measure_on_cpu(call: Call) -> dict[str, float]:
    return {"ms": 1e3 * statistics.median(timeit.repeat(call, number=1, repeat=11))}


def _measure_on_gpu(call: Call) -> dict[str, float]:
    eager_ms, peak = _gpu_ms(call), peak_mib(call)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return {"ms": _gpu_ms(graph.replay), "eager_ms": eager_ms, "peak_mib": peak}


def _gpu_ms(call: Callable[[], object]) -> float:
    from triton.testing import do_bench

    return do_bench(call, return_mode="median")
