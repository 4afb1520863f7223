"""Teach a small model by GRPO to write out, in order, the digits hidden in a line of letters.

It starts from random weights and never sees an answer, only a reward. The trainer is TRL's, except that sampling and
learning compute a prompt once for all its completions. It needs `pip install 'fla-layers[trl]'`, and no download.
"""

import argparse
import random
import sys
import time
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
from datasets import Dataset
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast, PrinterCallback, TrainerCallback, set_seed
from trl import GRPOConfig

from fla_layers import FLAConfig, FLAForCausalLM
from fla_layers.cli import flags
from fla_layers.integrations.trl import SharedPrefixGRPOTrainer

DIGITS, LETTERS, END = "0123", "abcd", "."
ALPHABET = DIGITS + LETTERS + "=" + END  # a token's id is its place here
PROMPT_LENGTH, ANSWER_LENGTH = 24, 3

PROMPTS_PER_STEP, GROUP_SIZE = 32, 8
TEST_PROMPTS = 1000
STEPS_PER_REPORT = 20


def new_model() -> FLAForCausalLM:
    config = FLAConfig(
        vocab_size=len(ALPHABET),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_heads=2,
        mixers=["gla", "cascade"],
        use_short_conv=True,
        eos_token_id=ALPHABET.index(END),
    )
    return FLAForCausalLM(config)


def new_tokenizer() -> PreTrainedTokenizerFast:
    characters = Tokenizer(models.BPE({token: index for index, token in enumerate(ALPHABET)}, merges=[]))
    characters.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=characters, eos_token=END, pad_token=END)


def new_problem() -> dict[str, str]:
    """A prompt such as "ab3cda0db2c=", and its answer."""
    line, answer = random.choices(LETTERS, k=PROMPT_LENGTH - 1), random.choices(DIGITS, k=ANSWER_LENGTH)
    for place, digit in zip(sorted(random.sample(range(len(line)), ANSWER_LENGTH)), answer, strict=True):
        line[place] = digit
    return {"prompt": "".join(line) + "=", "answer": "".join(answer)}


def reward(completions: list[str], answer: list[str], **_: Any) -> list[float]:
    """The share of each answer's digits that are in their place. TRL passes the dataset's columns by name."""
    return [sum(map(str.__eq__, *pair)) / ANSWER_LENGTH for pair in zip(completions, answer, strict=True)]


def sample(model: Any, tokenizer: PreTrainedTokenizerFast, prompts: list[str]) -> list[str]:
    inputs = tokenizer(prompts, return_tensors="pt").to(model.device)
    sequences = model.eval().generate(**inputs, do_sample=True, max_new_tokens=ANSWER_LENGTH)
    return tokenizer.batch_decode(sequences[:, PROMPT_LENGTH:], skip_special_tokens=True)


class Progress(TrainerCallback):
    def __init__(self) -> None:
        self._start = time.perf_counter()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if "reward" in logs:
            step, seconds = state.global_step, time.perf_counter() - self._start
            print(f"step {step:4}  mean reward {logs['reward']:.3f}  {seconds:4.0f} s", flush=True)


def train(model: FLAForCausalLM, tokenizer: PreTrainedTokenizerFast, steps: int, seed: int, folder: str) -> None:
    # There is no KL term, as by default: a random model is nothing to stay close to.
    config = GRPOConfig(
        folder,
        seed=seed,
        max_steps=steps,
        per_device_train_batch_size=PROMPTS_PER_STEP * GROUP_SIZE,
        num_generations=GROUP_SIZE,
        max_completion_length=ANSWER_LENGTH,
        learning_rate=6e-4,
        lr_scheduler_type="constant",
        adam_beta2=0.99,
        # The defaults suit a large model on a GPU.
        bf16=False,
        gradient_checkpointing=False,
        pad_to_multiple_of=None,
        dataloader_pin_memory=False,
        logging_steps=STEPS_PER_REPORT,
        save_strategy="no",
        disable_tqdm=True,
    )
    problems = Dataset.from_list([new_problem() for _ in range(steps * PROMPTS_PER_STEP)])
    trainer = SharedPrefixGRPOTrainer(model, reward, config, problems, processing_class=tokenizer)
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(Progress())
    trainer.train()


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--steps", type=flags.count, default=200, help="batches to learn from (default: %(default)s)")
    parser.add_argument("--seed", type=flags.seed, default=0, help="of all that is random (default: %(default)s)")
    options = parser.parse_args(arguments)

    set_seed(options.seed)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model, tokenizer = new_model().to(device), new_tokenizer()
    tests = Dataset.from_list([new_problem() for _ in range(TEST_PROMPTS)]).to_dict()
    prompts, answers = tests["prompt"], tests["answer"]
    before = sample(model, tokenizer, prompts)
    print(f"Training {model.num_parameters():,} parameters on {device}", flush=True)
    with TemporaryDirectory() as folder:
        train(model, tokenizer, options.steps, options.seed, folder)
    after = sample(model, tokenizer, prompts)

    print(f"\nMean reward on {TEST_PROMPTS} fresh prompts (ignoring the prompt earns {1 / len(DIGITS):.2f} at best)")
    print(f"  before  {fmean(reward(before, answers)):.3f}\n  after   {fmean(reward(after, answers)):.3f}\n")
    for prompt, answer, old, new in zip(prompts[:5], answers, before, after, strict=False):
        print(f"{prompt}  answer {answer}  before {old:3}  after {new}")


if __name__ == "__main__":
    main(sys.argv[1:])
