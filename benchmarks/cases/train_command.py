"""`fla-layers train` as a user runs it, with its data and its optimizer."""

import gc
import json
import statistics
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch

from benchmarks.case import Case
from benchmarks.measure import peak_mib
from benchmarks.runner import Runner, Suite
from fla_layers.cli.main import main
from fla_layers.cli.output_folder import LOG_NAME

CASES = [
    Case(f"--model {preset}{flags}", "step", settings={"steps": 100})
    for preset in ("340M", "340M-delta")
    for flags in ("", " --no-cuda-graph", " --optimizer muon")
]
INTERVALS = 10


def _train(case: Case, folder: str) -> None:
    steps = case.settings["steps"]
    flags = f"{case.name} --max-steps {steps} --logging-steps {max(steps // INTERVALS, 1)}".split()
    if status := main(["train", "--output-dir", folder, *flags]):
        raise RuntimeError(f"train ended with status {status}, expected 0")


def measure(runner: Runner, cases: Sequence[Case]) -> None:
    for case in cases:
        gc.collect()
        torch.cuda.empty_cache()
        with runner.case(case) as result, tempfile.TemporaryDirectory() as folder:
            result["peak_mib"] = peak_mib(partial(_train, case, folder))
            history = json.loads(Path(folder, LOG_NAME).read_bytes())["history"]
            # The median leaves out the steps that compile a kernel or capture a graph.
            result["tokens_per_second"] = statistics.median(x["tokens_per_second"] for x in history if "loss" in x)


SUITES = {"train-command": Suite(CASES, measure)}
