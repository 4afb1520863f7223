"""Builds each tiling for each card, and checks that it fits and that `LARGEST` still names the largest.

Usage: python -m tests.ops.compile_all [WORD ...], to keep the jobs whose names hold all the words, such as sm_100 gla.
"""

import os
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor, as_completed
from itertools import product

from tests.ops.shared_memory import LARGEST, LIMITS, all_kernels, kernel_of, memory_use, too_large

# The slowest first, so that no core is left with one at the end.
CASES = [
    *(f"every-scan:{dtype}" for dtype in ("float32", "float64", "float16")),
    *(f"sparse:{dtype}:{size}" for dtype in ("bfloat16", "float32") for size in (64, 128, 256)),
    "sparse:bfloat16:512",
    *(f"gla:bfloat16:{sizes}" for sizes in ["64:64", "128:128", "192:96", "250:100", "256:512", "512:512"]),
    *(f"gla:{dtype}:128:128" for dtype in ("float16", "float32")),
    *(
        f"{family}:{case}"
        for family in ("kda", "gated-delta", "mamba2")
        for case in ("float32:128:64", "bfloat16:256:512", "bfloat16:128:128", "bfloat16:100:72", "bfloat16:64:64")
    ),
    "gated-delta:float32:64:128",
    *(
        f"attention:{dtype}:{sizes}{softcap}"
        for dtype in ("bfloat16", "float32")
        for sizes in ("64:64", "128:128", "192:128", "256:256", "512:512")
        for softcap in ("", ":50")
    ),
    *(f"scans:{case}" for case in ["bfloat16:64", "float64:1", "float64:64"]),
    *(f"fused:{dtype}" for dtype in ("bfloat16", "float32")),
    "merges:float32",
    "sparse-stages:float32",
]
# Cards with less shared memory refuse such heads.
JOBS = [*product(CASES, LIMITS), *product(["sparse:float32:512"], ["sm_80", "sm_90", "sm_100"])]
# What Hopper runs where it cannot run Gluon.
JOBS += [
    (f"plain-{family}:bfloat16:{size}:{size}", "sm_90")
    for family in ("gla", "gated-delta", "kda")
    for size in (64, 128)
]
JOBS += [("plain-gla:bfloat16:256:512", "sm_90")]


def problems_of(card_name, built, complete):
    """`complete` says that `built` comes from all of the card's jobs."""
    problems = [f"{build} does not fit: {use}" for build, use in too_large(card_name, built).items()]
    record = LARGEST.get(card_name, [])
    if complete:
        missing = {*all_kernels(card_name), *record} - {*map(kernel_of, built), *built}
        problems += [f"{name} was not built" for name in sorted(missing)]
    sizes = {build: use["shared_memory"] for build, use in built.items()}
    for listed in filter(sizes.__contains__, record):
        largest = max((build for build in sizes if kernel_of(build) == kernel_of(listed)), key=sizes.get)
        if sizes[largest] > sizes[listed]:
            problems.append(f"{largest} is larger than {listed}: put it into LARGEST in tests/ops/shared_memory.py")
    return [f"{card_name}: {problem}" for problem in problems]


def main(*words):
    jobs = [job for job in JOBS if all(word in " ".join(job) for word in words)]
    if not jobs:
        sys.exit(f"no job has all of {words} in its name, expected parts of {[*LIMITS, *CASES]}")
    built, problems, start = defaultdict(dict), [], time.monotonic()
    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 16)) as pool:
        futures = {pool.submit(memory_use, card_name, case): (case, card_name) for case, card_name in jobs}
        try:
            for count, future in enumerate(as_completed(futures), 1):
                case, card_name = futures[future]
                if future.exception() or not future.result():
                    problems.append(f"{card_name}: {future.exception() or f'{case} launches nothing'}")
                    outcome = "FAILED"
                else:
                    built[card_name] |= future.result()
                    peak = max(use["shared_memory"] for use in future.result().values())
                    outcome = f"{len(future.result())} builds, up to {peak // 1024} of {LIMITS[card_name] // 1024} KiB"
                print(f"{count}/{len(jobs)} {time.monotonic() - start:.0f} s {card_name} {case}: {outcome}", flush=True)
        finally:
            pool.shutdown(cancel_futures=True)  # or Ctrl-C would wait for all that are queued
    for card_name, uses in built.items():
        problems += problems_of(card_name, uses, all(job in jobs for job in JOBS if job[1] == card_name))
    if problems:
        sys.exit("\n".join(problems))
    print(f"All {sum(map(len, built.values()))} builds fit.")


if __name__ == "__main__":
    main(*sys.argv[1:])
