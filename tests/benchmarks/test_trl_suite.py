"""The suite that times the GRPO and DPO trainers beside TRL's."""

from functools import partial

import pytest

from benchmarks.cases import trl as suite
from benchmarks.measure import DEVICE
from benchmarks.report.runs import describe
from benchmarks.runner import Runner

TINY = dict(hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32, vocab_size=50)
SHORT = dict(prompt_tokens=40, completion_tokens=4)


@pytest.mark.parametrize(
    ("name", "rows"),
    [("GRPO", 8), pytest.param("GRPO, 4 prompts, with reference", 32, marks=pytest.mark.slow), ("DPO", 16)],
)
def test_both_sides_take_the_same_steps(name, rows):
    runner, cases = Runner(), suite.cases(1, 1, {name: suite.GPU_CASES[name] | SHORT})
    suite.measure(partial(suite.random_smollm2, shape=TINY, device=DEVICE), runner, cases)
    (result,) = runner.run["results"]
    assert "failed" not in result
    for side in (result["ours"], result["peer"]):
        assert side["tokens_in_a_step"] == rows * 44
        assert side["sampling_ms"] < side["ms"] and (side["sampling_ms"] > 0) == (name != "DPO")
    assert name in describe("trl", runner.run | {"device": "card", "versions": {}})
