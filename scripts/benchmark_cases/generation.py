"""Greedy `generate` of our language models and fla's: the whole call's time over its new tokens."""

import statistics
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from scripts.benchmark_cases.measure import clock_ms, noting_failure
from scripts.benchmark_cases.tuning import PeerTuning

PROMPT_TOKENS = 128
SHORT = 8  # new tokens, enough to compile and check every kernel
# 24 random blocks amplify rounding, so a right token need only be among the judge's best; a wrong one hardly ever is.
BEST, AGREEMENT = 50, 0.75


class Way(NamedTuple):
    side: str
    cuda_graph: bool
    new_tokens: int
    calls: int


def ways_to_generate(new_tokens: int) -> list[Way]:
    """Only a capture has a cost to spread over the tokens, and calls without one take seconds."""
    return [Way("ours", True, new_tokens, 3), Way("fla", False, new_tokens, 1), Way("ours", False, new_tokens // 4, 1)]


def measure_generation(
    preset: str,
    models: dict[str, Any],
    batches: Sequence[int],
    new_tokens: int,
    tuning: PeerTuning,
    results: list[dict[str, Any]],
) -> Iterator[None]:
    """Adds to `results`, and yields whenever there is more to save. Without fla's model, ours judges its own tokens."""
    judge = models.get("fla", models["ours"]).eval()
    for batch in batches:
        torch.manual_seed(0)
        prompts = torch.randint(3, judge.config.vocab_size, (batch, PROMPT_TOKENS), device=judge.device)
        for way in (way for way in ways_to_generate(new_tokens) if way.side in models):
            name = f"{preset}, batch {batch}, {way.side}{' with a graph' * way.cuda_graph}"
            result = {"suite": "generation", "case": name, "model": preset, "batch": batch, **way._asdict()}
            with tuning.case(f"{preset}-generate-{batch}"), noting_failure(result):
                result |= _measure(models[way.side].eval(), judge, prompts, way) | {"tuning": dict(tuning.sources)}
            results.append(result | {"prompt_tokens": PROMPT_TOKENS})
            yield


def _measure(model: Any, judge: Any, prompts: Tensor, way: Way) -> dict[str, Any]:
    options = {"attention_mask": torch.ones_like(prompts), "pad_token_id": 0, "eos_token_id": 2}
    if way.side == "ours":
        options["cuda_graph"] = way.cuda_graph
    outputs = []

    def generate(count: int) -> None:
        outputs.append(model.generate(prompts, max_new_tokens=count, **options))

    generate(SHORT)
    if not (agreement := share_among_best(judge, outputs[0], SHORT)) >= AGREEMENT:
        raise ValueError(f"only {agreement:.0%} of the new tokens are among the best {BEST} of a whole forward pass")
    ms = statistics.median(clock_ms(lambda: generate(way.new_tokens)) for _ in range(way.calls))
    made = outputs[-1].shape[1] - prompts.shape[1]  # fewer than asked for, if every row ended
    return {"agreement": agreement, "new_tokens": made, "ms_per_token": ms / made}


@torch.no_grad()
def share_among_best(judge: Any, sequences: Tensor, count: int) -> float:
    """Of the last `count` tokens. The call has the form of a prefill, so it runs no further kernels."""
    inputs = sequences[:, :-1]
    logits = judge(inputs, attention_mask=torch.ones_like(inputs), use_cache=True, logits_to_keep=count).logits
    return (logits.topk(BEST).indices == sequences[:, -count:, None]).any(-1).float().mean().item()
