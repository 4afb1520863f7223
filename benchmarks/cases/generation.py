"""Greedy `generate` of our language models and fla's: the whole call's time over its new tokens."""

from collections.abc import Sequence
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from benchmarks.case import Case
from benchmarks.cases.models import SHALLOW, SPARSE_HYBRIDS, models_by_side
from benchmarks.measure import alternating_ms, python_calls
from benchmarks.runner import Runner, Suite

PROMPT_TOKENS = 128
SHORT = 8  # new tokens, enough to compile and check every kernel
# 24 random blocks amplify rounding, so a right token need only be among the judge's best; a wrong one hardly ever is.
BEST, AGREEMENT = 50, 0.75
# Only a capture has a cost to spread over the tokens, and calls without one take seconds.
WAYS: dict[str, dict[str, Any]] = {
    "ours with a graph": {"side": "ours", "cuda_graph": True, "new_tokens": 256, "calls": 3},
    "fla": {"side": "fla", "cuda_graph": False, "new_tokens": 256, "calls": 1},
    "ours without a graph": {"side": "ours", "cuda_graph": False, "new_tokens": 64, "calls": 1},
}
CASES = [
    Case(
        f"{preset}, batch {batch}, {name}",
        "generate",
        settings={"model": preset, "batch": batch, "prompt_tokens": PROMPT_TOKENS, **way},
        needs_peer=way["side"] == "fla",
        tuned_as=f"{preset}-generate-{batch}",
        family=f"{preset}-generate-{batch}",
    )
    for preset in ("340M", "340M-hybrid", *SPARSE_HYBRIDS)
    for batch in (1, 64)
    for name, way in WAYS.items()
    if preset == "340M" or way["side"] == "ours"
]


class Generator:
    """Calls `generate` as a case says, and keeps the last output."""

    def __init__(self, case: Case, models: dict[str, Any]) -> None:
        way = case.settings
        self.model = models[way["side"]].eval()
        shape = way["batch"], way["prompt_tokens"]
        self.prompts = self.output = torch.randint(3, self.model.config.vocab_size, shape, device=self.model.device)
        self.options = {"attention_mask": torch.ones_like(self.prompts), "pad_token_id": 0, "eos_token_id": 2}
        if way["side"] == "ours":
            self.options["cuda_graph"] = way["cuda_graph"]

    def __call__(self, count: int) -> None:
        self.output = self.model.generate(self.prompts, max_new_tokens=count, **self.options)

    @property
    def new_tokens(self) -> int:
        """Fewer than asked for, if every row ended."""
        return self.output.shape[1] - self.prompts.shape[1]

    def calls_per_step(self) -> float:
        """From two lengths, so that the prefill and the setup cancel."""
        (short, few), (long, many) = ((python_calls(partial(self, n)), self.new_tokens) for n in (SHORT, 2 * SHORT))
        return (long - short) / (many - few)


def measure(runner: Runner, cases: Sequence[Case]) -> None:
    for preset, group in groupby(cases, lambda case: case.settings["model"]):
        models = models_by_side(preset, runner.with_peer)
        judge = models.get("fla", models["ours"]).eval()
        for case in group:
            with runner.case(case) as result:
                generate = Generator(case, models)
                generate(SHORT)
                if not (agreement := share_among_best(judge, generate.output, SHORT)) >= AGREEMENT:
                    raise ValueError(f"only {agreement:.0%} of the new tokens are among a forward pass's best {BEST}")
                (ms,) = alternating_ms([partial(generate, result["new_tokens"])], result["calls"])
                made = generate.new_tokens
                result |= {"agreement": agreement, "new_tokens": made, "ms_per_token": ms / made}
                if result["side"] == "ours" and not result["cuda_graph"]:
                    result["python_calls"] = generate.calls_per_step()


@torch.no_grad()
def share_among_best(judge: Any, sequences: Tensor, count: int) -> float:
    """Of the last `count` tokens. The call has the form of a prefill, so it runs no further kernels."""
    inputs = sequences[:, :-1]
    logits = judge(inputs, attention_mask=torch.ones_like(inputs), use_cache=True, logits_to_keep=count).logits
    return (logits.topk(BEST).indices == sequences[:, -count:, None]).any(-1).float().mean().item()


def warm(case: Case, side: str) -> None:
    Generator(case, models_by_side(case.settings["model"], case.needs_peer, **SHALLOW))(SHORT)


SUITES = {"generation": Suite(CASES, measure, warm, "fla")}
