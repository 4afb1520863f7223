"""A model's first forward and backward pass in a new process, on an empty Triton cache and then on the one it left."""

import multiprocessing
import os
import tempfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor

import torch

from benchmarks.case import Case
from benchmarks.measure import DEVICE, clock_ms
from benchmarks.runner import Runner, Suite
from fla_layers import FLAConfig, FLAForCausalLM
from fla_layers.cli.presets import PRESETS

CASES = [Case(preset, "first step", settings={"batch": [8, 2048]}) for preset in ("340M", "340M-delta")]


def _first_step_ms(case: Case, cache: str) -> float:
    def step() -> None:
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = model(tokens, labels=tokens, return_logits=False).loss
        loss.backward()

    os.environ["TRITON_CACHE_DIR"] = cache
    with torch.device(DEVICE):
        model = FLAForCausalLM(FLAConfig(**PRESETS[case.name].config)).train()
        tokens = torch.randint(model.config.vocab_size, case.settings["batch"])
    return clock_ms(step)


def measure(runner: Runner, cases: Sequence[Case]) -> None:
    for case in cases:
        with runner.case(case) as result, tempfile.TemporaryDirectory() as cache:
            for key in ("wall_ms", "cached_ms"):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    result[key] = process.submit(_first_step_ms, case, cache).result()


SUITES = {"cold-step": Suite(CASES, measure)}
