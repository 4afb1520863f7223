"""Times the sparse ops, forward plus backward, beside dense causal attention. docs/benchmarks.md has the shapes."""

import argparse
import json
import statistics
import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch

from scripts.benchmark_cases.measure import clock_ms
from scripts.benchmark_cases.report import add_json_flag
from scripts.benchmark_cases.sparse import DENSE, STEPS


def measure(name: str, tokens: int) -> dict[str, Any]:
    """The peak includes the inputs and the output's gradient."""
    torch.manual_seed(0)
    torch.cuda.empty_cache()
    step = STEPS[name](tokens)
    if not all(x.isfinite().all() for x in step()):
        raise SystemExit(f"{name} gave results that are not finite at {tokens} tokens")
    torch.cuda.reset_peak_memory_stats()
    ms = statistics.median(clock_ms(step) for _ in range(3))
    return {"name": name, "tokens": tokens, "ms": ms, "peak_gib": torch.cuda.max_memory_allocated() / 2**30}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[16384, 65536, 131072], metavar="N")
    add_json_flag(parser)
    arguments = parser.parse_args(argv)
    if min(arguments.tokens) < 128:
        parser.error("--tokens must be at least 128, one block")
    if not torch.cuda.is_available():
        parser.error("needs a CUDA device")

    run: dict[str, Any] = {"device": torch.cuda.get_device_name(), "torch": torch.__version__, "results": []}
    print(f"{run['device']}, torch {run['torch']}\n\n| Step | Tokens | ms | Speed-up | Peak GiB |\n{'| --- ' * 5}|")
    for tokens in arguments.tokens:
        results = {}
        for name in STEPS:
            result = results[name] = measure(name, tokens)
            speed_up = results[DENSE]["ms"] / result["ms"]
            print(f"| {name} | {tokens} | {result['ms']:.1f} | {speed_up:.1f} | {result['peak_gib']:.1f} |", flush=True)
        run["results"] += results.values()
        if arguments.json:
            arguments.json.write_text(json.dumps(run, indent=1) + "\n")


if __name__ == "__main__":
    main()
