"""A run as JSON and as a Markdown table."""

import argparse
import json
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch

HEADER = ["Case", "Work", "Ours, ms", "Peer, ms", "Speed-up", "Floor, ms", "Eager, ms", "Peak MiB", "First call, s"]


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", type=file_to_write, metavar="FILE", help="also write the results here")


def file_to_write(name: str) -> Path:
    path = Path(name)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"cannot write {path}: expected a file in a folder that exists")
    return path


def write_json(file: Path | None, content: object) -> None:
    if file:
        file.write_text(json.dumps(content, indent=1) + "\n")


def describe_machine(on_gpu: bool, *packages: str) -> dict[str, Any]:
    """The head of a run: its device, and the versions of those `packages` that are installed."""
    versions = {}
    for package in ("torch", "triton", *packages):
        try:
            versions[package] = version(package)
        except PackageNotFoundError:
            continue
    device = torch.cuda.get_device_name() if on_gpu else f"CPU, {torch.get_num_threads()} threads"
    return {"device": device, "versions": versions}


def format_table(run: dict[str, Any]) -> str:
    title = ", ".join([run["device"], *(f"{package} {version}" for package, version in run["versions"].items())])
    if ceilings := run["ceilings"]:
        title += f"; copy {ceilings['bytes_per_second'] / 1e12:.2f} TB/s"
        title += f", bfloat16 matmul {ceilings['operations_per_second'] / 1e12:.0f} TFLOP/s"
    rows = [HEADER, ["---"] * len(HEADER), *(_row(result) for result in run["results"] if "failed" not in result)]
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
