"""A capture, failed or not, leaves the call's tokens and the rest of the process as they would be without it."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fla_layers import shared_prefix_generate
from fla_layers.models.compat import CACHE_NAME
from tests.models.graphs import count_replays, is_capturing, real_on_a_gpu
from tests.models.shared_prefix.support import assert_same_as_generate, left_padded, llama_style, random_rows
from tests.models.support import HYBRID, make_tokens, run_python
from tests.models.test_replayed_generation import assert_matches_one_pass, assert_same_as_without_graph, generate, make

pytestmark = real_on_a_gpu


@pytest.fixture
def replays(monkeypatch):
    return count_replays(monkeypatch)


def in_the_next_capture(module, work):
    """Runs `work` once, as the capture reaches `module`. Returns a list that gets its result."""
    results = []

    class Interrupted(type(module)):
        def forward(self, *args, **kwargs):
            if not results and is_capturing():
                results.append(None)
                results[0] = work()
            return super().forward(*args, **kwargs)

    module.__class__ = Interrupted
    return results


def in_a_thread(work):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).exception()


def wait_for_the_device():
    return torch.ones(1, device="cuda" if torch.cuda.is_available() else "cpu").item()


def another_thread_synchronizes():
    return in_a_thread(torch.cuda.synchronize)


def test_a_capture_that_fails_without_a_warm_up_is_tried_again_after_one(replays):
    model, options = make(mixers=HYBRID), {"input_ids": make_tokens(2, 5), "suppress_tokens": [0], "cuda_graph": True}
    generate(model, **options)
    happened = in_the_next_capture(model.model.layers[0].mlp, wait_for_the_device)
    type(model.model.layers[0].mlp).__module__ = "torch"  # a class of anyone else's always gets a warm-up
    assert_matches_one_pass(model, generate(model, **options))
    assert happened and len(replays) == 8 + 7


@pytest.mark.parametrize("where", ["embeddings", "layers.0.mlp", "layers.1.attn", "layers.1.attn.o_proj", "norm"])
@pytest.mark.parametrize(
    "spoil", [wait_for_the_device, pytest.param(another_thread_synchronizes, marks=pytest.mark.gpu)]
)
def test_after_a_failed_capture_the_call_goes_on_and_the_next_one_replays(replays, where, spoil):
    model, options = make(mixers=HYBRID), {"input_ids": make_tokens(2, 5), "suppress_tokens": [0]}
    happened = in_the_next_capture(model.model.get_submodule(where), spoil)
    first = generate(model, **options)
    assert happened and replays == []
    assert_matches_one_pass(model, first)
    second = generate(model, **options | {"input_ids": first.sequences}, cache=first[CACHE_NAME], do_sample=True)
    assert_matches_one_pass(model, second)
    assert len(replays) == 8


def test_a_llama_style_model_goes_on_after_a_capture_that_failed_between_its_layers(replays):
    model = llama_style()
    happened = in_the_next_capture(model.model.layers[0].mlp, wait_for_the_device)
    output, _ = assert_same_as_generate(model, *left_padded(random_rows(0)), max_new_tokens=12)
    assert happened and replays == []
    assert output[CACHE_NAME].get_seq_length() == output.sequences.shape[1] - 1


@pytest.mark.parametrize("function", [generate, shared_prefix_generate])
def test_a_required_capture_that_fails_is_refused(replays, function):
    model = make()
    in_the_next_capture(model.model.norm, wait_for_the_device)
    with pytest.raises(ValueError, match="cuda_graph is True, but the step cannot be captured"):
        function(model, input_ids=make_tokens(2, 5), max_new_tokens=4, cuda_graph=True)


def test_an_interrupted_capture_leaves_the_cache_whole(replays):
    def interrupt():
        raise KeyboardInterrupt

    model, options = make(mixers=HYBRID), {"input_ids": make_tokens(2, 5), "suppress_tokens": [0]}
    cache, text = model.new_cache(), generate(model, **options, cuda_graph=False).sequences
    in_the_next_capture(model.model.norm, interrupt)
    with pytest.raises(KeyboardInterrupt):
        generate(model, **options, cache=cache)
    assert cache.seen_tokens == 6 and not cache.is_midway
    assert_matches_one_pass(model, generate(model, **options | {"input_ids": text[:, :8]}, cache=cache))


@pytest.mark.gpu
def test_after_a_failed_capture_memory_is_freed_and_draws_go_on(replays):
    model = make()
    in_the_next_capture(model.model.norm, another_thread_synchronizes)
    generate(model, input_ids=make_tokens(2, 5))
    torch.rand(2**28, device="cuda")
    reserved = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= reserved - 2**30


@pytest.mark.gpu
def test_another_thread_samples_with_beams_during_a_capture(replays):
    model, other, tokens = make(), make(), make_tokens(2, 5)

    def beams():
        other.generate(tokens, max_new_tokens=4, num_beams=2, do_sample=True)

    beams()
    errors = in_the_next_capture(model.model.norm, lambda: in_a_thread(beams))
    assert_same_as_without_graph(model, input_ids=tokens)
    assert errors == [None] and len(replays) == 8


@pytest.mark.gpu
def test_a_thread_that_draws_all_the_while_gets_the_numbers_of_its_seed(replays):
    model, tokens, done, draws = make(mixers=HYBRID), make_tokens(2, 5), threading.Event(), []

    def draw():
        while not done.is_set():
            draws.append(torch.rand(1, device="cuda"))

    expected = generate(model, input_ids=tokens).sequences
    torch.manual_seed(5)
    with ThreadPoolExecutor(1) as thread:
        drawing = thread.submit(draw)
        try:
            outputs = [model.generate(tokens, max_new_tokens=10) for _ in range(3)]
        finally:
            done.set()
        drawing.result()
    assert all(torch.equal(output, expected) for output in outputs) and len(set(replays)) == 4
    torch.manual_seed(5)
    assert torch.equal(torch.cat(draws), torch.cat([torch.rand(1, device="cuda") for _ in draws]))


@pytest.mark.gpu
def test_threads_that_generate_side_by_side_each_replay(replays):
    model, tokens = make(mixers=HYBRID), make_tokens(2, 5)
    expected = model.generate(tokens, max_new_tokens=20, cuda_graph=False)
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda n: model.generate(tokens, max_new_tokens=20, do_sample=n % 2 == 1), range(16)))
    assert all(torch.equal(output, expected) for output in outputs[::2])
    assert 16 * 18 <= len(replays) <= 16 * 19 and len(set(replays)) == 16


GENERATES_WITHOUT_A_GRAPH = """
import pytest, torch
from tests.models.test_replayed_generation import assert_same_as_without_graph, generate, make, make_tokens
model, tokens = make(), make_tokens(2, 5)
assert_same_as_without_graph(model, input_ids=tokens)
with pytest.raises(ValueError, match="cuda_graph is True, but the GPU's .*allocator"):
    generate(model, input_ids=tokens, cuda_graph=True)
"""


@pytest.mark.gpu
@pytest.mark.parametrize(
    "variables", [{"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}, {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}]
)
def test_an_allocator_that_cannot_capture_still_generates(variables):
    run_python(GENERATES_WITHOUT_A_GRAPH, **variables)


@pytest.mark.gpu
def test_caching_that_is_turned_off_midway_is_noticed():
    switch = "torch.cuda.init(); torch.cuda.memory.caching_allocator_enable(False); model, tokens ="
    run_python(GENERATES_WITHOUT_A_GRAPH.replace("model, tokens =", switch))
