"""Checks that both sides of a case agree, then measures their time and memory."""

import gc
import os
import statistics
import time
import timeit
from collections.abc import Callable, Sequence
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


def forget_peer_tuning() -> None:
    """An autotuner's key omits some sizes, so a peer would otherwise run one shape on another's tiles."""
    from triton.runtime import Autotuner

    os.environ["FLA_CACHE_RESULTS"] = "0"
    for tuner in gc.get_objects():
        if issubclass(type(tuner), Autotuner):
            tuner.cache.clear()


def measure_case(case: Case, ceilings: Ceilings | None, with_peer: bool) -> dict[str, Any]:
    """`ceilings` is None for a case that runs on the CPU."""
    torch.manual_seed(0)
    contest = case.build()
    result: dict[str, Any] = {"case": case.name, "work": case.work}
    started = time.perf_counter()
    first = contest.ours()
    first[-1].flatten()[0].item()
    result["first_call_s"] = time.perf_counter() - started
    measure = _measure_on_gpu if ceilings else _measure_on_cpu
    if with_peer:
        result["difference"] = _difference(first, contest.peer())
        if not result["difference"] < AGREEMENT:
            raise SystemExit(f"{case.name}: ours and {case.peer} differ by {result['difference']:.1e}; not timing them")
        result["peer"] = {"name": case.peer, **measure(contest.peer)}
    result["ours"] = measure(contest.ours)
    if ceilings:
        result["floor_ms"] = 1e3 * max(
            contest.least_bytes / ceilings.bytes_per_second, contest.operations / ceilings.operations_per_second
        )
    return result


def _difference(ours: Sequence[torch.Tensor], peer: Sequence[torch.Tensor]) -> float:
    errors = [(a.double() - b).norm() / b.double().norm() for a, b in zip(ours, peer, strict=True)]
    return torch.stack(errors).max().item()


def _measure_on_cpu(call: Call) -> dict[str, float]:
    return {"ms": 1e3 * statistics.median(timeit.repeat(call, number=1, repeat=11))}


def _measure_on_gpu(call: Call) -> dict[str, float]:
    eager_ms = _gpu_ms(call)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    peak = torch.cuda.max_memory_allocated() - before
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return {"ms": _gpu_ms(graph.replay), "eager_ms": eager_ms, "peak_mib": peak / 2**20}


def _gpu_ms(call: Callable[[], object]) -> float:
    from triton.testing import do_bench

    return do_bench(call, return_mode="median")
