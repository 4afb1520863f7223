"""Forward plus backward of our language model and fla's, eager and compiled, with and without all logits."""

import copy
import statistics
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor

from scripts.benchmark_cases.measure import clock_ms, difference, kernel_ms, noting_failure, peak_mib
from scripts.benchmark_cases.models import SIDES, damp_blocks, gradients_of
from scripts.benchmark_cases.tuning import PeerTuning

GRAPHED = "reduce-overhead"
MODES = {"eager": None, "compiled": "default", GRAPHED: GRAPHED}  # to torch.compile's name
TUNING_NAME = "340M-train"
ROUNDS = 5
AGREEMENT = 0.2  # for the worst of all bfloat16 gradients, through 24 layers; accuracy itself is the tests' job


class Trainee:
    """One way to run one side, on its own copy of the model."""

    def __init__(self, model: Any, side: str, mode: str, all_logits: bool, tokens: Tensor) -> None:
        self.model, self.tokens = copy.deepcopy(model).train(), tokens
        if side == "ours":
            self.model.config.return_logits = all_logits
        else:
            self.model.config.fuse_linear_cross_entropy = not all_logits
            self.model.config.fuse_cross_entropy = all_logits
        damp_blocks(self.model)
        for block in self.model.model.layers:
            if MODES[mode]:
                # The blocks share their compiled code, so this takes seconds where a whole model takes minutes.
                block.compile(mode=MODES[mode], dynamic=False)

    def _backward(self, labels: Tensor) -> Tensor:
        torch.compiler.cudagraph_mark_step_begin()
        loss = self.model(self.tokens, labels=labels).loss
        loss.backward()
        return loss.detach()

    def step(self) -> None:
        self._backward(self.tokens)
        self.model.zero_grad()

    def outcome(self) -> list[Tensor]:
        """The loss and the gradients, on the second half of each row.

        A first token's output is normed from a single product that may be near 0, so rounding can decide its gradient.
        """
        labels = self.tokens.clone()
        labels[:, : labels.shape[1] // 2] = -100
        outcome = [self._backward(labels), *gradients_of(self.model)]
        self.model.zero_grad()
        return outcome


def measure_training(
    models: dict[str, Any], tokens: Tensor, modes: Sequence[str], tuning: PeerTuning, results: list[dict[str, Any]]
) -> Iterator[None]:
    """Adds to `results`, and yields whenever there is more to save."""
    with tuning.case(TUNING_NAME):
        expected = Trainee(models["fla"], "fla", "eager", True, tokens).outcome()
    # A failed capture can spoil the process, so graphs come last and take turns only with each other.
    for group in ([mode for mode in modes if mode != GRAPHED], [mode for mode in modes if mode == GRAPHED]):
        torch.compiler.reset()  # or the modes together pass the limit on recompiling, and some code runs eagerly
        ways = list(product(SIDES, group, (True, False)))
        results += (planned := [_unfinished(*way, tokens) for way in ways])
        ready = []
        for (side, mode, all_logits), result in zip(ways, planned, strict=True):
            with tuning.case(TUNING_NAME), noting_failure(result):
                trainee = Trainee(models[side], side, mode, all_logits, tokens)
                result |= _first_steps(trainee, mode, expected) | {"tuning": dict(tuning.sources)}
                del result["failed"]
                ready.append((trainee, result))
            yield
        # Taking turns, since the host's speed drifts.
        rounds = [[clock_ms(trainee.step) for trainee, _ in ready] for _ in range(ROUNDS)]
        for (_, result), times in zip(ready, zip(*rounds, strict=True), strict=True):
            result |= {"wall_ms": statistics.median(times), "rounds": ROUNDS}
        yield
        for trainee, result in ready:
            result["kernel_ms"] = kernel_ms(trainee.step)
            yield


def _unfinished(side: str, mode: str, all_logits: bool, tokens: Tensor) -> dict[str, Any]:
    name = f"{side}, {mode}, {'all logits' if all_logits else 'chunked loss'}"
    way = {"side": side, "mode": mode, "all_logits": all_logits, "batch": list(tokens.shape)}
    return {"suite": "training", "case": name, **way, "failed": "did not finish"}


def _first_steps(trainee: Trainee, mode: str, expected: list[Tensor]) -> dict[str, Any]:
    peaks = [peak_mib(trainee.step) for _ in range(3)]
    if not (worst := difference(trainee.outcome(), expected)) < AGREEMENT:
        raise ValueError(f"the loss or a gradient differs from eager fla's by {worst:.1e}; not timing it")
    return {
        "difference": worst,
        # A replay allocates nothing: its memory shows in the step that captures it.
        "peak_mib": max(peaks) if mode == GRAPHED else peaks[-1],
        "wall_ms": clock_ms(trainee.step),
        "rounds": 1,
    }
