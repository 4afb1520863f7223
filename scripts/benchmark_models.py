"""Times our 340M language model beside fla's, with the same weights: a training step, and generation."""

import argparse
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
from transformers import AutoModelForCausalLM

from fla_layers import FLAConfig
from fla_layers.cli.presets import PRESETS
from scripts.benchmark_cases.generation import SHORT, measure_generation
from scripts.benchmark_cases.measure import exit_if_failed
from scripts.benchmark_cases.models import twin_models
from scripts.benchmark_cases.report import add_json_flag, describe_machine, write_json
from scripts.benchmark_cases.training import MODES, measure_training
from scripts.benchmark_cases.tuning import PeerTuning, add_winners_flag
from scripts.benchmark_report.sections import SECTIONS

DEVICE, DTYPE = "cuda", torch.bfloat16
BATCH = (8, 2048)
GENERATING = ("340M", "340M-hybrid")


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add, suites = parser.add_argument, ["generation", "training"]
    add("--suite", nargs="+", choices=suites, default=suites, help="default: both")
    add("--modes", nargs="+", choices=MODES, default=list(MODES), help="of training (default: all)")
    add("--models", nargs="+", choices=GENERATING, default=GENERATING, help="for generation (default: both)")
    add("--batches", nargs="+", type=int, default=[1, 64], metavar="ROWS", help="for generation (default: 1 64)")
    add("--new-tokens", type=int, default=256, metavar="N", help="default: 256")
    add("--layers", type=int, metavar="N", help="a shallower model, which compiles the same kernels sooner")
    add_winners_flag(parser)
    add_json_flag(parser)
    arguments = parser.parse_args(argv)
    if min(arguments.batches) < 1 or arguments.new_tokens < SHORT or (arguments.layers or 1) < 1:
        parser.error(f"--batches and --layers must be at least 1, and --new-tokens at least {SHORT}")
    if DEVICE == "cuda" and not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA device")
    if find_spec("fla") is None:
        parser.error("this benchmark compares with fla, which is not installed")
    return arguments


def measure(arguments: argparse.Namespace, tuning: PeerTuning, results: list[dict[str, Any]]) -> Iterator[None]:
    depth = {"num_hidden_layers": arguments.layers} if arguments.layers else {}
    twins = twin_models(PRESETS["340M"].config | depth, DTYPE, DEVICE)
    for preset in arguments.models if "generation" in arguments.suite else ():
        models = twins
        if preset != "340M":  # fla's hybrids need the flash-attn package
            with torch.device(DEVICE):
                config = FLAConfig(**PRESETS[preset].config | depth)
                models = {"ours": AutoModelForCausalLM.from_config(config, dtype=DTYPE)}
        yield from measure_generation(preset, models, arguments.batches, arguments.new_tokens, tuning, results)
    if "training" in arguments.suite:
        tokens = torch.randint(twins["ours"].config.vocab_size, BATCH, device=DEVICE)
        yield from measure_training(twins, tokens, arguments.modes, tuning, results)


def main(argv: list[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    run = describe_machine(DEVICE == "cuda", "transformers", "fla-core")
    run |= {"layers": arguments.layers or PRESETS["340M"].config["num_hidden_layers"], "results": []}
    for _ in measure(arguments, PeerTuning(run["device"], arguments.winners), run["results"]):
        write_json(arguments.json, run)
    for suite in arguments.suite:
        print(SECTIONS[suite](run | {"results": [each for each in run["results"] if each["suite"] == suite]}))
    exit_if_failed(run["results"])


if __name__ == "__main__":
    main()
