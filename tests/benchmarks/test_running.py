"""The command, and how it runs and saves cases."""

import pickle

import pytest
import torch

from benchmarks.__main__ import main
from benchmarks.case import Contest, OpCase
from benchmarks.cases import (
    SUITES,
    gla,
    load_suite,
)
from benchmarks.measure import python_calls
from tests.benchmarks.support import saved_results


def ones():
    return [torch.ones(3)]


def test_table_and_json_hold_the_same_figures(run_cases, capsys):
    case = gla.chunk_case((1, 70, 2, 8, 8), True, "", "loop", dtype=torch.float32, device="cpu", peer=gla.token_loop)
    (result,) = run_cases([case])
    assert result["difference"] < 1e-5
    (row,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("| 1x70x2x8x8 |"))
    work, ours, peer = row.split(" | ")[1:4]
    assert work == "forward + backward"
    assert float(ours) == pytest.approx(result["ours"]["ms"], rel=5e-3)
    assert float(peer.removeprefix("loop ")) == pytest.approx(result["peer"]["ms"], rel=5e-3)


@pytest.mark.parametrize("wrong", [0.0, torch.nan])
def test_results_that_disagree_are_not_timed(run_cases, wrong):
    contest = Contest(lambda: [torch.ones(3), torch.full([3], wrong)], lambda: ones() * 2, 0)
    with pytest.raises(SystemExit, match="differ"):
        run_cases([OpCase("broken", "forward", "peer", lambda: contest)])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gla-cpu", "--match", "nothing"], "no case"),
        (["gla-cpu", "--json", "missing/run.json"], "cannot write"),
        (["gla-cpu", "--warm", "0"], "--warm is 0"),
        (["glad"], "SUITE is 'glad'"),
        (["parity", "--no-peer"], "no case"),
        (["--show", "missing.json"], "missing.json"),
    ],
)
def test_mistakes_are_found_before_timing(capsys, arguments, message):
    with pytest.raises(SystemExit):
        main(arguments)
    assert message in capsys.readouterr().err


def test_each_case_is_saved_at_once_and_a_failure_does_not_stop_the_next(run_cases, tmp_path):
    meanwhile = []

    def build():
        meanwhile.extend(saved_results(tmp_path))
        return Contest(ones, ones, 0)

    with pytest.raises(SystemExit, match="broken: ZeroDivisionError"):
        run_cases([OpCase("broken", "forward", "", lambda: 1 / 0), OpCase("sound", "forward", "peer", build)])
    assert [result["failed"].split(":")[0] for result in meanwhile] == ["ZeroDivisionError", "did not finish"]
    assert saved_results(tmp_path)[1]["difference"] == 0


def test_ours_alone_is_timed_once_for_all_its_peers(run_cases):
    contest = Contest(ones, lambda: 1 / 0, 0, beside={"other": lambda: 1 / 0})
    cases = [OpCase(name, "forward", peer, lambda: contest) for name in "abc" for peer in "xy"]
    results = run_cases(cases, "--no-peer", "--match", "a: forward", "--match", "c:")
    assert [result["case"] for result in results] == ["a", "c"]


@pytest.mark.parametrize("name", SUITES)
def test_every_suite_can_be_sent_to_the_processes_that_warm_it(name):
    suite = load_suite(name)
    cases, _ = pickle.loads(pickle.dumps((suite.cases, suite.warm)))
    assert [case.label for case in cases] == [case.label for case in suite.cases] != []


def test_python_calls_count_recursion_and_no_builtins():
    def down(n):
        return abs(n) and down(n - 1)

    assert python_calls(lambda: down(5)) == 7
