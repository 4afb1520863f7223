"""`patch` beside the other ways to run transformers' hybrids: a training step, and greedy `generate`.

Each contestant has a process for each model. They all compile at once, and are then timed one at a time.
"""

import faulthandler
import gc
import multiprocessing
import statistics
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.case import Case
from benchmarks.cases import generation
from benchmarks.cases.hybrids import CONTESTANTS, FULL, LINEAR, SHAPES, build, entry_points, take_over_process
from benchmarks.measure import DEVICE, Work, alternating_ms, check_finite, clock_ms, difference, now_ms
from benchmarks.report.cells import Result
from benchmarks.report.patch_tables import figures
from benchmarks.runner import Runner, Suite, describe_machine
from benchmarks.tuning import PeerTuning

WORKS: dict[str, dict[str, Any]] = {
    "step 2x4096": {"batch": [2, 4096], "checkpointing": False},
    "step 1x32768": {"batch": [1, 32768], "checkpointing": False},
    "checkpointed 1x32768": {"batch": [1, 32768], "checkpointing": True},
    "generate at batch 1": {"batch": [1, generation.PROMPT_TOKENS]},
    "generate at batch 32": {"batch": [32, generation.PROMPT_TOKENS]},
}
# Only a capture has a cost to spread over the tokens, and calls without one take seconds.
DECODING = {"ours": {"new_tokens": 256, "calls": 3}, "peer": {"new_tokens": 64, "calls": 1}}
MOST_STEPS, ENOUGH_MS = 7, 2500  # whichever comes first
LONG_MS = 8000  # a first step this long, with nothing to compile, is as good as a second
PATIENCE_S = 240
LOSS_AGREEMENT = 1e-3
STAND_IN = {"layer_types": [LINEAR, FULL], "vocab_size": 4096}  # small enough for all processes to run at once


def _case(model: str, work: str, contestant: str) -> Case:
    side = "ours" if CONTESTANTS[contestant].ours else "peer"
    settings = {"model": model, "contestant": contestant, "side": side, **WORKS[work]}
    return Case(
        f"{model}, {contestant}",
        work,
        settings=settings if "checkpointing" in settings else settings | DECODING[side],
        needs_peer=side == "peer",
        tuned_as=f"{model}, {work.replace('checkpointed', 'step')}",
        tuned_like=("gdn", "gdn-next", "gdn-long"),  # the first has Qwen3.5-0.8B's heads
    )


CASES = [
    _case(model, work, name)
    for model in SHAPES
    for work in WORKS
    for name, contestant in CONTESTANTS.items()
    if model in contestant.models
    and (work == "step 2x4096" or not contestant.return_logits)
    and (work.startswith("step") or not contestant.step_options)
]


def measure(runner: Runner, cases: Sequence[Case]) -> None:
    def team(case: Case) -> tuple[str, tuple[str, ...]]:
        return case.settings["model"], CONTESTANTS[case.settings["contestant"]].packages

    teams = {key: [case for case in cases if team(case) == key] for key in map(team, cases)}
    with ExitStack() as stack:
        processes = {key: stack.enter_context(_process()) for key in teams}
        ready = {key: processes[key].submit(_get_ready, teams[key], runner.winners) for key in teams}
        wait(ready.values())
        firsts: dict[tuple[Any, ...], tuple[Result, Tensor]] = {}
        for case in cases:
            with runner.case(case) as result:
                ready[team(case)].result()
                try:
                    result |= processes[team(case)].submit(_time, case, runner.winners).result()
                finally:
                    # Only now has the process let go of a failure's frames, and of the tensors in them.
                    processes[team(case)].submit(_free_memory).result()
                print(f"{case.label}: {figures(result)}", flush=True)
                if "loss" in result:
                    gradient = torch.tensor(result.pop("gradient"))
                    check_finite([gradient, torch.tensor(result["loss"])])
                    first = firsts.setdefault((result["model"], *result["batch"]), (result, gradient))
                    _compare(result, gradient, *first)


def _process() -> Executor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _compare(result: Result, gradient: Tensor, first: Result, first_gradient: Tensor) -> None:
    """With the first step on the same tokens. A random model's loss says little, so a gradient is compared too."""
    if not abs(result["loss"] / first["loss"] - 1) < LOSS_AGREEMENT:
        raise ValueError(f"the loss is {result['loss']:.4f}, expected the {first['loss']:.4f} of {first['contestant']}")
    if result["contestant"] != first["contestant"]:
        result["difference"] = difference([gradient], [first_gradient])


# What follows runs in a contestant's process.


def _get_ready(cases: Sequence[Case], winners: Path | None) -> None:
    started, contestant = now_ms(), CONTESTANTS[cases[0].settings["contestant"]]
    take_over_process(contestant)
    build(cases[0].settings["model"], contestant, **STAND_IN)  # loads the model's code
    for case in cases if contestant.packages else []:
        try:
            with _turn(case, winners, record=False):  # trials on a shared card are not worth recording
                _call(case, **STAND_IN)[1]()
        except Exception:
            traceback.print_exc()  # if the fault is the case's own, its timing will record it
        _free_memory()
    print(f"Warmed {cases[0].name}: {(now_ms() - started) / 1e3:.0f} s", file=sys.stderr, flush=True)


def _time(case: Case, winners: Path | None) -> Result:
    try:
        with _turn(case, winners, record=True) as tuning:
            result = (_time_step if "checkpointing" in case.settings else _time_generate)(case)
            return result | {"tuning": dict(tuning.sources)}
    except torch.OutOfMemoryError:
        return {"out_of_memory": True}


@contextmanager
def _turn(case: Case, winners: Path | None, record: bool) -> Iterator[PeerTuning]:
    """Tunes a peer from the winners as they now stand. A process that hangs ends itself, so the others go on."""
    tuning = PeerTuning(describe_machine(DEVICE)["device"], winners, record)
    runner = Runner(tuning=tuning if case.needs_peer and DEVICE == "cuda" else None)
    faulthandler.dump_traceback_later(PATIENCE_S, exit=True, file=2)
    try:
        with runner.tuned(case):
            yield tuning
    finally:
        faulthandler.cancel_dump_traceback_later()
        tuning.forget()


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def _call(case: Case, **changes: Any) -> tuple[Any, Callable[..., Any]]:
    """A new model, so that no case's graphs or hooks reach the next, and the case's work on it."""
    way, contestant = case.settings, CONTESTANTS[case.settings["contestant"]]
    model = build(way["model"], contestant, **changes)
    torch.manual_seed(0)
    tokens = torch.randint(3, model.config.vocab_size, way["batch"], device=DEVICE)
    if "checkpointing" not in way:
        return model, partial(_generate, model.eval(), tokens)
    if way["checkpointing"]:
        model.gradient_checkpointing_enable()
    return model, partial(_step, model.train(), tokens, **contestant.step_options)


def _step(model: Any, tokens: Tensor, **options: Any) -> Tensor:
    model.zero_grad()
    loss = model(tokens, labels=tokens, use_cache=False, **options).loss
    loss.backward()
    return loss.detach()


def _generate(model: Any, prompts: Tensor, count: int = generation.SHORT) -> Tensor:
    options = {"attention_mask": torch.ones_like(prompts), "pad_token_id": 0, "eos_token_id": 2}
    return model.generate(prompts, max_new_tokens=count, do_sample=False, **options)


def _calls_into(case: Case, call: Work) -> dict[str, list[str]]:
    packages = CONTESTANTS[case.settings["contestant"]].in_use()
    return entry_points(call, packages) if packages else {}


def _time_step(case: Case) -> Result:
    model, step = _call(case)
    _new_peak()
    started, loss = now_ms(), step().item()
    times = [now_ms() - started]
    result = {"loss": loss, "gradient": model.model.norm.weight.grad.tolist(), "calls_into": _calls_into(case, step)}
    if result["calls_into"] or times[0] < LONG_MS:
        times = []
        _new_peak()
        while len(times) < MOST_STEPS and sum(times) < ENOUGH_MS:
            times.append(clock_ms(step))
    return result | {"wall_ms": statistics.median(times), "rounds": len(times), "peak_mib": _new_peak()}


def _new_peak() -> float:
    """Returns the last one, in MiB and with the weights."""
    peak = torch.cuda.max_memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    return peak / 2**20


def _time_generate(case: Case) -> Result:
    model, generate = _call(case)
    if not (agreement := generation.share_among_best(model, generate(), generation.SHORT)) >= generation.AGREEMENT:
        raise ValueError(f"only {agreement:.0%} of the new tokens are among a forward pass's best {generation.BEST}")
    way, calls_into, outputs = case.settings, _calls_into(case, partial(generate, 3)), []
    (ms,) = alternating_ms([lambda: outputs.append(generate(way["new_tokens"]))], way["calls"])
    made = outputs[-1].shape[1] - way["batch"][1]  # fewer than asked for, if every row ended
    return {"agreement": agreement, "calls_into": calls_into, "new_tokens": made, "ms_per_token": ms / made}


SUITES = {"patch": Suite(CASES, measure)}
