"""Decoding steps replayed as a CUDA graph."""

import traceback

import pytest
import torch

from fla_layers import shared_prefix_generate
from fla_layers.models.compat import CACHE_NAME
from fla_layers.models.generation import cache_growth
from tests.helpers import TOLERANCE, assert_close
from tests.models.graphs import count_replays, real_on_a_gpu
from tests.models.shared_prefix.support import (
    MODELS,
    assert_same_as_generate,
    both_kinds,
    counting_tokens,
    left_padded,
    llama_style,
    ours,
    random_rows,
)

pytestmark = real_on_a_gpu


@pytest.fixture
def replays(monkeypatch):
    return count_replays(monkeypatch)


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ({}, {}),
        pytest.param({}, {"do_sample": True, "num_return_sequences": 2}, marks=pytest.mark.gpu),
        ({"model_type": "mistral", "sliding_window": 12}, {}),
    ],
    ids=["greedy", "sampled", "window"],
)
def test_replayed_steps_equal_generate(monkeypatch, every_prefix_a_level, replays, architecture, options):
    monkeypatch.setattr(cache_growth, "FIRST_RESERVATION", 10)
    model, batch = llama_style(**architecture), left_padded(random_rows(0, longest_piece=40))
    actual, _ = assert_same_as_generate(model, *batch, max_new_tokens=24, **options)
    assert (len(replays), len(set(replays))) == (19, 2), "reservations of 10, 10 and 3 steps; the last is too short"
    assert actual[CACHE_NAME].get_seq_length() == actual.sequences.shape[1] - 1
    assert "forward" not in vars(model)


def test_a_step_starts_before_the_stop_check_and_one_too_many_changes_nothing(replays):
    model, batch = llama_style(), left_padded([[1, 2, 3], [1, 2, 3]])
    options = {"max_new_tokens": 12, "stopping_criteria": [lambda ids, _: ids.shape[1] == 9]}
    actual, _ = assert_same_as_generate(model, *batch, **options)
    assert actual.sequences.shape[1] == 9 and actual[CACHE_NAME].get_seq_length() == 8
    assert len(replays) == 5, "a warm-up, four steps, and one that nobody needed"


@pytest.mark.parametrize(("name", "graphs"), [("gla with convolution", 1), ("hybrid", 2)])
def test_our_models_replay_too(monkeypatch, every_prefix_a_level, replays, name, graphs):
    monkeypatch.setattr(cache_growth, "FIRST_RESERVATION", 8)
    model, batch = MODELS[name](), left_padded(random_rows(0))
    options = {"max_new_tokens": 17, "return_dict_in_generate": True, "output_logits": True, "suppress_tokens": [0]}
    first = shared_prefix_generate(model, *batch, **options)
    assert (len(replays), len(set(replays))) == (15, graphs), "only the first reservation has a warm-up"
    text, options["max_new_tokens"] = first.sequences, 2
    second = model.generate(text, attention_mask=text != 0, cache=first[CACHE_NAME], **options)
    text = second.sequences[:, :-1]
    expected = model(text, text != 0, use_cache=False).logits[:, -19:]
    assert_close(torch.stack(first.logits + second.logits, 1), expected, TOLERANCE[torch.float32])


@pytest.mark.gpu
@both_kinds
def test_under_autocast_and_inference_mode(replays, name):
    model, batch = MODELS[name](), left_padded(random_rows(0))
    model(*batch, output_hidden_states=True)  # leaves hooks behind
    with torch.inference_mode(), torch.autocast("cuda", torch.bfloat16):
        tokens = [shared_prefix_generate(model, *batch, max_new_tokens=6, cuda_graph=flag) for flag in (True, False)]
    assert len(replays) == 4
    assert torch.equal(*tokens)


def test_hooks_see_every_step(replays):
    model, batch = llama_style(), left_padded(random_rows(0))
    with counting_tokens(model.model.embed_tokens) as calls:
        shared_prefix_generate(model, *batch, max_new_tokens=12)
        with pytest.raises(ValueError, match=r"cuda_graph is True, but model\.embed_tokens has a hook"):
            shared_prefix_generate(model, *batch, max_new_tokens=12, cuda_graph=True)
    assert (len(calls), replays) == (12, [])


@pytest.mark.gpu
def test_a_model_that_waits_for_the_gpu_is_not_captured(replays):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10000.0}
    model, batch = llama_style(rope_parameters=rope), left_padded(random_rows(0))
    assert_same_as_generate(model, *batch, max_new_tokens=12)
    with pytest.raises(ValueError, match=r"cuda_graph is True, but .* waits for the GPU") as refused:
        shared_prefix_generate(model, *batch, max_new_tokens=12, cuda_graph=True)
    assert "rope" in "".join(traceback.format_tb(refused.value.__cause__.__traceback__))
    assert replays == []
    assert "forward" not in vars(model)


@pytest.mark.parametrize(
    ("make", "flag", "error", "message"),
    [
        (llama_style, True, ValueError, "cuda_graph is True, but the model is not on one GPU"),
        (ours, True, ValueError, "cuda_graph is True, but the model is not on one GPU"),
        (llama_style, "yes", TypeError, "cuda_graph is 'yes'"),
    ],
)
def test_a_graph_that_cannot_be_had_is_refused(make, flag, error, message):
    with pytest.raises(error, match=message):
        shared_prefix_generate(make().cpu(), torch.ones(2, 3).long(), max_new_tokens=2, cuda_graph=flag)
