"""The tables on whole models. Each function returns the paragraphs of one run."""

from statistics import fmean
from typing import Any

from benchmarks.report.cells import Result, Run, grouped, measured, optional, table


def training(run: Run) -> list[str]:
    results = measured(run)
    rows = [
        [
            result["case"].replace("ours", "Ours"),
            f"{result['wall_ms']:.1f}" + " (one step)" * (result["rounds"] == 1),
            optional(result, "kernel_ms", ".1f"),
            f"{result['wall_ms'] / result['kernel_ms']:.2f}" if "kernel_ms" in result else "",
            f"{result['peak_mib']:,.0f}",
        ]
        for result in sorted(results, key=lambda result: result["side"] != "ours")
    ]
    header = ["Side, mode, loss", "Wall time, ms", "Kernel time, ms", "Wall over kernel time", "Peak MiB"]
    return [table(header, rows), _fastest_of_each([result for result in results if "kernel_ms" in result])]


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


def train_command(run: Run) -> list[str]:
    rows = [[f"`{x['case']}`", f"{x['tokens_per_second']:,.0f}", f"{x['peak_mib']:,.0f}"] for x in measured(run)]
    return [table(["Flags", "Tokens/s", "Peak MiB"], rows)]


def cold_step(run: Run) -> list[str]:
    rows = [[f"`{x['case']}`", *(f"{x[key] / 1e3:.1f}" for key in ("wall_ms", "cached_ms"))] for x in measured(run)]
    return [table(["First step, in seconds", "Empty Triton cache", "Full cache"], rows)]


def generation(run: Run) -> list[str]:
    columns = {("ours", True): "Ours", ("ours", False): "Ours without a graph", ("fla", False): "fla"}
    rows = []
    for (model, batch), results in grouped(measured(run), lambda result: (result["model"], result["batch"])).items():
        ways = {columns[result["side"], result["cuda_graph"]]: result for result in results}
        ms = {name: result["ms_per_token"] for name, result in ways.items()}
        others = ("Ours without a graph", "fla")
        ratios = [f"{ms[other] / ms['Ours']:.1f}" if {other, "Ours"} <= ms.keys() else "" for other in others]
        cells = [f"{ms[name]:.2f} ({ways[name]['new_tokens']})" if name in ms else "" for name in columns.values()]
        calls = optional(ways.get("Ours without a graph", {}), "python_calls", ",.0f")
        rows.append([f"`{model}`", str(batch), *cells, *ratios, calls])
    derived = ["Speed-up from the graph", "Speed-up over fla", "Python calls a step, without a graph"]
    return [table(["Model, in ms a token", "Batch", *columns.values(), *derived], rows)]


def parity(run: Run) -> list[str]:
    (result,) = measured(run)
    pairs = result["pairs"]
    losses = {side: [pair[side]["held_out"] for pair in pairs] for side in ("ours", "fla")}
    ours, fla = (f"{fmean(each):.4f} ({', '.join(f'{loss:.4f}' for loss in each)})" for each in losses.values())
    before = max(abs(pair["ours"]["held_out_before"] / pair["fla"]["held_out_before"] - 1) for pair in pairs)
    return [
        f"After {result['steps']} steps, the mean loss on {result['held_out_tokens']:,} held-out bytes is {ours} "
        f"nats a byte for ours and {fla} for fla's: **{fmean(losses['ours']) / fmean(losses['fla']) - 1:+.2%}**. "
        f"Before training, they differ by at most {before:.3%}."
    ]


def context_parallel(run: Run) -> list[str]:
    rows = [
        [f"`{result['case']}`", *(f"{result[side]['kernel_ms']:.0f}" for side in ("plain", "ours"))]
        for result in measured(run)
    ]
    return [table(["Kernel time, ms", "Plain", "As a group of one rank"], rows)]


def _plain_over_ours(result: Result, key: str, style: str = "{:,.0f}", unit: float = 1) -> str:
    cell = " / ".join(style.format(result[side][key] / unit) for side in ("plain", "ours") if side in result)
    if "plain" not in result:
        return cell
    ratio = result["plain"][key] / result["ours"][key]
    return f"{cell} = {ratio:.{1 if ratio >= 1 else 2}f}"


def shared_prefix(run: Run) -> list[str]:
    (result,) = measured(run)
    figures = {
        "Prefill, ms": ("prefill_ms", "{:,.0f}", 1),
        "Decoding, ms a step": ("decode_ms", "{:.1f}", 1),
        "Total, s": ("total_ms", "{:.2f}", 1e3),
        "Cache, GB": ("cache_bytes", "{:.2f}", 1e9),
    }
    blocks = [table(list(figures), [[_plain_over_ours(result, *figure) for figure in figures.values()]])]
    if "plain" in result:
        blocks.append(
            f"The two sides' first logits differ by {result['first_scores_difference']:.1%}, and all tokens agree in "
            f"{result['rows_that_agree']} of {result['rows']} rows."
        )
    return blocks


def logprobs(run: Run) -> list[str]:
    rows = [
        [
            f"`{result['model']}`",
            f"{result['shared']:,} + {result['own']:,}",
            *(_plain_over_ours(result, key) for key in ("kernel_ms", "wall_ms", "peak_mib")),
            optional(result, "difference", ".1%"),
        ]
        for result in sorted(measured(run), key=lambda result: -result["shared"])
    ]
    header = ["Model", "Shared + own tokens", "Kernel time, ms", "Wall time, ms", "Peak MiB", "Gradients differ by"]
    return [table(header, rows)]


def hybrid_prefixes(run: Run) -> list[str]:
    figures: dict[str, list[tuple[Any, ...]]] = {
        "generate": [
            ("in all, ms", "total_ms"),
            ("prefill, ms", "prefill_ms"),
            ("decoding, ms a step", "decode_ms", "{:.2f}"),
            ("keys and values, GB", "key_value_bytes", "{:.2f}", 1e9),
            ("those and the states, GB", "cache_bytes", "{:.2f}", 1e9),
        ],
        "forward + backward": [("ms", "wall_ms"), ("peak MiB", "peak_mib")],
        "new turn": [("ms to the first token", "first_token_ms")],
    }
    rows = []
    for result in measured(run):
        work = f"{result['case']}, {result['work']}"
        if result.get("micro_batch", result.get("rows")) != result.get("rows"):
            work += f" (plain: {result['micro_batch']} rows at a time)"
        rows += [[f"{work}: {name}", _plain_over_ours(result, *figure)] for name, *figure in figures[result["work"]]]
    return [table(["Work", "Plain / shared = ratio"], rows)]


def trainers(run: Run) -> list[str]:
    rows = []
    for result in measured(run):
        sides = result | ({"plain": result["peer"]} if "peer" in result else {})
        figures = [
            _plain_over_ours(sides, key) if result["ours"].get(key) else "" for key in ("ms", "sampling_ms", "peak_mib")
        ]
        rows.append([result["case"], str(result["prompts"]), *figures])
    return [table(["Trainer", "Prompts a step", "Step, ms", "Of that sampling, ms", "Peak MiB"], rows)]
