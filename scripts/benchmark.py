"""Times our ops beside their peers and the card's floor, in one run. docs/benchmarks.md explains the method."""

import argparse
import json
import sys
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch

from scripts.benchmark_cases import SUITES
from scripts.benchmark_cases.measure import forget_peer_tuning, measure_case, measure_ceilings
from scripts.benchmark_cases.report import add_json_flag, format_table


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", nargs="+", choices=SUITES, help="default: all that suit this machine")
    parser.add_argument("--match", default="", metavar="TEXT", help="only the cases whose name contains this")
    add_json_flag(parser)
    parser.add_argument("--no-peer", action="store_true", help="time ours alone")
    arguments = parser.parse_args(argv)

    device = "cuda" if torch.cuda.is_available() else "cpu"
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


def installed_versions() -> dict[str, str]:
    versions = {}
    for package in ("torch", "triton", "fla-core", "flashinfer-python"):
        try:
            versions[package] = version(package)
        except PackageNotFoundError:
            continue
    return versions


def main(argv: list[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    on_gpu = any(SUITES[name].device == "cuda" for name in arguments.suite)
    ceilings = measure_ceilings() if on_gpu else None
    run: dict[str, Any] = {
        "device": torch.cuda.get_device_name() if on_gpu else f"CPU, {torch.get_num_threads()} threads",
        "versions": installed_versions(),
        "ceilings": ceilings and ceilings._asdict(),
        "results": [],
    }
    tuned_for = None
    for number, (name, case) in enumerate(arguments.cases, 1):
        print(f"[{number}/{len(arguments.cases)}] {name} {case.name} {case.work}", file=sys.stderr, flush=True)
        if on_gpu and tuned_for != case.name:
            forget_peer_tuning()
            tuned_for = case.name
        result = measure_case(case, ceilings if SUITES[name].device == "cuda" else None, not arguments.no_peer)
        run["results"].append({"suite": name, **result})
        if arguments.json:
            arguments.json.write_text(json.dumps(run, indent=1) + "\n")
    print(format_table(run))


if __name__ == "__main__":
    main()
