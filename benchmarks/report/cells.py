"""The pieces that all sections are made of."""

import re
import textwrap
from collections.abc import Callable, Iterable, Sequence
from statistics import geometric_mean
from typing import Any

Run = dict[str, Any]  # the device, versions and results of one suite
Result = dict[str, Any]

PACKAGE_NAMES = {"triton": "Triton", "fla-core": "fla", "flashinfer-python": "FlashInfer", "liger-kernel": "Liger"}


def measured(run: Run) -> list[Result]:
    return [result for result in run["results"] if "failed" not in result]


def grouped(results: Iterable[Result], key: Callable[[Result], Any]) -> dict[Any, list[Result]]:
    groups: dict[Any, list[Result]] = {}
    for result in results:
        groups.setdefault(key(result), []).append(result)
    return groups


def speed_up(result: Result, key: str = "ms") -> float:
    return result["peer"][key] / result["ours"][key]


def share_of_floor(result: Result, side: str = "ours") -> float:
    return result["floor_ms"] / result[side]["ms"]


def case_name(result: Result) -> str:
    """With commas in its shape."""
    return re.sub(r"(?<=\d)x(?=\d)", ", ", result["case"])


def milliseconds(ms: float) -> str:
    return f"{ms:,.1f}" if ms >= 100 else f"{ms:.3f}" if ms >= 0.1 else f"{ms:.4f}"


def both(result: Result, key: str, style: str) -> str:
    """Ours / the peer's, as far as they were measured."""
    return " / ".join(format(result[side][key], style) for side in ("ours", "peer") if key in result.get(side, {}))


def optional(result: Result, key: str, style: str) -> str:
    return format(result[key], style) if key in result else ""


def spread(ratios: Sequence[float]) -> str:
    return f"**{geometric_mean(ratios):.2f}** ({min(ratios):.2f} to {max(ratios):.2f})"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Without the columns that are empty in every row."""
    lines = [[*row, *[""] * (len(header) - len(row))] for row in (header, *rows)]
    columns = [column for column in zip(*lines, strict=True) if any(column[1:])]
    if not columns:
        return ""
    first, *rest = (f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))
    return "\n".join([first, "|---" * len(columns) + "|", *rest])


def paragraphs(*blocks: str) -> str:
    return "\n\n".join(
        block if block[0] in "|!" else textwrap.fill(block, 120, break_on_hyphens=False, break_long_words=False)
        for block in blocks
        if block
    )


def failures(run: Run) -> list[str]:
    failed = [result for result in run["results"] if "failed" in result]
    return [f"Failed: {result['case']} {result['work']}: `{result['failed'].replace('`', '')}`" for result in failed]


def machine(run: Run) -> str:
    versions = ", ".join(f"{PACKAGE_NAMES.get(name, name)} {version}" for name, version in run["versions"].items())
    return f"{run['device']} with {versions}"


def ceilings(runs: Iterable[Run]) -> str:
    rates = [run["ceilings"] for run in runs if "ceilings" in run]

    def extent(key: str, unit: float, style: str) -> str:
        ends = (format(end(each[key] for each in rates) / unit, style) for end in (min, max))
        return " to ".join(dict.fromkeys(ends))

    if not rates:
        return ""
    copy, matmul = extent("bytes_per_second", 1e12, ".2f"), extent("operations_per_second", 1e12, ".0f")
    return f"A copy reached {copy} TB/s, and a bfloat16 matmul {matmul} TFLOP/s."


def tuning(runs: dict[str, Run]) -> str:
    phrases = {
        "replayed": "replayed winners recorded on an {}",
        "borrowed": "chose among other cases' winners from an {}",
        "afresh": "was tuned afresh",
    }
    suites: dict[str, dict[str, None]] = {}
    for suite, run in runs.items():
        for result in run["results"]:
            for source, card in result.get("tuning", {}).items():
                suites.setdefault(phrases[source].format(card), {})[f"`{suite}`"] = None
    said = [f"{phrase} in {', '.join(names)}" for phrase, names in suites.items()]
    return f"fla {'; it '.join(said)}." if said else ""
