"""A call advances a cache wholly and once, or else there is an error."""

from copy import copy

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.helpers import assert_close
from tests.layers.sparse.support import EXACT, KINDS, make
from tests.layers.support import make_cascade, make_input, make_layer

every_layer = pytest.mark.parametrize("kind", ["gla", "cascade", *KINDS])


def layer_of(kind):
    return {"gla": lambda: make_layer(use_short_conv=True), "cascade": make_cascade}.get(kind, lambda: make(kind))()


def interrupt(*_):
    raise KeyboardInterrupt


def fail_at_the_end(layer, x, cache):
    last = layer.o_b_proj if hasattr(layer, "o_b_proj") else layer.o_proj
    with last.register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        layer(x, cache=cache)


@every_layer
@torch.no_grad()
def test_a_call_that_fails_can_be_repeated(kind):
    layer, x = layer_of(kind), make_input(2, 17)
    cache = layer.new_cache()
    for start, end in ((0, 9), (9, 17)):
        fail_at_the_end(layer, x[:, start:end], cache)
        assert_close(layer(x[:, start:end], cache=cache), layer(x)[:, start:end], EXACT)


@pytest.mark.parametrize("kind", ["gla", "cascade"])
@torch.no_grad()
def test_after_a_step_in_place_fails_the_cache_and_its_copies_are_refused_until_reset(kind):
    layer, x = layer_of(kind), make_input(2, 10)
    cache = layer.new_cache()
    layer(x[:, :9], cache=cache)
    cache.reserve(4)
    fail_at_the_end(layer, x[:, 9:], cache)
    for derive in (lambda: cache, lambda: cache.fork([1, 0]), cache.detach, lambda: copy(cache)):
        with pytest.raises(ValueError, match=r"a call failed .* Call reset"):
            layer(x[:, 9:], cache=derive())
    cache.reset()
    assert_close(layer(x, cache=cache), layer(x), EXACT)


@every_layer
@torch.no_grad()
def test_a_copy_and_its_original_go_their_own_ways(kind):
    layer, x, other = layer_of(kind), make_input(2, 13), make_input(2, 4)
    cache = layer.new_cache()
    layer(x[:, :8], cache=cache)
    cache.reserve(8)
    layer(x[:, 8:9], cache=cache)
    copied, expected = copy(cache), layer(x)
    for t in range(9, 13):
        assert_close(layer(x[:, t : t + 1], cache=cache), expected[:, t : t + 1], EXACT)
        layer(other[:, t - 9 : t - 8], cache=copied)


@pytest.mark.parametrize("reentrant", [False, True])
@every_layer
def test_a_checkpoint_may_make_a_cache_but_not_advance_one_from_outside(kind, reentrant):
    layer, x = layer_of(kind), make_input(2, 12)

    def in_two_calls(x):
        cache = layer.new_cache()
        return torch.cat([layer(x[:, :7], cache=cache), layer(x[:, 7:], cache=cache.fork([0, 1]))], 1)

    checkpoint(in_two_calls, x, use_reentrant=reentrant).square().sum().backward()
    assert_close(x.grad, torch.autograd.grad(layer(x).square().sum(), x)[0], EXACT)

    cache = layer.new_cache()
    output = checkpoint(layer, x[:, :7], None, None, cache, use_reentrant=reentrant)
    with pytest.raises(RuntimeError, match="activation checkpointing runs a call again"):
        output.sum().backward()
    assert_close(layer(x[:, 7:], cache=cache), layer(x)[:, 7:], EXACT)


def test_a_compiled_layer_refuses_the_second_run_too():
    torch.compiler.reset()
    layer, x = make_layer(), make_input(2, 5)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    with torch.no_grad():
        layer(x, cache=(cache := layer.new_cache()))
    output = checkpoint(compiled, x, None, None, cache, use_reentrant=False)
    with pytest.raises(RuntimeError, match="activation checkpointing runs a call again"):
        output.sum().backward()


def test_a_state_is_a_tuple():
    layer, x = layer_of("gla"), make_input(2, 9)
    cache, other = layer.new_cache(), layer.new_cache()
    layer(x[:, :5], cache=cache)
    with pytest.raises(TypeError, match="state is a Tensor, expected a tuple"):
        other.state = cache.state[0]
    other.state = list(cache.state)
    assert_close(layer(x[:, 5:], cache=other), layer(x)[:, 5:], EXACT)
