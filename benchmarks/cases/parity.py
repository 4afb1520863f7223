"""Trains our language model and fla's from the same weights on the same batches, and compares held-out loss.

Training amplifies rounding, so one pair of runs can differ by chance. The check is on the mean over several.
"""

import argparse
import hashlib
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from transformers import get_cosine_schedule_with_warmup

from benchmarks.case import Case
from benchmarks.cases.models import DTYPE, twin_models
from benchmarks.cases.training import TUNING_NAME
from benchmarks.measure import DEVICE
from benchmarks.runner import Runner, Suite
from fla_layers.cli.console import CommandError, with_progress
from fla_layers.cli.data.corpus import Corpus, add_data_flags, open_corpus

CHANGES = {"vocab_size": 256, "num_hidden_layers": 4}  # to the 340M preset
STEPS, SEEDS = 600, 3
BATCH = (8, 2048)
HELD_OUT_BATCHES = 16
LEARNING_RATE = 3e-4
LIMIT = 0.01


def read_batches(corpus: Corpus, count: int) -> Tensor:
    """[count, *BATCH]: the start of the text as bytes, cut into rows that do not overlap, in a fixed random order."""
    needed, text = count * BATCH[0] * BATCH[1], bytearray()
    for piece in corpus.read("Reading").pieces:
        text += piece.text.encode() + b"\n" * piece.ends_document
        if len(text) >= needed:
            rows = torch.frombuffer(text, dtype=torch.uint8, count=needed).view(-1, BATCH[1])
            return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))].view(count, *BATCH)
    raise CommandError(f"--data holds {len(text):,} bytes of text, expected at least {needed:,}")


def loss_on(model: Any, batch: Tensor) -> Tensor:
    with torch.autocast(DEVICE, DTYPE):
        return model(batch, labels=batch, use_cache=False).loss


@torch.no_grad()
def held_out_loss(model: Any, batches: Tensor) -> float:
    return torch.stack([loss_on(model, batch).float() for batch in batches]).mean().item()


def train(model: Any, batches: Tensor, held_out: Tensor, name: str) -> dict[str, Any]:
    """float32 weights under autocast, as in the train command."""
    before = held_out_loss(model.train(), held_out)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, betas=(0.9, 0.95), fused=True)
    schedule = get_cosine_schedule_with_warmup(optimizer, len(batches) // 10, len(batches))
    for batch in with_progress(batches.unbind(), f"Training {name}", "step"):
        loss_on(model, batch).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return {"held_out_before": before, "held_out": held_out_loss(model, held_out)}


def measure(runner: Runner, cases: Sequence[Case]) -> None:
    parser = argparse.ArgumentParser("--data")
    add_data_flags(parser, required=True)
    batches = read_batches(open_corpus(parser.parse_args(["--data", *runner.data])), HELD_OUT_BATCHES + STEPS)
    held_out, training = batches.to(DEVICE).long().split([HELD_OUT_BATCHES, STEPS])
    with runner.case(cases[0]) as result:
        result["batches_sha256"] = hashlib.sha256(batches.numpy().tobytes()).hexdigest()
        result |= {"steps": STEPS, "held_out_tokens": held_out.numel(), "pairs": []}
        for seed in range(SEEDS):
            models = twin_models(torch.float32, seed, **CHANGES).items()
            pair = {side: train(model, training, held_out, f"{side}, seed {seed}") for side, model in models}
            result["pairs"].append(pair)
            runner.save()
        ours, fla = (fmean(pair[side]["held_out"] for pair in result["pairs"]) for side in ("ours", "fla"))
        if not abs(ours / fla - 1) <= LIMIT:
            raise ValueError(f"the mean held-out loss is {ours:.4f}, expected within {LIMIT:.0%} of fla's {fla:.4f}")


_SETTINGS = {"config": CHANGES, "batch": BATCH, "learning_rate": LEARNING_RATE}
CASE = Case("parity", "train", settings=_SETTINGS, needs_peer=True, tuned_like=(TUNING_NAME,))
SUITES = {"parity": Suite([CASE], measure, peer_module="fla")}
