"""Times our ops beside their peers and the card's floor, in one run. docs/benchmarks.md explains the method."""

import argparse
import sys
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch

from scripts.benchmark_cases import SUITES
from scripts.benchmark_cases.measure import exit_if_failed, measure_case, measure_ceilings, noting_failure
from scripts.benchmark_cases.report import add_json_flag, describe_machine, format_table, write_json
from scripts.benchmark_cases.tuning import PeerTuning, add_winners_flag
from scripts.benchmark_cases.warm import warm


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", nargs="+", choices=SUITES, help="default: all that suit this machine")
    parser.add_argument("--match", default="", metavar="TEXT", help="only the cases whose name contains this")
    add_json_flag(parser)
    parser.add_argument("--no-peer", action="store_true", help="time ours alone")
    add_winners_flag(parser)
    parser.add_argument("--warm", type=int, metavar="N", help="time nothing; only compile, in N processes")
    arguments = parser.parse_args(argv)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if arguments.warm is not None and (arguments.warm < 1 or device != "cuda"):
        parser.error("--warm needs a CUDA device and at least 1 process")
    arguments.suite = arguments.suite or [name for name, suite in SUITES.items() if suite.device == device]
    for name in arguments.suite:
        suite = SUITES[name]
        if suite.device == "cuda" and device != "cuda":
            parser.error(f"suite {name} needs a CUDA device")
        if suite.peer_module and not arguments.no_peer and find_spec(suite.peer_module) is None:
            parser.error(f"suite {name} compares with {suite.peer_module}, which is not installed; or pass --no-peer")
    arguments.cases = [
        (name, case) for name in arguments.suite for case in SUITES[name].cases if arguments.match in case.name
    ]
    if not arguments.cases:
        parser.error(f"no case of {', '.join(arguments.suite)} has {arguments.match!r} in its name")
    return arguments


def main(argv: list[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    if arguments.warm:
        warm([case for _, case in arguments.cases], not arguments.no_peer, arguments.winners, arguments.warm)
        return
    on_gpu = any(SUITES[name].device == "cuda" for name in arguments.suite)
    ceilings = measure_ceilings() if on_gpu else None
    run = describe_machine(on_gpu, "fla-core", "flashinfer-python")
    run |= {"ceilings": ceilings and ceilings._asdict(), "results": []}
    tuning = PeerTuning(run["device"], arguments.winners)
    for number, (name, case) in enumerate(arguments.cases, 1):
        print(f"[{number}/{len(arguments.cases)}] {name} {case.name} {case.work}", file=sys.stderr, flush=True)
        result: dict[str, Any] = {"suite": name, "case": case.name, "work": case.work}
        with tuning.case(case.name, case.tuned_like) if on_gpu else nullcontext(), noting_failure(result):
            result |= measure_case(case, ceilings if SUITES[name].device == "cuda" else None, not arguments.no_peer)
        run["results"].append(result | {"tuning": dict(tuning.sources)})
        write_json(arguments.json, run)
    print(format_table(run))
    exit_if_failed(run["results"])


if __name__ == "__main__":
    main()
