"""Reads saved runs, and prints one or compares two."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path

from benchmarks.report import delta_tables, model_tables, op_tables, patch_tables
from benchmarks.report.cells import Run, ceilings, failures, machine, measured, paragraphs, table, tuning

TABLES: dict[str, Callable[[Run], list[str]]] = {
    "delta-accuracy": delta_tables.accuracy,
    "sparse": op_tables.sparse,
    "training": model_tables.training,
    "train-command": model_tables.train_command,
    "cold-step": model_tables.cold_step,
    "generation": model_tables.generation,
    "context-parallel": model_tables.context_parallel,
    "patch": patch_tables.patch,
    "parity": model_tables.parity,
    "llama-1b": model_tables.shared_prefix,
    "smollm2": model_tables.shared_prefix,
    "logprobs": model_tables.logprobs,
    "trl": model_tables.trainers,
    "trl-cpu": model_tables.trainers,
    "hybrid-prefixes": model_tables.hybrid_prefixes,
}
# The keys under which the suites keep each kind of time.
TIMES = {"Device": ("ms", "kernel_ms"), "Eager or wall": ("eager_ms", "wall_ms", "ms_per_token", "total_ms")}


def read_runs(file: Path, only: Sequence[str] = ()) -> dict[str, Run]:
    """By suite."""
    try:
        runs = json.loads(file.read_text(encoding="utf-8"))
        for suite, run in runs.items():
            describe(suite, run)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{file} is not what --json writes: {type(error).__name__}: {error}") from error
    if missing := [suite for suite in only if suite not in runs]:
        raise ValueError(f"{file} holds no run of {', '.join(missing)}")
    return {suite: runs[suite] for suite in only or runs}


def describe(suite: str, run: Run) -> str:
    tables = TABLES.get(suite, op_tables.every_figure)(run) if measured(run) else []
    head = " ".join(filter(None, [f"{machine(run)}.", ceilings([run]), tuning({suite: run})]))
    return paragraphs(f"## {suite}", head, *tables, *failures(run)) + "\n"


def comparison(old: dict[str, Run], new: dict[str, Run]) -> str:
    """Our times in ms, case by case. Where a case was timed beside several peers, its last time counts."""
    before, after = _our_times(old), _our_times(new)
    rows, device_ratios = [], {}
    for case in before | after:
        cells = []
        for kind in TIMES:
            a, b = (times.get(case, {}).get(kind) for times in (before, after))
            cells += [f"{a:.4f}" if a else "", f"{b:.4f}" if b else "", f"{b / a - 1:+.1%}" if a and b else ""]
            if a and b and kind == "Device":
                device_ratios[case] = b / a
        rows.append([case, *cells])
    header = ["Case", *(name for kind in TIMES for name in (f"{kind}, old ms", "New", "Change"))]
    blocks = [f"Old: {_devices(old)}. New: {_devices(new)}.", table(header, rows)]
    if device_ratios:
        worst = max(device_ratios, key=device_ratios.__getitem__)
        blocks.append(f"The worst of {len(device_ratios)} device times is {worst}, at {device_ratios[worst] - 1:+.1%}.")
    if lone := before.keys() ^ after.keys():
        blocks.append(f"Cases with times in only one of the runs: {len(lone)}.")
    return paragraphs(*blocks, *(line for runs in (old, new) for run in runs.values() for line in failures(run)))


def _devices(runs: dict[str, Run]) -> str:
    return ", ".join(dict.fromkeys(run["device"] for run in runs.values()))


def _our_times(runs: dict[str, Run]) -> dict[str, dict[str, float]]:
    return {
        f"{suite}, {result['case']}: {result['work']}": {
            kind: ms for kind, keys in TIMES.items() for key in keys if (ms := result.get("ours", result).get(key))
        }
        for suite, run in runs.items()
        for result in measured(run)
        if result.get("side", "ours") == "ours"
    }
