"""The sections on ops, from the runs of scripts/benchmark.py."""

from collections.abc import Callable

from scripts.benchmark_report.cells import (
    Result,
    Run,
    both,
    case_name,
    grouped,
    measured,
    milliseconds,
    section,
    share_of_floor,
    speed_up,
    spread,
    table,
)

COLUMNS: dict[str, Callable[[Result], str]] = {
    "Ours": lambda result: milliseconds(result["ours"]["ms"]),
    "fla": lambda result: milliseconds(result["peer"]["ms"]),
    "`torch.compile`": lambda result: milliseconds(result["peer"]["ms"]),
    "Plain PyTorch": lambda result: milliseconds(result["beside"]["eager"]["ms"]),
    "Speed-up": lambda result: f"{speed_up(result):.2f}",
    "Floor": lambda result: milliseconds(result["floor_ms"]),
    "Share of copy bandwidth": lambda result: f"{share_of_floor(result):.0%} / {share_of_floor(result, 'peer'):.0%}",
    "Over our dense time": lambda result: f"{result['ours']['ms'] / result['beside']['dense']['ms']:.2f}",
    "Flash attention": lambda result: milliseconds(result["beside"]["flash attention"]["ms"]),
    "Eager": lambda result: both(result, "eager_ms", ".2f"),
    "Peak MiB": lambda result: both(result, "peak_mib", ".0f"),
}
_AGAINST_FLA = "Ours", "fla", "Speed-up"


def _table_by_work(run: Run, first: str, *columns: str) -> str:
    rows = []
    groups = grouped(measured(run), lambda result: result["work"])
    for work, results in groups.items():
        rows += [[f"**{work.capitalize()}**"]] * (len(groups) > 1)
        rows += [[case_name(result), *(COLUMNS[column](result) for column in columns)] for result in results]
    return table([first, *columns], rows)


def _speed_ups(results: list[Result], key: Callable[[Result], str]) -> str:
    groups = grouped(results, key)
    means = [f"{name}, {spread(list(map(speed_up, group)))}" for name, group in groups.items() if len(group) > 1]
    return f"Speed-up: {'; '.join(means)}." if means else ""


def chunk(run: Run) -> str:
    memory = [result["ours"]["peak_mib"] / result["peer"]["peak_mib"] for result in measured(run)]
    return section(
        run,
        _table_by_work(run, "B, T, H, K, V", *_AGAINST_FLA, "Floor", "Eager", "Peak MiB"),
        _speed_ups(measured(run), lambda result: result["work"]),
        f"Our peak memory is {min(memory):.0%} to {max(memory):.0%} of fla's." if memory else "",
    )


def variants(run: Run) -> str:
    return section(
        run,
        _table_by_work(run, "B, T, H, K, V and input", *_AGAINST_FLA, "Over our dense time", "Eager", "Peak MiB"),
        _speed_ups(measured(run), lambda result: f"{result['case'].split()[1]} {result['work']}"),
    )


def lengths(run: Run) -> str:
    return section(run, _table_by_work(run, "B, T, H, K, V", *_AGAINST_FLA, "Flash attention", "Floor"))


def decode(run: Run) -> str:
    return section(
        run, _table_by_work(run, "B, T, H, K, V", *_AGAINST_FLA, "Floor", "Share of copy bandwidth", "Eager")
    )


def fused(run: Run) -> str:
    columns = "Ours", "`torch.compile`", "Speed-up", "Plain PyTorch", "Floor", "Eager", "Peak MiB"
    return section(run, _table_by_work(run, "Op and shape", *columns))


def cascade(run: Run) -> str:
    """Each peer was timed beside a run of ours. A row is the one with the faster of FlashInfer's cascades."""
    peers = {"FlashInfer fa2": "`fa2`", "FlashInfer default": "Default", "FlashInfer unshared": "Unshared"}
    rows, ratios, beaten = [], [], 0
    for results in grouped(measured(run), lambda result: result["case"]).values():
        times = {result["peer"]["name"]: result["peer"]["ms"] for result in results}
        if cascades := [result for result in results if result["peer"]["name"] != "FlashInfer unshared"]:
            best = min(cascades, key=lambda result: result["peer"]["ms"])
            cells = [milliseconds(times[peer]) if peer in times else "" for peer in peers]
            ours, *rest = (COLUMNS[column](best) for column in ("Ours", "Speed-up", "Floor", "Eager"))
            rows.append([case_name(best), ours, *cells, *rest])
            ratios.append(speed_up(best))
            beaten += min(times.values()) < best["ours"]["ms"]
    return section(
        run,
        table(["Rows, prefix, suffix, H, Hkv", "Ours", *peers.values(), "Speed-up", "Floor", "Eager"], rows),
        f"Speed-up: {spread(ratios)}. One of the three is faster than ours in {beaten} of {len(rows)} rows."
        if rows
        else "",
    )
