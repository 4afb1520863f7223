"""Teach a small model by GRPO to write out, in order, the digits hidden in a line of letters.

It starts from random weights and never sees an answer, only a reward. The completions of a group have one prompt,
which both sampling and learning compute once. There is no KL term: a random model is nothing to stay close to.
"""

import argparse
import sys
import time
from pathlib import Path
from statistics import fmean

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
from torch import Tensor

from fla_layers import FLAConfig, FLAForCausalLM, shared_prefix_generate, shared_prefix_logprobs
from fla_layers.cli import flags

DIGITS, LETTERS = "0123", "abcd"
ALPHABET = DIGITS + LETTERS + "="  # a token's id is its place here
PROMPT_LENGTH, ANSWER_LENGTH = 24, 3

PROMPTS_PER_STEP, GROUP_SIZE = 32, 8
UPDATES_PER_STEP = 2  # the first has a ratio of 1, so the clip acts only on the later ones
CLIP_RANGE = 0.2
LEARNING_RATE = 3e-4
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
    )
    return FLAForCausalLM(config)


def new_problems(count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Random prompts [count, PROMPT_LENGTH] such as "ab3cda0db2c=", and their answers [count, ANSWER_LENGTH]."""
    answers = torch.randint(len(DIGITS), (count, ANSWER_LENGTH))
    letters = len(DIGITS) + torch.randint(len(LETTERS), (count, PROMPT_LENGTH - 1))
    places = torch.rand(letters.shape).topk(ANSWER_LENGTH).indices.sort().values
    prompts = torch.cat([letters.scatter(1, places, answers), torch.full((count, 1), ALPHABET.index("="))], 1)
    return prompts.to(device), answers.to(device)


def reward(completions: Tensor, answers: Tensor) -> Tensor:
    """The share of each completion's tokens that are right."""
    return (completions == answers).float().mean(1)


def sample(model: FLAForCausalLM, prompts: Tensor) -> Tensor:
    """Each prompt followed by a completion."""
    # The samples must come from the distribution that is scored, and generate would keep only 50 tokens by default.
    return shared_prefix_generate(
        model, prompts, do_sample=True, temperature=1.0, top_k=0, top_p=1.0, max_new_tokens=ANSWER_LENGTH
    )


def completion_logprobs(model: FLAForCausalLM, sequences: Tensor) -> Tensor:
    # Column t scores token t + 1. If completions end at an EOS token, also mask the padding here and in the loss.
    return shared_prefix_logprobs(model, sequences)[:, PROMPT_LENGTH - 1 :]


def group_advantages(rewards: Tensor) -> Tensor:
    """How much better each of the rewards [prompts, group] is than its group, in standard deviations."""
    spread = rewards.std(1, keepdim=True) + 1e-4  # a group's rewards may all be equal
    return (rewards - rewards.mean(1, keepdim=True)) / spread


def clipped_loss(logprobs: Tensor, sampling_logprobs: Tensor, advantages: Tensor) -> Tensor:
    """Takes log-probabilities [completions, tokens] and advantages [completions]."""
    ratios = (logprobs - sampling_logprobs).exp()
    clipped_ratios = ratios.clamp(1 - CLIP_RANGE, 1 + CLIP_RANGE)
    return -torch.minimum(ratios * advantages[:, None], clipped_ratios * advantages[:, None]).mean()


def grpo_step(model: FLAForCausalLM, optimizer: torch.optim.Optimizer) -> float:
    """Samples a group for each of some fresh prompts, learns from them, and returns their mean reward."""
    prompts, answers = new_problems(PROMPTS_PER_STEP, model.device)
    sequences = sample(model, prompts.repeat_interleave(GROUP_SIZE, 0))
    rewards = reward(sequences[:, PROMPT_LENGTH:], answers.repeat_interleave(GROUP_SIZE, 0))
    advantages = group_advantages(rewards.view(PROMPTS_PER_STEP, GROUP_SIZE)).flatten()

    for update in range(UPDATES_PER_STEP):
        logprobs = completion_logprobs(model, sequences)
        if update == 0:
            sampling_logprobs = logprobs.detach()  # the weights are still those that sampled
        optimizer.zero_grad()
        clipped_loss(logprobs, sampling_logprobs, advantages).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return rewards.mean().item()


def train(model: FLAForCausalLM, steps: int) -> None:
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE, betas=(0.9, 0.99))
    start, rewards = time.perf_counter(), []
    for step in range(1, steps + 1):
        rewards.append(grpo_step(model, optimizer))
        if step % STEPS_PER_REPORT == 0 or step == steps:
            print(f"step {step:4}  mean reward {fmean(rewards):.3f}  {time.perf_counter() - start:4.0f} s", flush=True)
            rewards.clear()


def text(ids: Tensor) -> str:
    return "".join(ALPHABET[token] for token in ids.tolist())


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--steps", type=flags.count, default=300, help="batches to learn from (default: %(default)s)")
    parser.add_argument("--seed", type=flags.seed, default=0, help="of all that is random (default: %(default)s)")
    options = parser.parse_args(arguments)

    torch.manual_seed(options.seed)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = new_model().to(device)
    prompts, answers = new_problems(TEST_PROMPTS, device)
    before = sample(model, prompts)[:, PROMPT_LENGTH:]
    print(f"Training {model.num_parameters():,} parameters on {device}", flush=True)
    train(model, options.steps)
    after = sample(model, prompts)[:, PROMPT_LENGTH:]

    print(f"\nMean reward on {TEST_PROMPTS} fresh prompts (ignoring the prompt earns {1 / len(DIGITS):.2f} at best)")
    print(f"  before  {reward(before, answers).mean():.3f}\n  after   {reward(after, answers).mean():.3f}\n")
    for prompt, answer, old, new in zip(prompts[:5], answers, before, after, strict=False):
        print(f"{text(prompt)}  answer {text(answer)}  before {text(old)}  after {text(new)}")


if __name__ == "__main__":
    main(sys.argv[1:])
