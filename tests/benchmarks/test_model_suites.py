"""The suites that time whole models."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from benchmarks.cases import (
    cold_step,
    generation,
    hybrid_prefixes,
    load_suite,
    logprobs,
    models,
    parity,
    train_command,
    training,
)
from benchmarks.measure import python_calls
from benchmarks.report.runs import describe
from benchmarks.runner import Runner
from fla_layers import patch
from fla_layers.cli.console import CommandError
from fla_layers.cli.data.corpus import Piece, Stream
from fla_layers.cli.presets import PRESETS
from tests.integrations.support import stock_model


@pytest.fixture
def run_small(monkeypatch):
    """Runs cases on tiny models, with a second copy of ours for fla's and fixed figures for the GPU's."""
    small = {"vocab_size": 500, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "backend": "torch"}
    monkeypatch.setitem(PRESETS, "340M", replace(PRESETS["340M"], config=PRESETS["340M"].config | small))
    monkeypatch.setattr(models, "DTYPE", torch.float32)
    monkeypatch.setattr(models, "twin_models", lambda: {side: models.random_model("340M") for side in ("ours", "fla")})
    # Nothing here is compiled, and both would import the compiler.
    for name in ("reset", "cudagraph_mark_step_begin"):
        monkeypatch.setattr(torch.compiler, name, lambda: None)
    for module in (training, logprobs):
        monkeypatch.setattr(module, "kernel_ms", lambda call: call() or 2.0)
        monkeypatch.setattr(module, "peak_mib", lambda call: call() or 3.0)

    def run(name, match, with_peer, **settings):
        suite, runner = load_suite(name), Runner(with_peer)
        cases = [case for case in suite.cases if match in case.label and (with_peer or not case.needs_peer)]
        suite.measure(runner, [replace(case, settings=case.settings | settings) for case in cases])
        assert [result.get("failed") for result in runner.run["results"]] == [None] * len(cases)
        return runner.run["results"], describe(name, runner.run | {"device": "card", "versions": {}})

    return run


@pytest.mark.parametrize("with_peer", [False, True])
def test_training_gives_wall_time_over_kernel_time(run_small, with_peer):
    (ours, *_), text = run_small("training", "eager, all logits", with_peer, batch=[2, 8])
    assert f"| Ours, eager, all logits | {ours['wall_ms']:.1f} | 2.0 | {ours['wall_ms'] / 2:.2f} | 3 |" in text
    assert ("| fla, eager" in text) == ("difference" in ours) == with_peer


def test_train_command_gives_the_logged_speed(run_small, monkeypatch, tmp_path):
    (data := tmp_path / "data.txt").write_text("some text " * 20)
    main, small = train_command.main, ["--data", str(data), "--sequence-length", "8", "--backend", "torch"]
    monkeypatch.setattr(train_command, "main", lambda flags: main([*flags, *small]))
    monkeypatch.setattr(train_command, "peak_mib", lambda call: call() or 3.0)
    (result,), text = run_small("train-command", "340M --optimizer", False, steps=2)
    assert f"| `--model 340M --optimizer muon` | {result['tokens_per_second']:,.0f} | 3 |" in text


def test_cold_step_runs_twice_on_a_cache_of_its_own(run_small, monkeypatch):
    def process(*_):
        caches.append(os.environ["TRITON_CACHE_DIR"])
        return ThreadPoolExecutor(1)

    caches = []
    monkeypatch.setenv("TRITON_CACHE_DIR", "the user's")
    monkeypatch.setattr(cold_step, "ProcessPoolExecutor", process)
    (result,), text = run_small("cold-step", "340M:", False, batch=[1, 4])
    assert f"| `340M` | {result['wall_ms'] / 1e3:.1f} | {result['cached_ms'] / 1e3:.1f} |" in text
    assert caches[0] != caches[1] == os.environ["TRITON_CACHE_DIR"]


def test_generation_counts_the_python_calls_of_one_step(run_small, monkeypatch):
    monkeypatch.setattr(generation, "SHORT", 2)
    (result,), text = run_small("generation", "340M, batch 1, ours without", False, prompt_tokens=4, new_tokens=3)
    assert f"| {result['ms_per_token']:.2f} (3) | {result['python_calls']:,.0f} |" in text

    generate = generation.Generator(
        replace(generation.CASES[2], settings=result), {"ours": models.random_model("340M")}
    )
    generate(2)
    one_more = python_calls(lambda: generate(4)) - python_calls(lambda: generate(3))
    assert result["python_calls"] == pytest.approx(one_more, rel=0.1)


@pytest.mark.parametrize("with_peer", [False, True])
def test_logprobs_gives_the_ratio_on_the_clock(run_small, with_peer):
    (result,), text = run_small("logprobs", "340M, shared", with_peer, rows=2, shared=8, own=2)
    wall = [result[side]["wall_ms"] for side in ("plain", "ours") if side in result]
    assert f"| {' / '.join(f'{ms:,.0f}' for ms in wall)} {'=' if with_peer else '|'}" in text
    assert ("2 / 2 = 1.0" in text) == with_peer


@pytest.mark.parametrize(
    ("work", "settings", "figure"),
    [
        ("generate", {"rows": 3, "shared": 40, "new_tokens": 2}, "total_ms"),
        ("forward + backward", {"rows": 3, "shared": 40, "own": 4}, "wall_ms"),
        ("new turn", {"cached": 40, "turn": 3, "new_tokens": 1}, "first_token_ms"),
    ],
)
def test_hybrid_prefixes_gives_the_ratio_on_the_clock(run_small, monkeypatch, work, settings, figure):
    monkeypatch.setattr(hybrid_prefixes, "build", lambda *_: patch(stock_model("qwen3_5_text")))
    monkeypatch.setattr(hybrid_prefixes, "peak_mib", lambda call: 3.0)
    (result,), text = run_small("hybrid-prefixes", f"0.8B: {work}", True, **settings)
    plain, ours = result["plain"], result["ours"]
    assert f"| {plain[figure]:,.0f} / {ours[figure]:,.0f} = " in text
    if work == "generate":
        token = 2 * 2 * 16 * 4  # keys and values of two heads, in float32
        assert (plain["key_value_bytes"], ours["key_value_bytes"]) == (3 * 49 * token, (40 + 3 * 9) * token)


def test_parity_batches_hold_each_row_of_the_text_once(monkeypatch):
    monkeypatch.setattr(parity, "BATCH", (2, 4))
    corpus = SimpleNamespace(read=lambda _: Stream(Piece(f"{number:03}", True) for number in range(8)))
    rows = [bytes(row) for row in parity.read_batches(corpus, 3).flatten(0, 1).tolist()]
    assert sorted(rows) == [b"%03d\n" % number for number in range(6)] != rows
    with pytest.raises(CommandError, match="32 bytes of text, expected at least 40"):
        parity.read_batches(corpus, 5)
