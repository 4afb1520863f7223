"""Fills the compilers' disk caches from several processes, so that the one that times compiles nothing."""

import multiprocessing
import sys
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from scripts.benchmark_cases.case import Case
from scripts.benchmark_cases.tuning import PeerTuning


def warm(cases: list[Case], with_peer: bool, winners: Path | None, jobs: int) -> None:
    """Runs each side of each case once. Cases that share kernels go to one process, so that few compile twice."""
    families = defaultdict(list)
    for case in cases:
        families[case.family or case.name].append(case)
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        runs = {
            f"{name}, {side}": pool.submit(_run_once, family, side, winners)
            for name, family in families.items()
            for side in (["ours", "peer"] if with_peer else ["ours"])
        }
        for name, run in runs.items():
            outcome = f"failed: {run.exception()!r}" if run.exception() else f"{run.result():.0f} s"
            print(f"Warming {name}: {outcome}", file=sys.stderr, flush=True)


def _run_once(cases: list[Case], side: str, winners: Path | None) -> float:
    started = time.perf_counter()
    # Trials on a card that other processes use are not worth recording.
    tuning = PeerTuning(torch.cuda.get_device_name(), winners, record=False)
    for case in cases:
        with tuning.case(case.name, case.tuned_like):
            getattr(case.build(), side)()
        torch.cuda.empty_cache()
    return time.perf_counter() - started
