"""The sections on whole models."""

from statistics import fmean

from scripts.benchmark_report.cells import Result, Run, grouped, measured, section, table

LOSSES = {True: "all logits", False: "chunked loss"}


def training(run: Run) -> str:
    results = sorted(measured(run), key=lambda result: result["side"] != "ours")
    rows = [
        [
            result["side"].replace("ours", "Ours"),
            result["mode"],
            LOSSES[result["all_logits"]],
            f"{result['wall_ms']:.1f}" + " (one step)" * (result["rounds"] == 1),
            f"{result['kernel_ms']:.1f}" if "kernel_ms" in result else "",
            f"{result['peak_mib']:,.0f}",
        ]
        for result in results
    ]
    header = ["Side", "Mode", "Loss", "Wall time, ms", "Kernel time, ms", "Peak MiB"]
    return section(run, table(header, rows), f"{_fastest_of_each(results)} {_depth(run)}".strip())


def _fastest_of_each(results: list[Result]) -> str:
    sides = grouped(results, lambda result: result["side"])
    if len(sides) < 2:
        return ""
    ours, fla = (min(sides[side], key=lambda result: result["wall_ms"]) for side in ("ours", "fla"))
    kernels = {side: min(result["kernel_ms"] for result in sides[side]) for side in sides}
    return (
        f"With each side at its fastest ({ours['case']}; {fla['case']}), ours is "
        f"**{fla['wall_ms'] / ours['wall_ms']:.2f} times** as fast, in {ours['peak_mib'] / fla['peak_mib']:.0%} of the "
        f"memory. In kernel time, which the host does not affect, it is {kernels['fla'] / kernels['ours']:.2f} times. "
        f"No gradient differs from eager fla's by more than {max(each['difference'] for each in results):.1%}."
    )


def generation(run: Run) -> str:
    columns = {("ours", True): "Ours", ("ours", False): "Ours without a graph", ("fla", False): "fla"}
    rows = []
    for (model, batch), results in grouped(measured(run), lambda result: (result["model"], result["batch"])).items():
        ways = {columns[result["side"], result["cuda_graph"]]: result for result in results}
        ms = {name: result["ms_per_token"] for name, result in ways.items()}
        ratio = f"{ms['fla'] / ms['Ours']:.1f}" if {"fla", "Ours"} <= ms.keys() else ""
        cells = [f"{ms[name]:.2f} ({ways[name]['new_tokens']})" if name in ms else "" for name in columns.values()]
        rows.append([f"`{model}`", str(batch), *cells, ratio])
    return section(run, table(["Model", "Batch", *columns.values(), "Speed-up"], rows), _depth(run))


def _depth(run: Run) -> str:
    return f"The models have {run['layers']} blocks."


def parity(run: Run) -> str:
    (result,) = run["results"]
    pairs, sides = result["pairs"], ("ours", "fla")
    losses = {f"Seed {seed}": [pair[side]["held_out"] for side in sides] for seed, pair in enumerate(pairs)}
    losses["Mean"] = [fmean(pair[side]["held_out"] for pair in pairs) for side in sides]
    rows = [[name, f"{a:.4f}", f"{b:.4f}", f"{a / b - 1:+.2%}"] for name, (a, b) in losses.items()]
    before = max(abs(pair["ours"]["held_out_before"] / pair["fla"]["held_out_before"] - 1) for pair in pairs)
    return section(
        run,
        table([f"Held-out nats per byte after {result['steps']} steps", "Ours", "fla", "Difference"], rows),
        f"Before training, they differ by at most {before:.3%}. {result['held_out_tokens']:,} bytes are held out.",
    )


def shared_prefix(run: Run) -> str:
    (result,) = run["results"]
    figures = {
        "prefill_ms": ("Prefill", 1, "{:,.0f} ms"),
        "decode_ms": ("Decoding, a step", 1, "{:.1f} ms"),
        "total_ms": ("Total", 1e3, "{:.2f} s"),
        "cache_bytes": ("Cache", 1e9, "{:.2f} GB"),
    }
    rows = []
    for key, (name, unit, style) in figures.items():
        plain, ours = result["plain"][key], result["ours"][key]
        rows.append([name, style.format(plain / unit), style.format(ours / unit), f"{plain / ours:.1f}"])
    return section(
        run,
        table(["", "`generate`", "`shared_prefix_generate`", "Ratio"], rows),
        f"The two sides' first logits differ by {result['first_scores_difference']:.1%}, and all tokens agree in "
        f"{result['rows_that_agree']} of {result['rows']} rows.",
    )
