"""The winners of the peers' autotuners."""

import json
import re

from benchmarks.cases import (
    delta,
    delta_accuracy,
    gla,
)
from benchmarks.report import page
from benchmarks.tuning import PeerTuning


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


def shipped_winners():
    return json.loads((page.DOCS.parent / "benchmarks/fla-winners-h200.json").read_text())["cases"]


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


def test_the_shipped_winners_are_spelled_as_this_triton_records_them(tmp_path):
    file = tmp_path / "winners.json"
    Kernel().launches(PeerTuning("card", file), "a", 32)
    assert [*json.loads(file.read_text())["cases"]["a"].values()] == [
        "TILE: 32, num_warps: 4, num_ctas: 1, num_stages: 3"
    ]
    for winners in shipped_winners().values():
        assert all(
            re.search(r"num_warps: \d+, num_ctas: \d+, num_stages: \d+(, maxnreg: \d+)?$", x) for x in winners.values()
        )


def test_fla_has_winners_for_every_chunk_case():
    winners = shipped_winners()
    assert {case.name for case in gla.CHUNK_CASES} <= winners.keys()
    for case in gla.RAGGED_CASES + gla.VARIANT_CASES + gla.LENGTH_CASES:
        assert winners.keys() >= set(case.tuned_like) != set()
    assert {case.tuned_as for case in delta.CHUNK_CASES} <= winners.keys()
    assert {name for case in delta_accuracy.CASES for name in case.tuned_like} <= winners.keys()
