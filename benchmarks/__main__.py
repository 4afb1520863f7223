"""Times our ops and models beside their peers, in one run. docs/benchmarks.md explains the method."""

import argparse
import gc
import json
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

import fla_layers
from benchmarks.cases import OP_SUITES, SUITES, load_suite
from benchmarks.measure import DEVICE
from benchmarks.report import page
from benchmarks.report.runs import comparison, describe, read_runs
from benchmarks.runner import Runner, Suite, describe_machine
from benchmarks.tuning import PeerTuning
from benchmarks.warm import warm


def file_to_write(name: str) -> Path:
    path = Path(name)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"cannot write {path}: expected a file in a folder that exists")
    return path


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)} (default: the ops' that suit this machine)")
    add("--match", action="append", metavar="TEXT", help="only the cases whose 'name: work' has this; may be repeated")
    add("--json", type=file_to_write, metavar="FILE", help="also write the results here, after each case")
    add("--no-peer", action="store_true", help="time ours alone")
    add("--winners", type=file_to_write, metavar="FILE", help="replay the peer's autotuning from here, and add to it")
    add("--data", nargs="+", default=[], metavar="PATH_OR_HUB_ID", help="the text for the parity suite")
    add = parser.add_argument_group("in place of timing").add_mutually_exclusive_group().add_argument
    add("--warm", type=int, metavar="N", help="only compile, in N processes")
    add("--list", action="store_true", help="print the cases")
    add("--show", type=Path, metavar="RUN", help="print the tables of a saved run")
    add("--compare", nargs=2, type=Path, metavar=("OLD", "NEW"), help="print our times in two saved runs")
    add("--page", nargs="*", type=Path, metavar="RUN", help="take these runs into docs/benchmarks.md, and rewrite it")
    return parser


def choose(options: argparse.Namespace) -> dict[str, Suite]:
    """The suites with only their chosen cases. Raises ValueError if one cannot run here."""
    if unknown := [name for name in options.suites if name not in SUITES]:
        raise ValueError(f"SUITE is {unknown[0]!r}, expected one of {', '.join(SUITES)}")
    names = options.suites or [name for name in OP_SUITES if load_suite(name).device == DEVICE]
    chosen = {}
    for name in names:
        suite = load_suite(name)
        cases = [case for case in suite.cases if any(text in case.label for text in options.match or [""])]
        if options.no_peer:  # and of the cases that differ only in their peer, one is enough
            cases = list({case.label: case for case in cases if not case.needs_peer}.values())
        if cases:
            chosen[name] = suite._replace(cases=cases)
        elif options.suites:
            raise ValueError(f"no case of {name} is left by --match and --no-peer; --list shows its cases")
    if not chosen:
        raise ValueError(f"no case of {', '.join(names)} is left by --match; --list shows their cases")
    if not options.list:
        for name, suite in chosen.items():
            check_can_run(name, suite, options)
    return chosen


def check_can_run(name: str, suite: Suite, options: argparse.Namespace) -> None:
    if suite.device == "cuda" and DEVICE != "cuda":
        raise ValueError(f"suite {name} needs a CUDA device")
    if suite.peer_module and not options.no_peer and find_spec(suite.peer_module) is None:
        raise ValueError(f"suite {name} compares with {suite.peer_module}, which is not installed; or pass --no-peer")
    if name == "parity" and not options.data:
        raise ValueError("suite parity needs --data")
    if options.warm is not None and options.warm < 1:
        raise ValueError(f"--warm is {options.warm}, expected at least 1")


def measure(suites: dict[str, Suite], options: argparse.Namespace) -> None:
    print(f"Measuring {Path(fla_layers.__file__).parent}", file=sys.stderr)
    runs: dict[str, Any] = {}
    with_peer = not options.no_peer
    tuning = PeerTuning(describe_machine(DEVICE)["device"], options.winners) if with_peer and DEVICE == "cuda" else None

    def save() -> None:
        if options.json:
            options.json.write_text(json.dumps(runs, indent=1) + "\n")

    for name, suite in suites.items():
        run = runs[name] = describe_machine(suite.device) | {"with_peer": with_peer, "results": []}
        runner = Runner(with_peer, tuning, options.data, save, run, options.winners)
        setup = {"case": name, "work": "setup"}
        with runner.amending(setup):
            suite.measure(runner, suite.cases)
        run["results"] += [setup] * ("failed" in setup)
        save()
        print(describe(name, run), flush=True)
        gc.collect()
        torch.cuda.empty_cache()
    results = [result for run in runs.values() for result in run["results"]]
    if failures := [f"{result['case']}: {result['failed']}" for result in results if "failed" in result]:
        raise SystemExit("\n".join(failures))


def main(argv: list[str] | None = None) -> None:
    parser = make_parser()
    options = parser.parse_args(argv)
    try:
        if options.show or options.compare or options.page is not None:
            return report(options)
        suites = choose(options)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    if options.list:
        for name, suite in suites.items():
            print(*dict.fromkeys(f"{name}  {case.label}" for case in suite.cases), sep="\n")
    elif options.warm:
        warm(list(suites.values()), not options.no_peer, options.winners, options.warm)
    else:
        measure(suites, options)


def report(options: argparse.Namespace) -> None:
    if options.match or options.no_peer or options.json:
        raise ValueError("--show, --compare and --page read saved runs, and take no --match, --no-peer or --json")
    if options.show:
        print(*(describe(name, run) for name, run in read_runs(options.show, options.suites).items()), sep="\n")
    elif options.compare:
        print(comparison(*(read_runs(file, options.suites) for file in options.compare)))
    else:
        page.rewrite(options.page, options.suites)


if __name__ == "__main__":
    main()
