"""The tables on the delta rules and Mamba-2's gates."""

from benchmarks.report.cells import Result, Run, grouped, measured, speed_up, spread, table
from benchmarks.report.op_tables import table_by_work

ERROR_RATIO_LIMIT = 1.5


def _with_shapes(run: Run) -> Run:
    results = [each | {"case": f"`{each['case']}` {', '.join(map(str, each['shape']))}"} for each in measured(run)]
    return run | {"results": results}


def chunk(run: Run) -> list[str]:
    columns = "Ours", "fla", "Speed-up", "Floor", "Eager", "Eager speed-up", "Peak MiB", "Packed over dense"
    gated_delta = [result for result in measured(run) if result["case"].startswith("gdn")]
    means = [
        f"{work}, {spread([speed_up(result) for result in group])} on the device and "
        f"{spread([speed_up(result, 'eager_ms') for result in group])} in eager calls"
        for work, group in grouped(gated_delta, lambda result: result["work"]).items()
    ]
    memory = [result["ours"]["peak_mib"] / result["peer"]["peak_mib"] for result in measured(run)]
    return [
        table_by_work(_with_shapes(run), "B, T, H, HV, K, V", *columns),
        f"The gated delta rule's speed-up in geometric mean, with its range: {'; '.join(means)}." if means else "",
        f"Our peak memory is {min(memory):.0%} to {max(memory):.0%} of fla's.",
    ]


def decode(run: Run) -> list[str]:
    columns = "Ours", "fla", "Speed-up", "Floor", "Share of copy bandwidth", "Eager"
    return [table_by_work(_with_shapes(run), "B, T, H, HV, K, V", *columns)]


def _error_ratios(result: Result) -> dict[str, float]:
    """Where fla's error is finite. Ours counts as infinite where it is not."""
    ours = {name: float("inf") if error is None else error for name, error in result["errors"].items()}
    return {name: ours[name] / error for name, error in result.get("peer_errors", {}).items() if error}


def _error_cell(result: Result, name: str) -> str:
    sides = [result[side] for side in ("errors", "peer_errors") if name in result.get(side, {})]
    return " / ".join("NaN" if side[name] is None else f"{1e3 * side[name]:.1f}" for side in sides)


def accuracy(run: Run) -> list[str]:
    results = measured(run)
    names = list(dict.fromkeys(name for result in results for name in result["errors"]))
    rows, over = [], 0
    for result in results:
        ratios = _error_ratios(result)
        worst = max(ratios, key=ratios.__getitem__, default=None)
        over += worst is not None and ratios[worst] > ERROR_RATIO_LIMIT
        cells = [_error_cell(result, name) for name in names]
        rows.append(
            [f"`{result['case']}`, {result['work']}", *cells, f"{ratios[worst]:.2f} ({worst})" if worst else ""]
        )
    refusals = {
        (result["case"], result["refusal"].replace("`", "")): None for result in results if result.get("refusal")
    }
    return [
        table(["Error x 1,000, ours / fla", *names, "Worst ratio"], rows),
        f"Ours is above {ERROR_RATIO_LIMIT} times fla's in {over} of {len(rows)} rows." if run["with_peer"] else "",
        *(f"In `{case}`, fla refused what has one figure: `{refusal}`" for case, refusal in refusals),
    ]
