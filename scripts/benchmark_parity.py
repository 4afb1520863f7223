"""Trains our language model and fla's from the same weights on the same batches, and compares held-out loss.

Training amplifies rounding, so one pair of runs can differ by chance. The check is on the mean over several.
"""

import argparse
import hashlib
import sys
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
from torch import Tensor
from transformers import get_cosine_schedule_with_warmup

from fla_layers.cli.console import CommandError, with_progress
from fla_layers.cli.data.corpus import Corpus, add_data_flags, open_corpus
from fla_layers.cli.presets import PRESETS
from scripts.benchmark_cases.models import twin_models
from scripts.benchmark_cases.report import add_json_flag, describe_machine, write_json
from scripts.benchmark_cases.training import TUNING_NAME
from scripts.benchmark_cases.tuning import PeerTuning, add_winners_flag
from scripts.benchmark_report.sections import SECTIONS

DEVICE, DTYPE = "cuda", torch.bfloat16
CONFIG = PRESETS["340M"].config | {"vocab_size": 256, "num_hidden_layers": 4}
BATCH = (8, 2048)
HELD_OUT_BATCHES = 16
LEARNING_RATE = 3e-4
LIMIT = 0.01


def read_batches(corpus: Corpus, count: int) -> Tensor:
    """[count, *BATCH]: the start of the text as bytes, cut into rows that do not overlap, in a fixed random order."""
    needed, text = count * BATCH[0] * BATCH[1], bytearray()
    for piece in corpus.pieces("Reading"):
        text += piece.text.encode() + b"\n" * piece.ends_document
        if len(text) >= needed:
            rows = torch.frombuffer(text, dtype=torch.uint8, count=needed).view(-1, BATCH[1])
            return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))].view(count, *BATCH)
    raise CommandError(f"--data holds {len(text):,} bytes of text, expected at least {needed:,}")


def loss_on(model: Any, batch: Tensor) -> Tensor:
    with torch.autocast(batch.device.type, DTYPE):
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


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_flags(parser, required=True)
    parser.add_argument("--steps", type=int, default=600, metavar="N", help="default: 600")
    parser.add_argument("--seeds", type=int, default=3, metavar="N", help="sets of initial weights; default: 3")
    add_winners_flag(parser)
    add_json_flag(parser)
    arguments = parser.parse_args(argv)
    if min(arguments.steps, arguments.seeds) < 1:
        parser.error("--steps and --seeds must be at least 1")
    try:
        batches = read_batches(open_corpus(arguments), HELD_OUT_BATCHES + arguments.steps)
    except (CommandError, OSError) as error:
        parser.error(str(error))
    if (DEVICE == "cuda" and not torch.cuda.is_available()) or find_spec("fla") is None:
        parser.error("this comparison needs a CUDA device and fla")

    run = describe_machine(DEVICE == "cuda", "transformers", "fla-core")
    result = {"suite": "parity", "config": CONFIG, "batch": BATCH, "learning_rate": LEARNING_RATE}
    result["batches_sha256"] = hashlib.sha256(batches.numpy().tobytes()).hexdigest()
    held_out, training = batches.to(DEVICE).long().split([HELD_OUT_BATCHES, arguments.steps])
    result |= {"steps": len(training), "held_out_tokens": held_out.numel()}
    pairs = []
    with PeerTuning(run["device"], arguments.winners, record=False).case("parity", [TUNING_NAME]):
        for seed in range(arguments.seeds):
            models = twin_models(CONFIG, torch.float32, DEVICE, seed).items()
            pairs.append({side: train(model, training, held_out, f"{side}, seed {seed}") for side, model in models})
    run["results"] = [result | {"pairs": pairs}]
    write_json(arguments.json, run)
    print(SECTIONS["parity"](run))
    ours, fla = (fmean(pair[side]["held_out"] for pair in pairs) for side in ("ours", "fla"))
    if not abs(ours / fla - 1) <= LIMIT:
        raise SystemExit(f"the mean held-out losses differ by more than {LIMIT:.0%}")


if __name__ == "__main__":
    main()
