"""The tables on ops. Each function returns the paragraphs of one run."""

from collections.abc import Callable
from functools import partial

from benchmarks.report.cells import (
    Result,
    Run,
    both,
    case_name,
    grouped,
    measured,
    milliseconds,
    optional,
    share_of_floor,
    speed_up,
    spread,
    table,
)


def _peer_time(name: str, result: Result) -> str:
    times = result.get("peers", {result["peer"]["name"]: result["peer"]["ms"]})
    return milliseconds(times[name]) if name in times else ""


COLUMNS: dict[str, Callable[[Result], str]] = {
    "Ours": lambda result: milliseconds(result["ours"]["ms"]),
    **{name: partial(_peer_time, name) for name in ("fla", "torch", "FlashInfer", "flash", "cuDNN", "Flex")},
    "`torch.compile`": partial(_peer_time, "torch.compile"),
    "`fa2`": partial(_peer_time, "FlashInfer fa2"),
    "Default": partial(_peer_time, "FlashInfer default"),
    "Unshared": partial(_peer_time, "FlashInfer unshared"),
    "Plain PyTorch": lambda result: milliseconds(result["beside"]["eager"]["ms"]),
    "Speed-up": lambda result: f"{speed_up(result):.2f}",
    "Floor": lambda result: milliseconds(result["floor_ms"]),
    "Share of copy bandwidth": lambda result: f"{share_of_floor(result):.0%} / {share_of_floor(result, 'peer'):.0%}",
    "Eager": lambda result: both(result, "eager_ms", ".2f"),
    "Eager speed-up": lambda result: f"{speed_up(result, 'eager_ms'):.2f}",
    "Peak MiB": lambda result: both(result, "peak_mib", ".0f"),
    "Packed over dense": lambda result: (
        f"{result['beside']['packed']['ms'] / result['ours']['ms']:.2f}" if "packed" in result["beside"] else ""
    ),
}
_AGAINST_FLA = "Ours", "fla", "Speed-up"


def _capitalized(text: str) -> str:
    return text[0].upper() + text[1:]


def _heading(work: str) -> str:
    """Most works are words, and some are an op's name."""
    return f"**`{work}`**" if work.isidentifier() and "_" in work else f"**{_capitalized(work)}**"


def table_by_work(run: Run, first: str, *columns: str) -> str:
    rows = []
    groups = grouped(measured(run), lambda result: result["work"])
    for work, results in groups.items():
        rows += [[_heading(work)]] * (len(groups) > 1)
        rows += [[case_name(result), *(COLUMNS[column](result) for column in columns)] for result in results]
    return table([first, *columns], rows)


def _speed_ups(results: list[Result], key: Callable[[Result], str]) -> str:
    """Over the peer on the device and in eager calls: the geometric mean of each group, and its range."""

    def of(group: list[Result], figure: Callable[[Result], float]) -> str:
        ratios = [figure(result) for result in group]
        return spread(ratios) if len(ratios) > 1 else f"**{ratios[0]:.2f}**"

    def over_dense(result: Result) -> float:
        return result["ours"]["ms"] / result["beside"]["dense"]["ms"]

    rows = [
        [
            _capitalized(name),
            str(len(group)),
            of(group, speed_up),
            of(group, lambda result: speed_up(result, "eager_ms")) if "eager_ms" in group[0]["ours"] else "",
            of(group, over_dense) if "dense" in group[0].get("beside", {}) else "",
        ]
        for name, group in grouped(results, key).items()
    ]
    return table(["Geometric mean (range)", "Cases", "Speed-up", "Eager speed-up", "Over our dense time"], rows)


def every_figure(run: Run) -> list[str]:
    """For the terminal. It takes any op's run, with or without a peer."""
    rows = [
        [
            result["case"],
            result["work"],
            milliseconds(result["ours"]["ms"]),
            f"{result['peer']['name']} {milliseconds(result['peer']['ms'])}" if "peer" in result else "",
            f"{speed_up(result):.2f}" if "peer" in result else "",
            ", ".join(f"{name} {milliseconds(each['ms'])}" for name, each in result.get("beside", {}).items()),
            milliseconds(result["floor_ms"]) if "floor_ms" in result else "",
            both(result, "eager_ms", ".3f"),
            both(result, "peak_mib", ".0f"),
            optional(result, "first_call_s", ".1f"),
        ]
        for result in measured(run)
    ]
    header = ["Case", "Work", "Ours, ms", "Peer, ms", "Speed-up", "Beside, ms", "Floor, ms", "Eager, ms", "Peak MiB"]
    compared = [result for result in measured(run) if "peer" in result]
    means = _speed_ups(compared, lambda result: f"{result['work']}, against {result['peer']['name']}")
    return [table([*header, "First call, s"], rows), means]


def chunk(run: Run) -> list[str]:
    memory = [result["ours"]["peak_mib"] / result["peer"]["peak_mib"] for result in measured(run)]
    means = [
        f"{work}, {spread([speed_up(result) for result in group])} on the device and "
        f"{spread([speed_up(result, 'eager_ms') for result in group])} in eager calls"
        for work, group in grouped(measured(run), lambda result: result["work"]).items()
    ]
    return [
        table_by_work(run, "B, T, H, K, V", *_AGAINST_FLA, "Floor", "Eager", "Peak MiB"),
        f"Speed-up in geometric mean, with its range: {'; '.join(means)}. "
        f"Our peak memory is {min(memory):.0%} to {max(memory):.0%} of fla's.",
    ]


def other_inputs(ragged: Run, variants: Run, lengths: Run) -> list[str]:
    results = [
        *(result | {"input": "ragged"} for result in measured(ragged)),
        *(result | {"input": result["case"].split()[1]} for result in measured(variants)),
        *(result | {"input": "by length"} for result in measured(lengths)),
    ]
    return [_speed_ups(results, lambda result: f"{result['input']}, {result['work']}")]


def decode(run: Run) -> list[str]:
    return [table_by_work(run, "B, T, H, K, V", *_AGAINST_FLA, "Floor", "Share of copy bandwidth", "Eager")]


def fused(run: Run) -> list[str]:
    columns = "Ours", "`torch.compile`", "Speed-up", "Plain PyTorch", "Floor", "Eager", "Peak MiB"
    return [table_by_work(run, "Op and shape", *columns)]


def _against_fastest(run: Run, *rivals: str) -> Run:
    """Each peer was timed beside a run of ours. Keeps each case's run with the fastest rival, and all peers' times."""
    kept = []
    for results in grouped(measured(run), lambda result: (result["case"], result["work"])).values():
        if contested := [result for result in results if result["peer"]["name"] in rivals]:
            times = {result["peer"]["name"]: result["peer"]["ms"] for result in results}
            kept.append(min(contested, key=lambda result: result["peer"]["ms"]) | {"peers": times})
    return run | {"results": kept}


def merge(run: Run) -> list[str]:
    return [table_by_work(run, "Tokens, states, H, D", "Ours", "FlashInfer", "Speed-up", "Floor", "Eager")]


def cascade(run: Run) -> list[str]:
    shown = _against_fastest(run, "FlashInfer fa2", "FlashInfer default")
    columns = "Ours", "`fa2`", "Default", "Unshared", "Speed-up", "Floor", "Eager"
    ratios = [speed_up(result) for result in measured(shown)]
    beaten = {result["case"] for result in measured(run) if speed_up(result) < 1}
    return [
        table_by_work(shown, "Rows, prefix, suffix, H, Hkv", *columns),
        f"Speed-up in geometric mean: {spread(ratios)}. "
        f"On the device, a peer is faster than ours in {len(beaten)} of {len(ratios)} rows.",
    ]


def attention(run: Run) -> list[str]:
    columns = "Ours", "flash", "cuDNN", "Speed-up", "Floor", "Eager", "Peak MiB"
    return [table_by_work(_against_fastest(run, "flash"), "B, T, H, D", *columns)]


def neighborhood(run: Run) -> list[str]:
    return [table_by_work(run, "B, T, H, D and mode", "Ours", "Flex", "Speed-up", "Floor", "Eager", "Peak MiB")]


def scans(run: Run) -> list[str]:
    columns = "Ours", "torch", "fla", "Speed-up", "Share of copy bandwidth", "Eager"
    return [table_by_work(_against_fastest(run, "torch", "fla"), "Shape", *columns)]


def sparse(run: Run) -> list[str]:
    lengths = sorted({result["tokens"] for result in measured(run)})
    dense = {result["tokens"]: result["wall_ms"] for result in measured(run) if result["step"].startswith("dense")}

    def cell(result: Result | None) -> str:
        if result is None:
            return ""
        ratio = f" (**{dense[result['tokens']] / result['wall_ms']:.1f}**)" if result["tokens"] in dense else ""
        return f"{result['wall_ms']:,.1f}{ratio}, {result['peak_gib']:.1f} GiB"

    rows = [
        [_capitalized(step), *(cell({result["tokens"]: result for result in results}.get(n)) for n in lengths)]
        for step, results in grouped(measured(run), lambda result: result["step"]).items()
    ]
    return [table(["ms (speed-up), peak", *(f"{length:,} tokens" for length in lengths)], rows)]
