"""The benchmarks page, and the comparison of runs."""

import json

import pytest

from benchmarks.__main__ import main
from benchmarks.report import page
from benchmarks.report.plots import PLOTS
from benchmarks.report.runs import read_runs
from tests.benchmarks.support import op_result


def test_the_page_is_what_its_json_gives():
    text, runs = (page.DOCS / "benchmarks.md").read_text("utf-8"), read_runs(page.DOCS / "benchmarks.json")
    assert sorted(match[2] for match in page.MARKED.finditer(text)) == sorted([*page.SECTIONS, "environment"])
    assert runs.keys() == set(page.SUITES)
    assert page.fill(text, runs) == text, "run python -m benchmarks --page"
    assert all(f"(plots/{name}.png)" in text and (page.DOCS / f"plots/{name}.png").exists() for name in PLOTS)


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
