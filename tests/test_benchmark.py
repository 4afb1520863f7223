import json

import pytest
import torch

from scripts import benchmark
from scripts.benchmark_cases import SUITES, gla
from scripts.benchmark_cases.case import Case, Contest, Suite


def run_one(monkeypatch, case, *flags):
    monkeypatch.setitem(SUITES, "gla-cpu", Suite("cpu", None, [case]))
    benchmark.main(["--suite", "gla-cpu", *flags])


def test_table_and_json_hold_the_same_figures(monkeypatch, tmp_path, capsys):
    case = gla.chunk_case((1, 70, 2, 8, 8), True, "", "loop", dtype=torch.float32, device="cpu", peer=gla.token_loop)
    run_one(monkeypatch, case, "--json", str(tmp_path / "run.json"))
    (result,) = json.loads((tmp_path / "run.json").read_text())["results"]
    assert result["difference"] < 1e-5
    case, work, ours, peer = capsys.readouterr().out.splitlines()[-1].strip("| ").split(" | ")[:4]
    assert (case, work) == ("1x70x2x8x8", "forward + backward")
    assert float(ours) == pytest.approx(result["ours"]["ms"], abs=5e-4)
    assert float(peer.removeprefix("loop ")) == pytest.approx(result["peer"]["ms"], abs=5e-4)


@pytest.mark.parametrize("wrong", [0.0, torch.nan])
def test_results_that_disagree_are_not_timed(monkeypatch, wrong):
    contest = Contest(lambda: [torch.ones(3), torch.full([3], wrong)], lambda: [torch.ones(3)] * 2, 0)
    with pytest.raises(SystemExit, match="differ"):
        run_one(monkeypatch, Case("broken", "forward", "peer", lambda: contest))


@pytest.mark.parametrize(("flag", "message"), [("--match", "no case"), ("--json", "cannot write")])
def test_mistakes_are_found_before_timing(capsys, tmp_path, flag, message):
    with pytest.raises(SystemExit):
        benchmark.main(["--suite", "gla-cpu", flag, str(tmp_path / "missing" / "run.json")])
    assert message in capsys.readouterr().err
