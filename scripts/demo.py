"""Train the tiny preset, hold it against a bigram model, reload it with the Auto classes and let it write.

With no arguments it replaces the model in runs/demo. Otherwise it takes the flags of `fla-layers train`.
"""

import argparse
import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

CHECKOUT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(CHECKOUT))

import numpy as np  # noqa: E402
import torch  # noqa: E402
from transformers import AutoModelForCausalLM, AutoTokenizer  # noqa: E402

from fla_layers.cli.console import CommandError  # noqa: E402
from fla_layers.cli.data.token_file import SEPARATOR, UNSCORED  # noqa: E402
from fla_layers.cli.data.tokenized import write_tokens  # noqa: E402
from fla_layers.cli.data.windows import Windows, training_and_held_out  # noqa: E402
from fla_layers.cli.main import build_parser  # noqa: E402
from fla_layers.cli.main import main as run_command  # noqa: E402
from fla_layers.cli.output_folder import LOG_NAME  # noqa: E402
from fla_layers.cli.training.checkpoints import Checkpoint, Checkpoints  # noqa: E402
from fla_layers.cli.training.plan import corpus_of, data_flags  # noqa: E402

PROMPTS = ["Return the ", "This module provides ", "If the file "]


def main(flags: list[str]) -> int:
    command = ["train", *(flags or ["--output-dir", str(CHECKOUT / "runs" / "demo"), "--overwrite"])]
    if status := run_command(command):
        return status
    folder = build_parser().parse_args(command).output_dir

    model = AutoModelForCausalLM.from_pretrained(folder)
    print_samples(model, folder)
    loss = json.loads((folder / LOG_NAME).read_text(encoding="utf-8"))["held_out_loss"]
    try:
        run = Checkpoint.read(Checkpoints(folder).complete()[-1])
        baseline = baseline_loss(run, model.config.get_text_config().vocab_size)
    except CommandError as error:
        print(f"Cannot count the bigrams: {error}", file=sys.stderr)
        return 1
    print(f"\nHeld-out loss, in nats per token\n  trained model  {loss:.4f}\n  bigram counts  {baseline:.4f}")
    if loss >= baseline:
        print("The trained model did not beat the bigram model.", file=sys.stderr)
        return 1
    return 0


def print_samples(model: Any, folder: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    torch.manual_seed(0)
    for prompt in PROMPTS:  # one by one, since a --tokenizer may pad on the right, or not at all
        input_ids = torch.tensor([tokenizer.encode(prompt, add_special_tokens=False)])
        mask = torch.ones_like(input_ids)
        (output,) = model.generate(
            input_ids, attention_mask=mask, max_new_tokens=240, do_sample=True, temperature=0.6, top_k=10
        )
        print(f"\n--- Sampled from {prompt!r}\n{tokenizer.decode(output, skip_special_tokens=True)}")


def baseline_loss(run: Checkpoint, vocab_size: int) -> float:
    settings, tokenizer = argparse.Namespace(**run.settings), AutoTokenizer.from_pretrained(run.folder)
    length = settings.sequence_length
    with tempfile.TemporaryDirectory() as scratch:
        files = []
        for flag in data_flags(settings):
            then, corpus = replace(run.token_file(flag), path=Path(scratch) / flag), corpus_of(settings, run, flag)
            options: Any = {"vocab_size": vocab_size, "length": length, "packs": then.packs, "limit": then.count}
            if write_tokens(then.path, corpus, tokenizer, **options) != then:
                raise CommandError("the data is not what the model was trained on")
            files.append(then)
        size = vocab_size if any(file.records for file in files) else len(tokenizer)
        return bigram_loss(*training_and_held_out(files, length), size)


def bigram_probabilities(tokens: np.ndarray, previous: np.ndarray, following: np.ndarray, size: int) -> np.ndarray:
    """P(following | previous) for ids below `size`, with Witten-Bell smoothing towards add-one unigram counts."""
    pairs = np.sort(tokens[:-1] * size + tokens[1:])
    asked = previous * size + following
    together = np.searchsorted(pairs, asked, "right") - np.searchsorted(pairs, asked, "left")
    unigram = (np.bincount(tokens, minlength=size) + 1) / (len(tokens) + size)
    # The more different tokens have followed this one, the likelier a new one is.
    followers = np.bincount(np.unique(pairs) // size, minlength=size).clip(min=1)[previous]
    followed = np.bincount(tokens[:-1], minlength=size)[previous]
    return (together + followers * unigram[following]) / (followed + followers)


def bigram_loss(training: Windows, held_out: Windows, vocab_size: int) -> float:
    """Mean loss in nats over the very tokens that a model's held-out loss covers. Holds both parts in memory."""
    counted, scored = (part.file.read(part.start, part.stop + 1) for part in (training, held_out))
    previous, following = scored[:-1], scored[1:]
    if training.file.records:
        counted = counted[:, 0]
    if held_out.file.records:
        is_scored = following[:, 1] != UNSCORED
        previous, following = previous[is_scored, 0], following[is_scored, 1]
    counted, previous, following = (ids - SEPARATOR for ids in (counted, previous, following))
    return -np.log(bigram_probabilities(counted, previous, following, vocab_size + 1)).mean().item()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
