import json
from functools import partial

import pytest
import torch

from fla_layers import shared_prefix_logprobs
from fla_layers.layers import LevelCache
from scripts import benchmark_logprobs
from scripts import benchmark_shared_prefix as benchmark
from tests.helpers import DEVICE, TOLERANCE, assert_close
from tests.models.shared_prefix.support import MODELS, both_kinds, counting_tokens

SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}


def test_the_llama_case_runs_at_a_small_size(monkeypatch, tmp_path, capsys):
    shape = benchmark.LLAMA_1B | SHAPE | {"head_dim": 16, "intermediate_size": 32, "vocab_size": 5000}
    small = partial(benchmark.llama_case, shape, rows=4, shared=100, new_tokens=3, device=DEVICE)
    monkeypatch.setitem(benchmark.CASES, "small", small)
    benchmark.main(["--case", "small", "--json", str(tmp_path / "run.json")])
    run = json.loads((tmp_path / "run.json").read_text())
    token_bytes = 2 * 2 * 32 * 2  # layers, key and value, numbers, bytes
    assert run["plain"]["cache_bytes"] == 4 * 110 * token_bytes
    assert run["ours"]["cache_bytes"] == pytest.approx((100 + 4 * 10) * token_bytes, rel=0.05)  # and small tables
    assert run["first_scores_difference"] < 0.02
    assert (
        f"| Cache, bytes | {run['plain']['cache_bytes']:,} | {run['ours']['cache_bytes']:,} |"
        in capsys.readouterr().out
    )


@both_kinds
@pytest.mark.parametrize("shared", [0, 70])
def test_both_sides_of_the_training_benchmark_compute_the_same(name, shared):
    model = MODELS[name]()
    input_ids = benchmark_logprobs.make_batch(3, shared, 5, model)
    with counting_tokens(model.get_input_embeddings()) as counts:
        actual = shared_prefix_logprobs(model, input_ids)
    assert counts == [shared + 3 * 5]
    assert_close(actual, benchmark_logprobs.plain_logprobs(model, input_ids), TOLERANCE[torch.float32])


def test_the_training_benchmark_notices_a_prefix_without_gradients(monkeypatch):
    model = MODELS["llama"]()
    benchmark_logprobs.damp_blocks(model)
    input_ids = benchmark_logprobs.make_batch(3, 70, 5, model)
    assert benchmark_logprobs.gradient_difference(model, input_ids) < 1e-3
    fork = LevelCache.fork
    monkeypatch.setattr(LevelCache, "fork", lambda cache, rows: fork(cache.detach(), rows))
    assert benchmark_logprobs.gradient_difference(model, input_ids) > benchmark_logprobs.AGREEMENT
