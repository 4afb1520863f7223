"""The suite that times `patch` beside its peers."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from benchmarks.cases import (
    generation,
    hybrids,
    patch,
)
from benchmarks.report.runs import describe
from benchmarks.runner import Runner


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
