"""How an op is measured: check that both sides agree, then take their time and memory beside the card's floor."""

import statistics
import time
import timeit
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch

from benchmarks.case import Call, Contest, OpCase
from benchmarks.measure import check_agreement, event_ms, peak_mib
from benchmarks.runner import Runner, Suite

AGREEMENT = 2e-2  # between two half-precision results; accuracy itself is the tests' job


def op_suite(cases: Sequence[OpCase], peer_module: str | None = None, device: str = "cuda") -> Suite:
    return Suite(cases, _measure_on_gpu if device == "cuda" else _measure_on_cpu, _warm, peer_module, device)


@cache
def _ceilings() -> dict[str, float]:
    """Bytes read plus written by a copy, and operations of a bfloat16 matmul."""
    source = torch.randn(2**28, device="cuda")
    target = torch.empty_like(source)
    matrix = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    return {
        "bytes_per_second": 2e3 * source.nbytes / event_ms(lambda: target.copy_(source)),
        "operations_per_second": 2e3 * 8192**3 / event_ms(lambda: matrix @ matrix),
    }


def _measure_on_gpu(runner: Runner, cases: Sequence[OpCase]) -> None:
    runner.run["ceilings"] = _ceilings()
    for case in cases:
        with runner.case(case) as result:
            result |= _compare(case, runner.with_peer, _gpu_figures, _floor_ms)


def _measure_on_cpu(runner: Runner, cases: Sequence[OpCase]) -> None:
    for case in cases:
        with runner.case(case) as result:
            result |= _compare(case, runner.with_peer, _cpu_figures)


def _compare(
    case: OpCase,
    with_peer: bool,
    figures: Callable[[Call], dict[str, float]],
    floor_ms: Callable[[Contest], float] | None = None,
) -> dict[str, Any]:
    contest = case.build()
    started = time.perf_counter()
    first = contest.ours()
    first[-1].flatten()[0].item()
    result: dict[str, Any] = {"first_call_s": time.perf_counter() - started}
    if with_peer:
        result["difference"] = check_agreement(first, contest.peer(), AGREEMENT)
        result["peer"] = {"name": case.peer, **figures(contest.peer)}
    result["ours"] = figures(contest.ours)
    others = {**contest.variants, **(contest.beside if with_peer else {})}
    result["beside"] = {name: figures(call) for name, call in others.items()}
    if floor_ms:
        result["floor_ms"] = floor_ms(contest)
    return result


def _floor_ms(contest: Contest) -> float:
    rates = _ceilings()
    return 1e3 * max(
        contest.least_bytes / rates["bytes_per_second"], contest.operations / rates["operations_per_second"]
    )


def _cpu_figures(call: Call) -> dict[str, float]:
    return {"ms": 1e3 * statistics.median(timeit.repeat(call, number=1, repeat=11))}


def _gpu_figures(call: Call) -> dict[str, float]:
    eager_ms, peak = event_ms(call), peak_mib(call)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return {"ms": event_ms(graph.replay), "eager_ms": eager_ms, "peak_mib": peak}


def _warm(case: OpCase, side: str) -> None:
    contest = case.build()
    for call in [contest.ours, *contest.variants.values()] if side == "ours" else [contest.peer]:
        call()
