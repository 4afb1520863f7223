"""The two pictures of the benchmark page."""

from collections.abc import Callable

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator, PercentFormatter

from benchmarks.report.cells import Run, case_name, measured, share_of_floor

COLORS = {"fla_layers": "#0072b2", "fla": "#e69f00", "flash attention": "#7f7f7f"}


def time_against_length(run: Run) -> Figure:
    results = measured(run)
    shapes = [[int(size) for size in result["case"].split("x")] for result in results]
    lengths = [shape[1] for shape in shapes]
    rows, length, heads, key_size, _ = shapes[0]
    curves = {
        "flash attention": [result["beside"]["flash attention"]["ms"] for result in results],
        "fla": [result["peer"]["ms"] for result in results],
        "fla_layers": [result["ours"]["ms"] for result in results],
    }
    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    axes = figure.subplots()
    for name, times in curves.items():
        label = f"fla {run['versions']['fla-core']}" if name == "fla" else name
        axes.loglog(lengths, times, "o-", color=COLORS[name], label=label)
        end = lengths[-1], times[-1]
        axes.annotate(f"{times[-1]:.1f}", end, (7, 0), textcoords="offset points", va="center", color=COLORS[name])
    axes.set_xticks(lengths, [f"{length:,}" for length in lengths])
    axes.set_xticks([], minor=True)
    axes.yaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_locator=NullLocator())
    axes.yaxis.set_major_formatter("{x:g}")
    axes.margins(x=0.09)
    axes.set_xlabel(f"sequence length, at {rows * length:,} tokens a batch")
    axes.set_ylabel("device time in ms, on a log scale (lower is better)")
    axes.set_title(f"Forward plus backward, {heads} heads of {key_size}, bfloat16, {run['device']}", fontsize=11)
    axes.grid(alpha=0.3)
    axes.legend(loc="upper left")
    return figure


def shares_of_floor(*runs: Run) -> Figure:
    results = [result for run in runs for result in sorted(measured(run), key=lambda result: result["work"])]
    figure = Figure(figsize=(7.5, 1.2 + 0.34 * len(results)), layout="constrained")
    axes = figure.subplots()
    for side, name, offset in [("ours", "fla_layers", -0.2), ("peer", "fla", 0.2)]:
        shares = [share_of_floor(result, side) for result in results]
        bars = axes.barh([row + offset for row in range(len(results))], shares, 0.4, color=COLORS[name], label=name)
        axes.bar_label(bars, fmt="{:.0%}", padding=2, fontsize=8)
    labels = [f"{case_name(result)}: {result['work']}" for result in results]
    axes.set_yticks(range(len(results)), labels, fontsize=9)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.set(xlim=(0, 1.08), ylim=(len(results) - 0.4, -0.6), xlabel="floor over device time (higher is better)")
    axes.set_title(f"GLA: share of the floor reached, {runs[0]['device']}", fontsize=11)
    axes.legend(loc="upper right")
    return figure


# By file name, with the suites that each is made of.
PLOTS: dict[str, tuple[tuple[str, ...], Callable[..., Figure]]] = {
    "time-against-length": (("gla-length",), time_against_length),
    "share-of-floor": (("gla", "gla-decode"), shares_of_floor),
}
