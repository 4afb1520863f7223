"""Fills the compilers' disk caches from several processes, so that the one that times compiles nothing."""

import multiprocessing
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

import torch

from benchmarks.case import Case
from benchmarks.measure import DEVICE
from benchmarks.runner import Runner, Suite, describe_machine
from benchmarks.tuning import PeerTuning

Job = tuple[Callable[[Case, str], None], Case]


def warm(suites: Sequence[Suite], with_peer: bool, winners: Path | None, processes: int) -> None:
    """Runs each side of each case once. Cases that share kernels go to one process, so that few compile twice."""
    families: dict[tuple[str, str], list[Job]] = defaultdict(list)
    for suite in suites:
        for case in suite.cases:
            sides = ["ours"] * (not case.needs_peer) + ["peer"] * (case.needs_peer or (with_peer and case.warms_peer))
            for side in sides:
                if suite.warm:
                    families[case.family or case.name, side].append((suite.warm, case))
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        runs = {
            pool.submit(_run_once, jobs, side, winners): f"{family}, {side}"
            for (family, side), jobs in families.items()
        }
        for run in as_completed(runs):
            outcome = f"failed: {run.exception()!r}" if run.exception() else f"{run.result():.0f} s"
            print(f"Warming {runs[run]}: {outcome}", file=sys.stderr, flush=True)
    if failed := [name for run, name in runs.items() if run.exception()]:
        raise SystemExit(f"Could not warm {'; '.join(failed)}")


def _run_once(jobs: Sequence[Job], side: str, winners: Path | None) -> float:
    started = time.perf_counter()
    # Trials on a card that other processes use are not worth recording.
    tuning = PeerTuning(describe_machine(DEVICE)["device"], winners, record=False)
    runner = Runner(tuning=tuning if side == "peer" and DEVICE == "cuda" else None)
    for run, case in jobs:
        try:
            with runner.tuned(case):
                run(case, side)
        finally:
            torch.cuda.empty_cache()
    return time.perf_counter() - started
