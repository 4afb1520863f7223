"""The suites of the delta rules."""

import json

import pytest
import torch

from benchmarks import delta_parity
from benchmarks.cases import (
    delta,
    delta_accuracy,
)
from benchmarks.report import page
from benchmarks.report.runs import describe
from benchmarks.runner import Runner
from fla_layers import ops
from tests.benchmarks.support import op_result
from tests.ops.recurrences import assert_matches, random_problem
from tests.oracles import delta_recurrence


def oracle_for_fla(*, output_final_state=False, beta=None, **arguments):
    for name in ("safe_gate", "lower_bound", "disable_recompute"):
        arguments.pop(name, None)
    output, state = delta_recurrence(beta=beta, **arguments)
    return output.to(arguments["v"].dtype), state.float()


@pytest.fixture
def small_delta_workloads(monkeypatch):
    for name, workload in delta.WORKLOADS.items():
        monkeypatch.setitem(delta.WORKLOADS, name, workload._replace(shape=(2, 9, 1, 2, 4, 6)))
    monkeypatch.setattr(delta, "fla_op", lambda *_: oracle_for_fla)
    monkeypatch.setattr(delta_accuracy, "LENGTH", 9)


@pytest.mark.parametrize("name", ["gdn", "mamba", "kda-bounded"])
def test_both_sides_of_a_delta_case_do_the_same_work(small_delta_workloads, run_cases, name):
    results = run_cases([*delta.chunk_cases(name, delta.WORKLOADS[name]), delta.decode_case(name)])
    assert all(result["difference"] < 1e-2 for result in results)
    assert [list(result["beside"]) for result in results[:2]] == [["packed"]] * 2


def test_delta_tables_give_the_ratios():
    result = op_result("gdn", 2, 6) | {"shape": [1, 2], "beside": {"packed": {"ms": 2.5}}}
    text = "\n".join(page.SECTIONS["delta"][1]({"results": [result]}))
    assert "| `gdn` 1, 2 | 2.000 | 6.000 | 3.00 | 0.500 | 4.00 / 8.00 | 2.00 | 1 / 1 | 1.25 |" in text
    assert "forward, **3.00** (3.00 to 3.00) on the device" in text
    assert "| 25% / 8% |" in page.SECTIONS["delta-decode"][1]({"results": [result]})[0]


def test_the_error_table_outlasts_a_peer_that_refuses_and_gives_nan(small_delta_workloads, monkeypatch):
    def peer(**arguments):
        if arguments["q"].requires_grad:
            raise RuntimeError("no gradients here")
        output, state = oracle_for_fla(**arguments)
        return output * torch.nan, state * 1.5

    monkeypatch.setattr(delta_accuracy, "fla_op", lambda _: peer)
    runner = Runner()
    delta_accuracy.measure(runner, delta_accuracy.CASES)
    assert all("failed" not in result for result in runner.run["results"])
    run = json.loads(json.dumps(runner.run, allow_nan=False)) | {"device": "card", "versions": {}, "with_peer": True}
    text, errors = describe("delta-accuracy", run), run["results"][0]["errors"]
    assert f"| `gdn`, ordinary | {1e3 * errors['output']:.1f} / NaN | {1e3 * errors['state']:.1f} / 500.0 |" in text
    assert f"| {errors['state'] / 0.5:.2f} (state) |" in text and "no gradients here" in text


def test_parity_puts_the_peer_in_place_of_our_op_and_notices_if_it_is_not_used():
    def negating_peer(**arguments):
        return oracle_for_fla(**arguments | {"q": -arguments["q"]})

    problem = random_problem(boundaries=[0, 3, 9], kind="gated_delta")
    ours = problem.infer(ops.chunk_gated_delta_rule)
    with delta_parity.in_place_of_ours(negating_peer):
        assert_matches(problem.infer(ops.chunk_gated_delta_rule), ours | {"output": -ours["output"]}, torch.float32)
    with pytest.raises(SystemExit, match="never called"), delta_parity.in_place_of_ours(negating_peer):
        pass
