import pytest

from benchmarks.__main__ import main
from benchmarks.cases import (
    gla,
)
from benchmarks.ops import op_suite
from tests.benchmarks.support import saved_results


@pytest.fixture
def run_cases(monkeypatch, tmp_path):
    def run(cases, *flags):
        monkeypatch.setitem(gla.SUITES, "gla-cpu", op_suite(cases, device="cpu"))
        main(["gla-cpu", "--json", str(tmp_path / "run.json"), *flags])
        return saved_results(tmp_path)

    return run
