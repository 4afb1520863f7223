"""Measures on one GPU what context parallelism adds to a rank's own work. It measures no exchange between cards."""

import argparse
import statistics
import sys
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
import torch.distributed as dist

from fla_layers import FLAConfig, FLAForCausalLM
from fla_layers.cli.presets import PRESETS
from scripts.benchmark_cases.measure import kernel_ms

TOKENS = 16384


def step(model: FLAForCausalLM, tokens: torch.Tensor, group: dist.ProcessGroup | None) -> None:
    model.zero_grad()
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(tokens[:, :-1], shift_labels=tokens[:, 1:], num_items_in_batch=TOKENS, process_group=group).loss
    loss.backward()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA device")
    dist.init_process_group("nccl", store=dist.HashStore(), world_size=1, rank=0)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}. Kernel time for one row of {TOKENS:,} tokens.\n")
    print("| Model | Plain, ms | As a group of one rank, ms |\n|---|---|---|")
    for name in ("340M", "340M-hybrid"):
        with torch.device("cuda"):
            model = FLAForCausalLM(FLAConfig(**PRESETS[name].config)).train()
            tokens = torch.randint(model.config.vocab_size, (1, TOKENS + 1))
        steps = [partial(step, model, tokens, group) for group in (None, dist.group.WORLD)]
        times = [statistics.median(kernel_ms(run) for _ in range(3)) for run in steps]
        print(f"| {name} | {times[0]:.0f} | {times[1]:.0f} |", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
