"""The pieces that all sections are made of."""

import re
import textwrap
from collections.abc import Callable, Iterable, Sequence
from statistics import geometric_mean
from typing import Any

Run = dict[str, Any]  # device, versions and the results of one suite
Result = dict[str, Any]

PACKAGE_NAMES = {"triton": "Triton", "fla-core": "fla", "flashinfer-python": "FlashInfer"}


def measured(run: Run) -> list[Result]:
    return [result for result in run["results"] if "failed" not in result]


def grouped(results: Iterable[Result], key: Callable[[Result], Any]) -> dict[Any, list[Result]]:
    groups: dict[Any, list[Result]] = {}
    for result in results:
        groups.setdefault(key(result), []).append(result)
    return groups


def speed_up(result: Result) -> float:
    return result["peer"]["ms"] / result["ours"]["ms"]


def share_of_floor(result: Result, side: str = "ours") -> float:
    return result["floor_ms"] / result[side]["ms"]


def case_name(result: Result) -> str:
    """With commas in its shape, and a dagger if the peer chose among the winners of other cases."""
    return re.sub(r"(?<=\d)x(?=\d)", ", ", result["case"]) + " †" * ("borrowed" in result["tuning"])


def milliseconds(ms: float) -> str:
    return f"{ms:,.1f}" if ms >= 100 else f"{ms:.3f}" if ms >= 0.1 else f"{ms:.4f}"


def both(result: Result, key: str, style: str) -> str:
    return f"{result['ours'][key]:{style}} / {result['peer'][key]:{style}}"


def spread(ratios: Sequence[float]) -> str:
    mean = f"**{geometric_mean(ratios):.2f} times** in geometric mean over {len(ratios)} rows"
    return f"{mean}, from {min(ratios):.2f} to {max(ratios):.2f}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [[*row, *[""] * (len(header) - len(row))] for row in (header, *rows)]
    first, *rest = (f"| {' | '.join(line)} |" for line in lines)
    return "\n".join([first, "|---" * len(header) + "|", *rest])


def section(run: Run, *blocks: str) -> str:
    """`blocks`, then the cases that failed, then where the figures come from."""
    failures = [
        f"Failed: {' '.join(filter(None, [result['case'], result.get('work')]))}: `{result['failed'].replace('`', '')}`"
        for result in run["results"]
        if "failed" in result
    ]
    return "\n\n".join(
        block if block[0] in "|!" else textwrap.fill(block, 120, break_on_hyphens=False, break_long_words=False)
        for block in [*blocks, *failures, _origin(run)]
        if block
    )


def _origin(run: Run) -> str:
    versions = ", ".join(f"{PACKAGE_NAMES.get(name, name)} {version}" for name, version in run["versions"].items())
    text = f"{run['device']}; {versions}."
    if ceilings := run.get("ceilings"):
        text += f" Copy {ceilings['bytes_per_second'] / 1e12:.2f} TB/s,"
        text += f" matmul {ceilings['operations_per_second'] / 1e12:.0f} TFLOP/s."
    tuning = {source: card for result in run["results"] for source, card in result.get("tuning", {}).items()}
    phrases = {
        "afresh": "was tuned afresh",
        "replayed": "replayed winners recorded on an {}",
        "borrowed": "chose among other cases' winners from an {} (†)",
    }
    if said := [phrase.format(tuning[source]) for source, phrase in phrases.items() if source in tuning]:
        text += f" fla {', or '.join(said)}."
    return f"*{text}*"
