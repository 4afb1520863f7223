"""Forward plus backward of `shared_prefix_logprobs` beside the plain batch."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from benchmarks.case import Case
from benchmarks.cases.models import SHALLOW, damp_blocks, random_model
from benchmarks.measure import alternating_ms, check_agreement, check_finite, kernel_ms, peak_mib
from benchmarks.runner import Runner, Suite
from fla_layers import shared_prefix_logprobs

AGREEMENT = 0.05  # on an H200, rounding gives up to 0.031, and a prefix that gets no gradient 0.08 or more
CASES = [
    Case(
        f"{model}, {batch}",
        "forward + backward",
        settings={"model": model, "rows": 16, "shared": shared, "own": own},
    )
    for model in ("340M", "340M-hybrid", "llama")
    for batch, shared, own in [("shared", 4096, 256), ("unshared", 0, 4352)]
]

Logprobs = Callable[[Any, Tensor], Tensor]


def plain_logprobs(model: Any, input_ids: Tensor) -> Tensor:
    """The logits are made a row at a time, which is as fast as all at once and takes less memory."""
    hidden = model.model(input_ids, use_cache=False).last_hidden_state
    rows = zip(hidden.unbind(), input_ids.roll(-1, 1), strict=True)
    losses = [F.cross_entropy(model.lm_head(row).float(), targets, reduction="none") for row, targets in rows]
    return -torch.stack(losses)[:, :-1]


def make_batch(rows: int, shared: int, own: int, model: Any) -> Tensor:
    """Without padding, so that the plain batch needs no mask."""
    input_ids = torch.randint(model.config.vocab_size, (rows, shared + own))
    input_ids[1:, :shared] = input_ids[0, :shared]
    input_ids[:, shared] = torch.arange(rows)
    return input_ids.to(model.device)


def step(logprobs: Logprobs, model: Any, input_ids: Tensor) -> None:
    logprobs(model, input_ids).mean().backward()


def gradients_by_kind(logprobs: Logprobs, model: Any, input_ids: Tensor) -> list[Tensor]:
    """Each joins one weight's gradients from all blocks. In a single norm, the large kinds would hide the small.

    Only the second half of each row is scored. A first token's output is normed from a single product that may be
    near 0, so rounding can decide its gradient.
    """
    model.zero_grad()
    logprobs(model, input_ids)[:, input_ids.shape[1] // 2 :].mean().backward()
    kinds = defaultdict(list)
    for name, weight in model.named_parameters():
        kinds[re.sub(r"\d+", "", name), weight.shape].append(weight.grad)
    return [torch.stack(gradients) for gradients in kinds.values()]


def check_gradients(model: Any, input_ids: Tensor) -> float:
    ours, plain = (gradients_by_kind(side, model, input_ids) for side in (shared_prefix_logprobs, plain_logprobs))
    return check_agreement(ours, plain, AGREEMENT)


def _batch(case: Case, model: Any) -> Tensor:
    return make_batch(case.settings["rows"], case.settings["shared"], case.settings["own"], model)


def measure(runner: Runner, cases: Sequence[Case]) -> None:
    for name, group in groupby(cases, lambda case: case.settings["model"]):
        model = random_model(name).train()
        damp_blocks(model)
        for case in group:
            with runner.case(case) as result:
                input_ids, sides = _batch(case, model), {}
                if runner.with_peer:
                    result["difference"] = check_gradients(model, input_ids)
                    sides["plain"] = partial(step, plain_logprobs, model, input_ids)
                else:
                    check_finite(gradients_by_kind(shared_prefix_logprobs, model, input_ids))
                sides["ours"] = partial(step, shared_prefix_logprobs, model, input_ids)
                times = alternating_ms(list(sides.values()), prepare=model.zero_grad)
                for (side, run), ms in zip(sides.items(), times, strict=True):
                    result[side] = {"wall_ms": ms}
                    for key, figure in [("kernel_ms", kernel_ms), ("peak_mib", peak_mib)]:
                        model.zero_grad()
                        result[side][key] = figure(run)


def warm(case: Case, side: str) -> None:
    model = random_model(case.settings["model"], **SHALLOW).train()
    step(shared_prefix_logprobs, model, _batch(case, model))


SUITES = {"logprobs": Suite(CASES, measure, warm)}
