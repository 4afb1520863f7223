"""Times shared_prefix_logprobs beside the plain batch on a GPU, forward plus backward, and measures their memory."""

import argparse
import json
import re
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
import transformers
from torch import Tensor
from torch.nn import functional as F
from transformers import AutoModelForCausalLM, LlamaConfig

from fla_layers import FLAConfig, shared_prefix_logprobs
from fla_layers.cli.presets import PRESETS
from scripts.benchmark_cases.measure import clock_ms, difference, kernel_ms, peak_mib
from scripts.benchmark_cases.models import damp_blocks
from scripts.benchmark_cases.report import add_json_flag

MODELS = {
    "gla": FLAConfig(**PRESETS["340M"].config),
    "hybrid": FLAConfig(**PRESETS["340M-hybrid"].config),
    "llama": LlamaConfig(
        **{name: value for name, value in PRESETS["340M"].config.items() if name != "num_heads"},
        num_attention_heads=16,
        max_position_embeddings=8192,
    ),
}
# Rows, the tokens that they share, and those of their own.
BATCHES = {"shared": (16, 4096, 256), "unshared": (16, 0, 4352)}
ROUNDS = 5
AGREEMENT = 0.05  # on an H200, rounding gives up to 0.031, and a prefix that gets no gradient 0.08 or more
FIGURES = {"kernel_ms": "Kernels, ms", "wall_ms": "Wall, ms", "activation_mib": "Activations, MiB"}

Logprobs = Callable[[Any, Tensor], Tensor]


def plain_logprobs(model: Any, input_ids: Tensor) -> Tensor:
    """The logits are made a row at a time, which is as fast as all at once and takes less memory."""
    hidden = model.model(input_ids, use_cache=False).last_hidden_state
    rows = zip(hidden.unbind(), input_ids.roll(-1, 1), strict=True)
    losses = [F.cross_entropy(model.lm_head(row).float(), targets, reduction="none") for row, targets in rows]
    return -torch.stack(losses)[:, :-1]


def make_batch(rows: int, shared: int, own: int, model: Any) -> Tensor:
    """Without padding, so that the plain batch needs no mask."""
    input_ids = torch.randint(model.config.vocab_size, (rows, shared + own))
    input_ids[1:, :shared] = input_ids[0, :shared]
    input_ids[:, shared] = torch.arange(rows)
    return input_ids.to(model.device)


def step(logprobs: Logprobs, model: Any, input_ids: Tensor) -> float:
    """Forward plus backward, in milliseconds on the clock."""
    model.zero_grad()
    return clock_ms(lambda: logprobs(model, input_ids).mean().backward())


def activation_mib(run: Callable[[], float], model: Any) -> float:
    """The peak above the weights. It includes the gradients that exist by then."""
    model.zero_grad()
    return peak_mib(run)


def gradients_by_kind(model: Any) -> list[Tensor]:
    """Each joins one weight's gradients from all blocks. In a single norm, the large kinds would hide the small."""
    kinds = defaultdict(list)
    for name, weight in model.named_parameters():
        kinds[re.sub(r"\d+", "", name), weight.shape].append(weight.grad)
    return [torch.stack(gradients) for gradients in kinds.values()]


def gradient_difference(model: Any, input_ids: Tensor) -> float:
    """The worst among the kinds of weight, for the second half of each row.

    A first token's output is normed from a single product that may be near 0, so rounding can decide its gradient.
    """
    gradients = []
    for logprobs in (shared_prefix_logprobs, plain_logprobs):
        model.zero_grad()
        logprobs(model, input_ids)[:, input_ids.shape[1] // 2 :].mean().backward()
        gradients.append(gradients_by_kind(model))
    return difference(*gradients)


def compare(model: Any, input_ids: Tensor) -> dict[str, Any]:
    runs = {
        "plain": partial(step, plain_logprobs, model, input_ids),
        "ours": partial(step, shared_prefix_logprobs, model, input_ids),
    }
    if not (worst := gradient_difference(model, input_ids)) < AGREEMENT:
        raise SystemExit(f"the gradients differ by {worst:.1e}; not timing them")

    # Taking turns, since the host's speed drifts.
    rounds = [{side: run() for side, run in runs.items()} for _ in range(ROUNDS)]
    result: dict[str, Any] = {"gradient_difference": worst}
    for side, run in runs.items():
        result[side] = {
            "kernel_ms": kernel_ms(run),
            "wall_ms": statistics.median(times[side] for times in rounds),
            "activation_mib": activation_mib(run, model),
        }
    return result


def format_table(run: dict[str, Any]) -> str:
    versions = ", ".join(f"{package} {version}" for package, version in run["versions"].items())
    lines = [
        f"{run['device']}, {versions}. Each cell is plain / ours = ratio.",
        "",
        f"| Model | Batch | {' | '.join(FIGURES.values())} | Gradients differ by |",
        "|---" * (len(FIGURES) + 3) + "|",
    ]
    for case in run["cases"]:
        pairs = [(case["plain"][key], case["ours"][key]) for key in FIGURES]
        cells = " | ".join(f"{plain:,.0f} / {ours:,.0f} = {plain / ours:.2f}" for plain, ours in pairs)
        lines.append(f"| {case['model']} | {case['batch']} | {cells} | {case['gradient_difference']:.1e} |")
    return "\n".join(lines)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS), help="default: all")
    add_json_flag(parser)
    arguments = parser.parse_args(argv)
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA device")

    cases = []
    for name in arguments.models:
        torch.manual_seed(0)
        with torch.device("cuda"):
            model = AutoModelForCausalLM.from_config(MODELS[name], dtype=torch.bfloat16).train()
        damp_blocks(model)
        for batch, shape in BATCHES.items():
            print(f"Timing {name}, {batch}", file=sys.stderr, flush=True)
            cases.append({"model": name, "batch": batch, **compare(model, make_batch(*shape, model))})
    versions = {"torch": torch.__version__, "transformers": transformers.__version__}
    run = {"device": torch.cuda.get_device_name(), "versions": versions, "cases": cases}
    print(format_table(run))
    if arguments.json:
        arguments.json.write_text(json.dumps(run, indent=1) + "\n")


if __name__ == "__main__":
    main()
