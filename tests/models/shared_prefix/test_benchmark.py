import pytest
import torch

from benchmarks.cases import logprobs, shared_prefix
from benchmarks.report.model_tables import shared_prefix as tabulate
from fla_layers import shared_prefix_logprobs
from fla_layers.models.shared_prefix import walk
from fla_layers.ops import KVLevel
from tests.helpers import TOLERANCE, assert_close
from tests.models.shared_prefix.support import MODELS, both_kinds, counting_tokens

SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}


def test_the_llama_case_runs_at_a_small_size():
    shape = shared_prefix.LLAMA_1B | SHAPE | {"head_dim": 16, "intermediate_size": 32, "vocab_size": 5000}
    batch = shared_prefix.llama_batch(shape, rows=4, shared=100, new_tokens=3)
    result = shared_prefix.compare(batch._replace(full_warm_up=False), with_peer=True)
    token_bytes = 2 * 2 * 32 * 2  # layers, key and value, numbers, bytes
    assert result["plain"]["cache_bytes"] == 4 * 110 * token_bytes
    assert result["ours"]["cache_bytes"] == pytest.approx((100 + 4 * 10) * token_bytes, rel=0.05)  # and small tables
    assert result["first_scores_difference"] < 0.02
    assert (
        f"= {result['plain']['cache_bytes'] / result['ours']['cache_bytes']:.1f} |"
        in tabulate({"results": [result]})[0]
    )


@both_kinds
@pytest.mark.parametrize("shared", [0, 70])
def test_both_sides_of_the_training_benchmark_compute_the_same(name, shared):
    model = MODELS[name]()
    input_ids = logprobs.make_batch(3, shared, 5, model)
    with counting_tokens(model.get_input_embeddings()) as counts:
        actual = shared_prefix_logprobs(model, input_ids)
    assert counts == [shared + 3 * 5]
    assert_close(actual, logprobs.plain_logprobs(model, input_ids), TOLERANCE[torch.float32])


def test_the_training_benchmark_notices_a_prefix_without_gradients(monkeypatch):
    model = MODELS["llama"]()
    logprobs.damp_blocks(model)
    input_ids = logprobs.make_batch(3, 70, 5, model)
    assert logprobs.check_gradients(model, input_ids) < 1e-3

    def level(k, v, *tables, causal=False):
        return KVLevel(k, v, *tables, causal) if causal else KVLevel(k.detach(), v.detach(), *tables)

    monkeypatch.setattr(walk, "KVLevel", level)
    with pytest.raises(ValueError, match="differ by"):
        logprobs.check_gradients(model, input_ids)
