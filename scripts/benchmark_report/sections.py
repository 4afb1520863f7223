"""Which suite fills which marked part of the page."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from scripts.benchmark_report import model_tables, op_tables, plots
from scripts.benchmark_report.cells import Run, grouped, measured

SECTIONS: dict[str, Callable[[Run], str]] = {
    "gla": op_tables.chunk,
    "gla-ragged": op_tables.chunk,
    "gla-variants": op_tables.variants,
    "gla-length": op_tables.lengths,
    "gla-decode": op_tables.decode,
    "fused": op_tables.fused,
    "cascade": op_tables.cascade,
    "training": model_tables.training,
    "generation": model_tables.generation,
    "parity": model_tables.parity,
    "llama-1b": model_tables.shared_prefix,
}


class Plot(NamedTuple):
    suites: tuple[str, ...]
    draw: Callable[..., Any]
    caption: str


PLOTS = {
    "time-against-length": Plot(
        ("gla-length",), plots.time_against_length, "Time against length beside fla and flash attention"
    ),
    "share-of-floor": Plot(("gla", "gla-decode"), plots.shares_of_floor, "The share of the floor reached"),
}
MARKED = re.compile(r"(<!-- generated: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)


def by_suite(runs: list[Run]) -> dict[str, Run]:
    """The last run of each suite that the page shows."""
    suites = {}
    for run in runs:
        if "results" not in run:  # benchmark_shared_prefix.py writes its one result at the top
            head = {key: run[key] for key in ("device", "versions")}
            run = head | {"results": [{"suite": run["case"]} | {key: run[key] for key in run if key not in head}]}
        for suite, results in grouped(run["results"], lambda result: result["suite"]).items():
            suites[suite] = run | {"results": results}
    return {suite: suites[suite] for suite in SECTIONS if suite in suites}


def plots_of(suites: dict[str, Run]) -> dict[str, Plot]:
    drawable = {suite for suite, run in suites.items() if measured(run)}
    return {name: plot for name, plot in PLOTS.items() if drawable.issuperset(plot.suites)}


def fill(page: str, suites: dict[str, Run]) -> str:
    """Rewrites the marked parts for which there is a run, and nothing else."""
    parts = {suite: SECTIONS[suite](run) for suite, run in suites.items()}
    parts |= {name: f"![{plot.caption}](plots/{name}.png)" for name, plot in plots_of(suites).items()}
    return MARKED.sub(lambda m: f"{m[1]}\n{parts[m[2]]}\n\n{m[3]}" if m[2] in parts else m[0], page)
