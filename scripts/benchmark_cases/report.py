"""A run as a Markdown table, and the flag that saves it as JSON."""

import argparse
from pathlib import Path
from typing import Any

HEADER = ["Case", "Work", "Ours, ms", "Peer, ms", "Speed-up", "Floor, ms", "Eager, ms", "Peak MiB", "First call, s"]


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", type=_file_to_write, metavar="FILE", help="also write the results here")


def _file_to_write(name: str) -> Path:
    path = Path(name)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"cannot write {path}: expected a file in a folder that exists")
    return path


def format_table(run: dict[str, Any]) -> str:
    title = ", ".join([run["device"], *(f"{package} {version}" for package, version in run["versions"].items())])
    if ceilings := run["ceilings"]:
        title += f"; copy {ceilings['bytes_per_second'] / 1e12:.2f} TB/s"
        title += f", bfloat16 matmul {ceilings['operations_per_second'] / 1e12:.0f} TFLOP/s"
    rows = [HEADER, ["---"] * len(HEADER), *map(_row, run["results"])]
    return "\n".join([title, "", *(f"| {' | '.join(row)} |" for row in rows)])


def _row(result: dict[str, Any]) -> list[str]:
    ours, peer = result["ours"], result.get("peer", {})

    def both(key: str, style: str) -> str:
        return " / ".join(format(side[key], style) for side in (ours, peer) if key in side)

    return [
        result["case"],
        result["work"],
        _time(ours["ms"]),
        f"{peer['name']} {_time(peer['ms'])}" if peer else "",
        f"{peer['ms'] / ours['ms']:.2f}" if peer else "",
        _time(result["floor_ms"]) if "floor_ms" in result else "",
        both("eager_ms", ".2f"),
        both("peak_mib", ".0f"),
        f"{result['first_call_s']:.1f}",
    ]


def _time(ms: float) -> str:
    return f"{ms:.3f}" if ms >= 0.1 else f"{ms:.4f}"
