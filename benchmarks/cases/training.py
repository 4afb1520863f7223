"""Forward plus backward of our language model: beside fla's, and as one rank of context parallelism."""

import copy
import statistics
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from benchmarks.case import Case
from benchmarks.cases.models import SHALLOW, damp_blocks, models_by_side
from benchmarks.measure import (
    DEVICE,
    ROUNDS,
    alternating_ms,
    check_agreement,
    check_finite,
    clock_ms,
    kernel_ms,
    peak_mib,
)
from benchmarks.runner import Runner, Suite
from fla_layers import FLAConfig, FLAForCausalLM
from fla_layers.cli.presets import PRESETS

GRAPHED = "reduce-overhead"
MODES = {"eager": None, "compiled": "default", GRAPHED: GRAPHED}  # to torch.compile's name
TUNING_NAME = "340M-train"
AGREEMENT = 0.2  # for the worst of all bfloat16 gradients, through 24 layers; accuracy itself is the tests' job
CASES = [
    Case(
        f"{side}, {mode}, {loss}",
        "forward + backward",
        settings={"side": side, "mode": mode, "all_logits": loss == "all logits", "batch": [8, 2048]},
        needs_peer=side == "fla",
        tuned_as=TUNING_NAME,
        family=f"{TUNING_NAME}, {mode}",
    )
    for side in ("ours", "fla")
    for mode in MODES
    for loss in ("all logits", "chunked loss")
]
RANK_CASES = [Case(preset, "forward + backward", settings={"tokens": 16384}) for preset in ("340M", "340M-hybrid")]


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
        """The loss and the gradients, on the second half of each row. Their order is the same on both sides.

        A first token's output is normed from a single product that may be near 0, so rounding can decide its gradient.
        """
        labels = self.tokens.clone()
        labels[:, : labels.shape[1] // 2] = -100
        outcome = [self._backward(labels)]
        outcome += [weight.grad.clone() for _, weight in sorted(self.model.named_parameters())]
        self.model.zero_grad()
        return outcome


def _trainee(case: Case, models: dict[str, Any], tokens: Tensor) -> Trainee:
    way = case.settings
    return Trainee(models[way["side"]], way["side"], way["mode"], way["all_logits"], tokens)


def _random_tokens(case: Case, models: dict[str, Any]) -> Tensor:
    return torch.randint(models["ours"].config.vocab_size, case.settings["batch"], device=DEVICE)


def measure(runner: Runner, cases: Sequence[Case]) -> None:
    models = models_by_side("340M", runner.with_peer)
    tokens, expected = _random_tokens(cases[0], models), None
    if runner.with_peer:
        with runner.tuned(cases[0]):
            expected = Trainee(models["fla"], "fla", "eager", True, tokens).outcome()
    # A failed capture can spoil the process, so graphs come last and take turns only with each other.
    for graphed in (False, True):
        torch.compiler.reset()  # or the modes together pass the limit on recompiling, and some code runs eagerly
        ready = []
        for case in (case for case in cases if (case.settings["mode"] == GRAPHED) == graphed):
            with runner.case(case) as result:
                trainee = _trainee(case, models, tokens)
                result |= _first_steps(trainee, graphed, expected)
                ready.append((trainee, result))
        for (_, result), ms in zip(ready, alternating_ms([trainee.step for trainee, _ in ready]), strict=True):
            result |= {"wall_ms": ms, "rounds": ROUNDS}
        runner.save()
        for trainee, result in ready:
            with runner.amending(result):
                result["kernel_ms"] = kernel_ms(trainee.step)


def _first_steps(trainee: Trainee, graphed: bool, expected: list[Tensor] | None) -> dict[str, Any]:
    peaks = [peak_mib(trainee.step) for _ in range(3)]
    # A replay allocates nothing: its memory shows in the step that captures it.
    result = {"peak_mib": max(peaks) if graphed else peaks[-1]}
    if expected:
        result["difference"] = check_agreement(trainee.outcome(), expected, AGREEMENT)
    else:
        check_finite(trainee.outcome())
    return result | {"wall_ms": clock_ms(trainee.step), "rounds": 1}


def warm(case: Case, side: str) -> None:
    torch.compiler.reset()
    models = models_by_side("340M", case.needs_peer, **SHALLOW)
    _trainee(case, models, _random_tokens(case, models)).step()


def _rank_step(model: FLAForCausalLM, tokens: Tensor, group: dist.ProcessGroup | None) -> None:
    model.zero_grad()
    inputs, labels = tokens[:, :-1], tokens[:, 1:]
    with torch.autocast(DEVICE, torch.bfloat16):
        loss = model(inputs, shift_labels=labels, num_items_in_batch=labels.numel(), process_group=group).loss
    loss.backward()


def measure_rank(runner: Runner, cases: Sequence[Case]) -> None:
    """What context parallelism adds to a rank's own work. A group of one rank exchanges nothing."""
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo", store=dist.HashStore(), world_size=1, rank=0)
    for case in cases:
        with runner.case(case) as result:
            with torch.device(DEVICE):
                model = FLAForCausalLM(FLAConfig(**PRESETS[case.name].config)).train()
                tokens = torch.randint(model.config.vocab_size, (1, result["tokens"] + 1))
            for side, group in [("plain", None), ("ours", dist.group.WORLD)]:
                step = partial(_rank_step, model, tokens, group)
                result[side] = {"kernel_ms": statistics.median(kernel_ms(step) for _ in range(3))}
    dist.destroy_process_group()


SUITES = {"training": Suite(CASES, measure, warm, "fla"), "context-parallel": Suite(RANK_CASES, measure_rank)}
