"""Shared prefixes on a patched hybrid, beside the same patched model without them."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from statistics import median
from typing import Any

import torch
from torch import Tensor

from benchmarks.case import Case
from benchmarks.cases.hybrids import CONTESTANTS, FULL, LINEAR, build
from benchmarks.cases.logprobs import make_batch
from benchmarks.cases.shared_prefix import FirstToken, compare, random_batch
from benchmarks.measure import DEVICE, ROUNDS, alternating_ms, check_agreement, now_ms, peak_mib
from benchmarks.runner import Runner, Suite
from fla_layers import PrefixCache, shared_prefix_generate, shared_prefix_logprobs
from fla_layers.ops.fused import cross_entropy

MODEL = "Qwen3.5-0.8B"
# What differs from the first.
SIZES: dict[str, dict[str, Any]] = {
    MODEL: {},
    "Qwen3.5-9B": {
        "layer_types": [LINEAR, LINEAR, LINEAR, FULL] * 8,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "linear_num_value_heads": 32,
    },
}
AGREEMENT = 0.05  # of logits and log-probabilities in bfloat16
CASES = [
    Case(MODEL, "generate", needs_peer=True, settings={"rows": 64, "shared": 8192, "new_tokens": 128}),
    Case(MODEL, "forward + backward", needs_peer=True, settings={"rows": 16, "shared": 4096, "own": 256}),
    Case(MODEL, "new turn", needs_peer=True, settings={"cached": 32768, "turn": 64, "new_tokens": 16}),
    Case("Qwen3.5-9B", "new turn", needs_peer=True, settings={"cached": 32768, "turn": 64, "new_tokens": 16}),
]


def generation(model: Any, rows: int, shared: int, new_tokens: int) -> dict[str, Any]:
    return compare(random_batch(model.eval(), rows, shared, new_tokens), with_peer=True, rounds=3)


def plain_logprobs(model: Any, input_ids: Tensor, logits_to_keep: int) -> Tensor:
    logits = model(input_ids[:, :-1], use_cache=False, logits_to_keep=logits_to_keep).logits
    return -cross_entropy(logits, input_ids[:, -logits_to_keep:])


def training(model: Any, rows: int, shared: int, own: int) -> dict[str, Any]:
    """Both sides score the completions alone. The plain batch is halved until it fits."""
    input_ids, micro_batch = make_batch(rows, shared, own, model.train()), rows

    def step(logprobs: Callable[..., Tensor], size: int) -> Tensor:
        found = []
        for part in input_ids.split(size):
            found.append(logprobs(model, part, logits_to_keep=own))
            (found[-1].sum() / (rows * own)).backward()
        return torch.cat(found).detach()

    while True:
        try:
            expected = step(plain_logprobs, micro_batch)
            break
        except torch.OutOfMemoryError:
            if not (micro_batch := micro_batch // 2):
                raise
    sides = {"plain": partial(step, plain_logprobs, micro_batch), "ours": partial(step, shared_prefix_logprobs, rows)}
    # Random weights make all log-probabilities nearly equal, which would hide a wrong context.
    actual, expected = (x - x.mean() for x in (sides["ours"](), expected))
    difference = check_agreement([actual], [expected], AGREEMENT)
    result: dict[str, Any] = {"micro_batch": micro_batch, "difference": difference}
    for (side, run), ms in zip(
        sides.items(), alternating_ms(list(sides.values()), prepare=model.zero_grad), strict=True
    ):
        model.zero_grad()
        result[side] = {"wall_ms": ms, "peak_mib": peak_mib(run)}
    model.zero_grad()
    return result


def new_turn(model: Any, cached: int, turn: int, new_tokens: int) -> dict[str, Any]:
    """Each round has another turn after the same prompt and answer, and the first warms up."""
    draw, cache = partial(torch.randint, 1, model.config.vocab_size, device=DEVICE), PrefixCache(2**32)
    prompt = draw((1, cached + 1 - new_tokens))
    past = shared_prefix_generate(
        model.eval(), prompt, torch.ones_like(prompt), prefix_cache=cache, max_new_tokens=new_tokens
    )
    past = past[:, :cached]  # the answer's last token was never read
    sides = {"ours": partial(shared_prefix_generate, model, prefix_cache=cache), "plain": model.generate}
    times, scores = {side: list[float]() for side in sides}, {}
    for _ in range(1 + ROUNDS):
        input_ids = torch.cat([past, draw((1, turn))], 1)
        for side, generate in sides.items():
            first, mask, started = FirstToken(), torch.ones_like(input_ids), now_ms()
            generate(input_ids, attention_mask=mask, max_new_tokens=new_tokens, logits_processor=[first])
            times[side].append(first.time - started)
            scores[side] = first.scores
    if cache.hit_tokens < (1 + ROUNDS) * cached:
        raise ValueError(f"got {cache}, expected the whole past as a hit in each round")
    result = {"difference": check_agreement([scores["ours"]], [scores["plain"]], AGREEMENT), "nbytes": cache.nbytes}
    return result | {side: {"first_token_ms": median(each[1:])} for side, each in times.items()}


WORK: dict[str, Any] = {"generate": generation, "forward + backward": training, "new turn": new_turn}


def measure(runner: Runner, cases: Sequence[Case]) -> None:
    for name, group in groupby(cases, lambda case: case.name):
        model = build(MODEL, CONTESTANTS["ours with logits"], **SIZES[name])
        for case in group:
            with runner.case(case) as result:
                result |= WORK[case.work](model, **case.settings)


SUITES = {"hybrid-prefixes": Suite(CASES, measure)}
