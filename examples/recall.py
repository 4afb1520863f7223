"""Train GLA, the gated delta rule and a hybrid on associative recall, and plot accuracy against the number of pairs.

A record lists pairs of a key and a value, then the keys again in another order, and the model is scored on their
values. The two recurrences have states of the same size. The hybrid's second block is softmax attention.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np
import torch
from matplotlib.figure import Figure
from transformers import AutoModelForCausalLM

from fla_layers.cli import flags
from fla_layers.cli.loading import best_device
from fla_layers.cli.main import main as fla_layers

SYMBOLS = 64  # of keys, and as many other ids for values
UNSCORED = -100
SHAPE: dict[str, Any] = {"vocab_size": 2 * SYMBOLS, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
SHAPE |= {"num_heads": 2, "use_short_conv": True, "tie_word_embeddings": True, "initializer_range": 0.06}
MIXERS: dict[str, list[Any]] = {
    "gla": ["gla"],
    "gated_delta": [{"type": "gated_delta", "head_dim": 16, "expand_v": 2}],
    "hybrid": ["gla", "cascade"],
}
BATCH_SIZE = 16
MOST_RECORDS = 60_000
TEST_RECORDS = 200


def make_record(pairs: int, random: np.random.Generator) -> dict[str, list[int]]:
    listed = np.stack([random.permutation(SYMBOLS)[:pairs], SYMBOLS + random.integers(SYMBOLS, size=pairs)], 1)
    ids = np.concatenate([listed, random.permutation(listed)])
    labels = np.full_like(ids, UNSCORED)
    labels[pairs:, 1] = ids[pairs:, 1]
    return {"input_ids": ids.ravel().tolist(), "labels": labels.ravel().tolist()}


@torch.no_grad()
def accuracy(model: Any, records: list[dict[str, list[int]]]) -> float:
    ids, labels = (torch.tensor([each[name] for each in records], device=model.device) for name in records[0])
    answers, labels = model(ids).logits[:, :-1].argmax(-1), labels[:, 1:]
    return (answers == labels)[labels != UNSCORED].float().mean().item()


def plot(results: dict[str, dict[int, float]], file: Path) -> None:
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    for (name, scores), marker in zip(results.items(), "os^", strict=True):
        axes.plot(list(scores), list(scores.values()), marker=marker, label=name)
    axes.set(xscale="log", xlabel="pairs", ylabel="accuracy", ylim=(0, 1.03))
    axes.set_xticks(list(scores), map(str, scores))
    axes.minorticks_off()
    axes.legend()
    figure.savefig(file, dpi=110)


def main(arguments: list[str]) -> dict[str, dict[int, float]]:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `train`.", allow_abbrev=False)
    parser.add_argument("output", type=flags.path, help="a new folder for the data, the models and the plot")
    parser.add_argument("--pairs", type=flags.count, nargs="+", default=[2, 4, 8, 16, 32], help="to train and test")
    parser.add_argument("--steps", type=flags.count, default=1200, help="for each model (default: %(default)s)")
    options, for_train = parser.parse_known_args(arguments)
    folder, sizes = options.output, sorted(options.pairs)
    if sizes[-1] > SYMBOLS:
        parser.error(f"--pairs goes up to {SYMBOLS}, the number of keys")
    if folder.is_file() or any(folder.glob("*")):
        parser.error(f"{folder} is in use, expected a new or empty folder")

    folder.mkdir(parents=True, exist_ok=True)
    random, data = np.random.default_rng(0), folder / "records.jsonl"
    # Short records are where a model first finds the rule, so each size gets the same number of tokens.
    shares = 1 / np.array(sizes)
    drawn = random.choice(sizes, min(5 * BATCH_SIZE * options.steps, MOST_RECORDS), p=shares / shares.sum())
    data.write_text("".join(json.dumps(make_record(pairs, random)) + "\n" for pairs in drawn))
    tests = {pairs: [make_record(pairs, random) for _ in range(TEST_RECORDS)] for pairs in sizes}

    results = {}
    for name, mixers in MIXERS.items():
        (config := folder / f"{name}.json").write_text(json.dumps(SHAPE | {"mixers": mixers}))
        command = ["train", "--model", config, "--data", data, "--output-dir", folder / name, "--learning-rate", 0.005]
        command += ["--max-steps", options.steps, "--batch-size", BATCH_SIZE, "--sequence-length", 4 * sizes[-1]]
        if status := fla_layers([*map(str, command), *for_train]):
            sys.exit(status)
        model: Any = AutoModelForCausalLM.from_pretrained(folder / name)
        results[name] = {pairs: accuracy(model.to(best_device()), records) for pairs, records in tests.items()}

    plot(results, folder / "recall.png")
    print(f"{'pairs':12}", *(f"{pairs:6}" for pairs in sizes))
    for name, scores in results.items():
        print(f"{name:12}", *(f"{score:6.1%}" for score in scores.values()))
    return results


if __name__ == "__main__":
    main(sys.argv[1:])
