import json
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from benchmarks import delta_parity
from benchmarks.__main__ import main
from benchmarks.case import Contest, OpCase
from benchmarks.cases import (
    SUITES,
    delta,
    delta_accuracy,
    generation,
    gla,
    hybrids,
    load_suite,
    logprobs,
    models,
    parity,
    patch,
    training,
)
from benchmarks.measure import python_calls
from benchmarks.ops import op_suite
from benchmarks.report import page
from benchmarks.report.plots import PLOTS
from benchmarks.report.runs import describe, read_runs
from benchmarks.runner import Runner
from benchmarks.tuning import PeerTuning
from fla_layers import ops
from fla_layers.cli.console import CommandError
from fla_layers.cli.data.corpus import Piece
from fla_layers.cli.presets import PRESETS
from tests.ops.recurrences import assert_matches, random_problem
from tests.oracles import delta_recurrence


@pytest.fixture
def run_cases(monkeypatch, tmp_path):
    def run(cases, *flags):
        monkeypatch.setitem(gla.SUITES, "gla-cpu", op_suite(cases, device="cpu"))
        main(["gla-cpu", "--json", str(tmp_path / "run.json"), *flags])
        return saved_results(tmp_path)

    return run


def saved_results(folder):
    return json.loads((folder / "run.json").read_text())["gla-cpu"]["results"]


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


class Unigram(torch.nn.Module):
    """Has what the patch suite uses of a model. A fault is raised, or else added to the loss."""

    config = SimpleNamespace(vocab_size=9)

    def __init__(self, fault):
        super().__init__()
        self.model, self.fault = torch.nn.ModuleDict({"norm": torch.nn.RMSNorm(9)}), fault

    def forward(self, tokens, **_):
        if isinstance(self.fault, Exception):
            raise self.fault
        logits = self.model.norm.weight.expand(len(tokens), 8, 9)
        return SimpleNamespace(logits=logits, loss=logits.mean() + self.fault)

    def generate(self, prompts, max_new_tokens, **_):
        return torch.nn.functional.pad(prompts, (0, max_new_tokens))


def test_patch_keeps_the_other_contestants_when_one_is_wrong_or_out_of_memory(monkeypatch, capsys):
    faults = {("fla", "liger_kernel"): 0.1, (): torch.OutOfMemoryError()}
    monkeypatch.setattr(patch, "build", lambda _, who, **__: Unigram(faults.get(who.packages, 0)))
    monkeypatch.setattr(patch, "DEVICE", "cpu")
    monkeypatch.setattr(patch, "_process", lambda: ThreadPoolExecutor(1))
    monkeypatch.setattr(patch, "entry_points", lambda _, packages: {packages[0]: []})
    monkeypatch.setattr(patch, "_new_peak", lambda: 2048)
    for name in ("take_over_process", "_free_memory"):
        monkeypatch.setattr(patch, name, lambda *_: None)
    monkeypatch.setattr(generation, "BEST", 9)
    runner = Runner()
    patch.measure(runner, [case for case in patch.CASES if "Qwen" in case.name and "32" not in case.work])

    assert "transformers alone: step 2x4096: out of memory" in capsys.readouterr().out
    fla, _, _, ours, *_ = runner.run["results"]
    fla["wall_ms"], ours["wall_ms"] = 250, 100
    text = describe("patch", json.loads(json.dumps(runner.run)) | {"device": "card", "versions": {}})
    assert "| fla | 250 |  | **2.50** (meets 2) | 2.0 | **1.00** (misses 3) | 1.0000 |" in text
    assert "| transformers alone | out of memory |" in text and "(256) |" in text
    assert "the loss is 1.1000, expected the 1.0000 of fla" in text


def test_a_contestant_cannot_import_other_peers_and_must_call_its_own(monkeypatch):
    monkeypatch.setattr(hybrids, "PEERS", ["colorsys"])
    monkeypatch.setitem(sys.modules, "colorsys", json)
    with pytest.raises(RuntimeError, match="already loaded"):
        hybrids.take_over_process(hybrids.Contestant())
    del sys.modules["colorsys"]
    hybrids.take_over_process(hybrids.Contestant())
    with pytest.raises(ImportError):
        __import__("colorsys")

    assert hybrids.entry_points(lambda: json.dumps([]), ["json"]) == {"json": ["json.dumps"]}
    with pytest.raises(ValueError, match="never called fla;"):
        hybrids.entry_points(lambda: json.dumps([]), ["json", "fla"])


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
    winners = json.loads((page.DOCS.parent / "benchmarks/fla-winners-h200.json").read_text())["cases"]
    assert {case.name for case in gla.CHUNK_CASES} <= winners.keys()
    for case in gla.RAGGED_CASES + gla.VARIANT_CASES + gla.LENGTH_CASES:
        assert winners.keys() >= set(case.tuned_like) != set()
    assert {case.tuned_as for case in delta.CHUNK_CASES} <= winners.keys()
    assert {name for case in delta_accuracy.CASES for name in case.tuned_like} <= winners.keys()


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
    monkeypatch.setattr(delta, "with_any_triton", lambda call: call())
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


def test_the_page_is_what_its_json_gives():
    text, runs = (page.DOCS / "benchmarks.md").read_text("utf-8"), read_runs(page.DOCS / "benchmarks.json")
    assert sorted(match[2] for match in page.MARKED.finditer(text)) == sorted([*page.SECTIONS, "environment"])
    assert runs.keys() == set(page.SUITES)
    assert page.fill(text, runs) == text, "run python -m benchmarks --page"
    assert all(f"(plots/{name}.png)" in text and (page.DOCS / f"plots/{name}.png").exists() for name in PLOTS)


def op_result(case, ms, peer_ms, source="replayed"):
    ours, peer = ({"name": "fla", "ms": time, "eager_ms": 2 + time, "peak_mib": 1} for time in (ms, peer_ms))
    figures = {"ours": ours, "peer": peer, "beside": {"flash attention": peer}, "floor_ms": 0.5}
    return {"case": case, "work": "forward", "tuning": {source: "old card"}, **figures}


def as_json(with_peer=True, **suites):
    head = {"device": "card", "versions": {"fla-core": "9"}, "with_peer": with_peer}
    return json.dumps({name.replace("_", "-"): head | {"results": results} for name, results in suites.items()})


@pytest.fixture
def docs(monkeypatch, tmp_path):
    monkeypatch.setattr(page, "DOCS", tmp_path)
    parts = (f"Before {name}\n<!-- generated: {name} -->\nold {name}\n<!-- end -->\n" for name in page.SECTIONS)
    (tmp_path / "benchmarks.md").write_text("<!-- generated: environment -->\n<!-- end -->\n" + "".join(parts))
    (tmp_path / "benchmarks.json").write_text("{}")
    return tmp_path


def test_a_run_rewrites_its_own_parts_of_the_page_and_keeps_losses_and_failures(docs):
    before = (docs / "benchmarks.md").read_text()
    failed = {"case": "2x64x1x8x8", "work": "forward", "failed": "no memory"}
    chunk = [op_result("1x64x1x8x8", 1, 8), op_result("1x99x1x8x8", 2, 1, "borrowed"), failed]
    others = {"gla_length": [op_result("1x64x1x8x8", 1, 2)], "gla_decode": [op_result("1x1x1x8x8", 1, 2)]}
    (docs / "run.json").write_text(as_json(gla=chunk, **others))
    main(["--page", str(docs / "run.json")])

    text = (docs / "benchmarks.md").read_text("utf-8")
    for expected in (
        "| 1, 99, 1, 8, 8 | 2.000 | 1.000 | 0.50 |",
        "**2.00** (0.50 to 8.00) on the device and **1.58** (0.75 to 3.33) in eager calls",
        "2x64x1x8x8 forward: `no memory`",
        "`gla` ran on card with fla 9.",
        "other cases' winners from an old card in `gla`",
    ):
        assert expected in text.replace("\n", " ")
    assert [name for name in page.SECTIONS if f"old {name}\n" not in text] == ["gla", "gla-decode"]
    assert all(f"Before {name}\n" in text for name in page.SECTIONS)
    assert {file.stem for file in docs.glob("plots/*.png")} == PLOTS.keys()
    assert page.fill(before, read_runs(docs / "benchmarks.json")) == text


@pytest.mark.parametrize(
    "content",
    ["not JSON", "[]", "{}", as_json(gla=[{}]), as_json(gla=[]), as_json(False, gla=[op_result("1x1", 1, 2)])],
    ids=["text", "list", "no suite", "no times", "no case", "no peer"],
)
def test_a_file_that_is_no_run_with_peers_changes_nothing(docs, capsys, content):
    (docs / "run.json").write_text(content)
    with pytest.raises(SystemExit):
        main(["--page", str(docs / "run.json")])
    assert "run.json" in capsys.readouterr().err
    assert (docs / "benchmarks.json").read_text() == "{}"


def test_two_runs_are_compared_case_by_case(tmp_path, capsys):
    (tmp_path / "old").write_text(as_json(gla=[op_result("a", 2, 9), op_result("b", 2, 9), op_result("c", 2, 9)]))
    (tmp_path / "new").write_text(as_json(gla=[op_result("b", 3, 9), op_result("a", 1, 9)]))
    main(["--compare", str(tmp_path / "old"), str(tmp_path / "new")])
    text = capsys.readouterr().out
    assert "| gla, a: forward | 2.0000 | 1.0000 | -50.0% | 4.0000 | 3.0000 | -25.0% |" in text
    assert "The worst of 2 device times is gla, b: forward, at +50.0%." in text
    assert "only one of the runs: 1." in text


def test_parity_batches_hold_each_row_of_the_text_once(monkeypatch):
    monkeypatch.setattr(parity, "BATCH", (2, 4))
    corpus = SimpleNamespace(pieces=lambda _: (Piece(f"{number:03}", True) for number in range(8)))
    rows = [bytes(row) for row in parity.read_batches(corpus, 3).flatten(0, 1).tolist()]
    assert sorted(rows) == [b"%03d\n" % number for number in range(6)] != rows
    with pytest.raises(CommandError, match="32 bytes of text, expected at least 40"):
        parity.read_batches(corpus, 5)
