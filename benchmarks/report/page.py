"""Regenerates the marked parts of docs/benchmarks.md from docs/benchmarks.json, after taking new runs into it."""

import json
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from benchmarks.report import delta_tables, op_tables
from benchmarks.report.cells import Run, ceilings, failures, machine, measured, paragraphs, tuning
from benchmarks.report.runs import TABLES, read_runs

DOCS = Path(__file__).resolve().parents[2] / "docs"
# The page states this once, for its written figures too. A part whose run had another says so.
ENVIRONMENT: Run = {
    "device": "NVIDIA H200",
    "versions": {
        "torch": "2.11.0",
        "triton": "3.9.0",
        "transformers": "5.17.0",
        "fla-core": "0.6.2",
        "flashinfer-python": "0.6.18.post1",
        "liger-kernel": "0.8.7",
        "causal-conv1d": "1.7.0",
        "mamba-ssm": "2.3.2.post1",
    },
}
# Each marked part, with the suites that it is made of.
SECTIONS: dict[str, tuple[tuple[str, ...], Callable[..., list[str]]]] = {
    "gla": (("gla",), op_tables.chunk),
    "gla-inputs": (("gla-ragged", "gla-variants", "gla-length"), op_tables.other_inputs),
    "gla-decode": (("gla-decode",), op_tables.decode),
    "delta": (("delta",), delta_tables.chunk),
    "delta-decode": (("delta-decode",), delta_tables.decode),
    "fused": (("fused",), op_tables.fused),
    "scans": (("scans",), op_tables.scans),
    "scans-small": (("scans-small",), op_tables.scans),
    "merge": (("merge",), op_tables.merge),
    "cascade": (("cascade",), op_tables.cascade),
    "attention": (("attention",), op_tables.attention),
    "neighborhood": (("neighborhood",), op_tables.neighborhood),
    **{suite: ((suite,), make) for suite, make in TABLES.items() if suite not in ("smollm2", "trl-cpu")},
}
SUITES = [suite for suites, _ in SECTIONS.values() for suite in suites]
MARKED = re.compile(r"(<!-- generated: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)


def fill(page: str, runs: dict[str, Run]) -> str:
    """Rewrites the marked parts for which there are runs, and nothing else."""
    where = f"Unless a section says otherwise, figures are from one {machine(ENVIRONMENT)}."
    parts = {"environment": paragraphs(f"{where} {ceilings(runs.values())} {tuning(runs)}")}
    for name, (suites, make) in SECTIONS.items():
        if runs.keys() >= set(suites):
            notes = [line for suite in suites for line in (*failures(runs[suite]), _if_elsewhere(suite, runs[suite]))]
            parts[name] = paragraphs(*make(*(runs[suite] for suite in suites)), *notes)
    return MARKED.sub(lambda m: f"{m[1]}{parts[m[2]]}\n{m[3]}" if m[2] in parts else m[0], page)


def _if_elsewhere(suite: str, run: Run) -> str:
    same = run["device"] == ENVIRONMENT["device"] and run["versions"].items() <= ENVIRONMENT["versions"].items()
    return "" if same else f"*`{suite}` ran on {machine(run)}.*"


def rewrite(files: Sequence[Path], only: Sequence[str] = ()) -> None:
    """Each suite in `files` replaces the saved run of that suite, so that no table mixes two hosts' times."""
    from benchmarks.report.plots import PLOTS  # only this needs matplotlib

    saved, page = DOCS / "benchmarks.json", DOCS / "benchmarks.md"
    runs = read_runs(saved)
    for file in files:
        if not (
            found := {
                suite: run for suite, run in read_runs(file).items() if suite in SUITES and suite in (only or SUITES)
            }
        ):
            raise ValueError(f"{file} holds none of the suites to take: {', '.join(only or SUITES)}")
        for suite, run in found.items():
            if not (run["with_peer"] and measured(run)):
                raise ValueError(f"{suite} in {file} has no times beside a peer, expected a run without --no-peer")
            if suite in runs and len(measured(run)) < len(measured(runs[suite])):
                print(
                    f"{suite} had {len(measured(runs[suite]))} cases, and now has {len(measured(run))}", file=sys.stderr
                )
        runs |= found

    text = fill(page.read_text(encoding="utf-8"), runs)
    for name, (suites, draw) in PLOTS.items():
        if runs.keys() >= set(suites):
            (DOCS / "plots").mkdir(exist_ok=True)
            draw(*(runs[suite] for suite in suites)).savefig(DOCS / "plots" / f"{name}.png", dpi=130)
    saved.write_text(json.dumps(runs, indent=1) + "\n", encoding="utf-8")
    page.write_text(text, encoding="utf-8")
