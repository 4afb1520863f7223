"""The tables on `patch`: one for each model."""

from benchmarks.report.cells import Result, Run, grouped, measured, optional, table

# Against each peer, the least ratio of its figure to ours.
TARGETS: dict[str, dict[str, float]] = {
    "fla": {"wall_ms": 2, "peak_mib": 3, "ms_per_token": 15},
    "fla and Liger": {"wall_ms": 1.3, "peak_mib": 1},
}


def figures(result: Result) -> str:
    """A result in words, for the run's progress."""
    if result.get("out_of_memory"):
        return "out of memory"
    if "loss" not in result:
        return f"{result['ms_per_token']:.2f} ms a token"
    return f"{result['wall_ms']:,.1f} ms, {result['peak_mib'] / 1024:.1f} GiB, loss {result['loss']:.4f}"


def patch(run: Run) -> list[str]:
    blocks = []
    for model, results in grouped(measured(run), lambda result: result["model"]).items():
        rows = []
        for work, group in grouped(results, lambda result: result["work"]).items():
            ours = next((result for result in group if result["contestant"] == "ours"), {})
            rows.append([f"**{work.capitalize().replace('x', ' x ')}**"])
            rows += [_row(result, ours) for result in sorted(group, key=lambda result: result["side"] != "ours")]
        header = [f"`{model}`", "Step, ms", "ms a token (tokens)", "Over ours", "Peak GiB", "Over ours", "Loss"]
        blocks += [table(header, rows), _checks(results)]
    return blocks


def _row(result: Result, ours: Result) -> list[str]:
    key = "wall_ms" if "checkpointing" in result else "ms_per_token"
    return [
        result["contestant"].replace("ours", "Ours"),
        *([_time(result), ""] if key == "wall_ms" else ["", _time(result)]),
        _over_ours(result, ours, key),
        f"{result['peak_mib'] / 1024:.1f}" if "peak_mib" in result else "",
        _over_ours(result, ours, "peak_mib"),
        optional(result, "loss", ".4f"),
    ]


def _time(result: Result) -> str:
    if result.get("out_of_memory"):
        return "out of memory"
    if "wall_ms" in result:
        return f"{result['wall_ms']:,.0f}" + " (one step)" * (result["rounds"] == 1)
    return f"{result['ms_per_token']:.2f} ({result['new_tokens']})"


def _over_ours(result: Result, ours: Result, key: str) -> str:
    if result is ours or key not in result or key not in ours:
        return ""
    ratio, target = result[key] / ours[key], TARGETS.get(result["contestant"], {}).get(key)
    return (
        f"{ratio:.2f}" if target is None else f"**{ratio:.2f}** ({'meets' if ratio >= target else 'misses'} {target})"
    )


def _checks(results: list[Result]) -> str:
    sentences = []
    for name, group in grouped(results, lambda result: result["contestant"]).items():
        packages = dict.fromkeys(f"`{package}`" for result in group for package in result.get("calls_into", {}))
        if packages and group[0]["side"] != "ours":
            sentences.append(f'"{name}" ran code of {", ".join(packages)}.')
    if differences := [result["difference"] for result in results if "difference" in result]:
        sentences.append(f"The final norm's gradient differs between contestants by at most {max(differences):.1%}.")
    return " ".join(sentences)
