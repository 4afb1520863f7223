import json
from types import SimpleNamespace

import pytest
import torch

from fla_layers.cli.console import CommandError
from fla_layers.cli.data.corpus import Piece
from scripts import benchmark, benchmark_page, benchmark_parity
from scripts.benchmark_cases import SUITES, gla
from scripts.benchmark_cases.case import Case, Contest, Suite
from scripts.benchmark_cases.tuning import PeerTuning
from scripts.benchmark_page import DOCS
from scripts.benchmark_report.sections import MARKED, PLOTS, SECTIONS, fill, plots_of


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


def test_a_case_that_fails_is_saved_and_does_not_stop_the_next(monkeypatch, tmp_path):
    sound = Case("sound", "forward", "peer", lambda: Contest(*[lambda: [torch.ones(3)]] * 2, 0))
    monkeypatch.setitem(SUITES, "gla-cpu", Suite("cpu", None, [Case("broken", "forward", "", lambda: 1 / 0), sound]))
    with pytest.raises(SystemExit, match="broken: ZeroDivisionError"):
        benchmark.main(["--suite", "gla-cpu", "--json", str(tmp_path / "run.json")])
    failed, timed = json.loads((tmp_path / "run.json").read_text())["results"]
    assert "ZeroDivisionError" in failed["failed"]
    assert timed["difference"] == 0


class Kernel:
    """Stands under a real autotuner. Its time is the distance of its tile from its argument."""

    def __init__(self):
        from triton import Config
        from triton.runtime import Autotuner

        self.fn, self.tiles = lambda: None, []
        configs = [Config({"TILE": tile}) for tile in (16, 32, 64)]
        self.tuner = Autotuner(self, ["best"], configs, [], None, None, do_bench=self.time)

    def run(self, best, TILE, warmup, **options):
        if not warmup:
            self.tiles.append(TILE)

    def time(self, call, quantiles):
        call()
        return [abs(self.tiles[-1] - self.tuner.nargs["best"])]

    def launches(self, tuning, name, best, related=()):
        self.tiles = []
        with tuning.case(name, related):
            self.tuner.run(best, warmup=False)
        return self.tiles


def test_winners_are_recorded_replayed_and_borrowed(tmp_path):
    file, kernel = tmp_path / "winners.json", Kernel()
    first = PeerTuning("card", file)
    assert kernel.launches(first, "a", 32) == [16, 32, 64, 32]
    assert kernel.launches(first, "b", 64, related=["a"]) == [16, 32, 64, 64]
    assert first.sources == {"afresh": "card"}

    saved, kernel, later = file.read_text(), Kernel(), PeerTuning("other card", file)
    assert kernel.launches(later, "a", 16, related=["b"]) == [32]
    assert later.sources == {"replayed": "card"}
    assert kernel.launches(later, "c", 16, related=["a", "b"]) == [32, 64, 32]
    assert later.sources == {"borrowed": "card"}
    assert kernel.launches(later, "d", 16) == [16, 32, 64, 16]
    assert file.read_text() == saved


def test_fla_has_winners_for_every_chunk_case():
    winners = json.loads((DOCS.parent / "scripts/benchmark_cases/fla-winners-h200.json").read_text())["cases"]
    assert {case.name for case in gla.CHUNK_CASES} <= winners.keys()
    for case in gla.RAGGED_CASES + gla.VARIANT_CASES + gla.LENGTH_CASES:
        assert winners.keys() >= set(case.tuned_like) != set()


def test_the_page_is_what_its_json_gives():
    page, suites = (DOCS / "benchmarks.md").read_text("utf-8"), benchmark_page.read_suites(DOCS / "benchmarks.json")
    assert sorted(match[2] for match in MARKED.finditer(page)) == sorted([*SECTIONS, *PLOTS])
    assert fill(page, suites) == page, "run scripts/benchmark_page.py"
    assert {file.stem for file in DOCS.glob("plots/*.png")} >= plots_of(suites).keys()


def op_result(suite, case, ms, peer_ms, source):
    ours, peer = ({"ms": time, "eager_ms": time, "peak_mib": 1} for time in (ms, peer_ms))
    figures = {"ours": ours, "peer": peer, "beside": {"flash attention": peer}, "floor_ms": 0.5}
    return {"suite": suite, "case": case, "work": "forward", "tuning": {source: "old card"}, **figures}


def test_a_run_rewrites_its_own_parts_of_the_page_and_keeps_losses_and_failures(tmp_path):
    names = ["gla", "cascade", "time-against-length", "share-of-floor"]
    page = "".join(f"Before {name}\n<!-- generated: {name} -->\nold {name}\n<!-- end -->\n" for name in names)
    results = [
        op_result("gla", "1x64x1x8x8", 1, 8, "replayed"),
        op_result("gla", "1x99x1x8x8", 2, 1, "borrowed"),
        {"suite": "gla", "case": "2x64x1x8x8", "work": "forward", "failed": "no memory"},
        op_result("gla-length", "1x64x1x8x8", 1, 2, "borrowed"),
        op_result("gla-decode", "1x1x1x8x8", 1, 2, "afresh"),
    ]
    (tmp_path / "benchmarks.md").write_text(page)
    (tmp_path / "benchmarks.json").write_text("[]")
    (tmp_path / "run.json").write_text(
        json.dumps({"device": "card", "versions": {"fla-core": "9"}, "results": results})
    )
    benchmark_page.main([str(tmp_path / "run.json"), "--docs", str(tmp_path)])

    text = (tmp_path / "benchmarks.md").read_text("utf-8")
    assert "| 1, 99, 1, 8, 8 † | 2.000 | 1.000 | 0.50 |" in text
    for expected in (
        "**2.00 times** in geometric mean",
        "2x64x1x8x8 forward: `no memory`",
        "*card; fla 9.",
        "old card",
    ):
        assert expected in text.replace("\n", " ")
    assert [name for name in names if f"old {name}" in text] == ["cascade"]
    assert all(f"Before {name}\n" in text for name in names)
    assert {file.stem for file in tmp_path.glob("plots/*.png")} == PLOTS.keys()
    assert fill(page, benchmark_page.read_suites(tmp_path / "benchmarks.json")) == text


@pytest.mark.parametrize("content", ["not JSON", '{"results": []}', '{"results": [{"suite": "gla"}]}'])
def test_a_file_that_is_no_run_changes_nothing(tmp_path, capsys, content):
    for name, text in [("benchmarks.md", "page"), ("benchmarks.json", "[]"), ("run.json", content)]:
        (tmp_path / name).write_text(text)
    with pytest.raises(SystemExit):
        benchmark_page.main([str(tmp_path / "run.json"), "--docs", str(tmp_path)])
    assert "run.json" in capsys.readouterr().err
    assert (tmp_path / "benchmarks.json").read_text() == "[]"


def test_parity_batches_hold_each_row_of_the_text_once(monkeypatch):
    monkeypatch.setattr(benchmark_parity, "BATCH", (2, 4))
    corpus = SimpleNamespace(pieces=lambda _: (Piece(f"{number:03}", True) for number in range(8)))
    rows = [bytes(row) for row in benchmark_parity.read_batches(corpus, 3).flatten(0, 1).tolist()]
    assert sorted(rows) == [b"%03d\n" % number for number in range(6)] != rows
    with pytest.raises(CommandError, match="32 bytes of text, expected at least 40"):
        benchmark_parity.read_batches(corpus, 5)
