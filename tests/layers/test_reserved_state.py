"""A reserved RecurrentCache overwrites its state, which nothing else may notice."""

from copy import copy, deepcopy
from functools import partial

import pytest
import torch

from fla_layers.layers import ShortConvolution
from tests.helpers import TOLERANCE, assert_close
from tests.layers.support import (
    CONVOLUTION,
    STEPPED,
    assert_matches_oracle,
    feed,
    make_input,
    make_layer,
    make_mask,
    make_stepped,
)

EXACT = TOLERANCE[torch.float64]
LAYERS = {
    "gla": make_layer,
    "convolution": partial(make_layer, **CONVOLUTION),
    "shared convolution": partial(make_layer, **CONVOLUTION, share_conv_kernel=True),
    **{name: partial(make_stepped, name) for name in STEPPED},
}


def addresses(cache):
    return [x.data_ptr() for x in cache._state]


def reserved(layer, prompt, mask=None, rollback=0):
    cache = layer.new_cache(rollback)
    layer(prompt, mask, cache=cache)
    cache.reserve(8)
    return cache


@pytest.mark.parametrize("name", LAYERS)
@torch.no_grad()
def test_steps_keep_every_address(name):
    layer, x, mask = LAYERS[name](), make_input(5, 16), make_mask(16)
    cache = reserved(layer, x[:, :9], mask[:, :9])
    held = cache._state
    steps = feed(layer, cache, x[:, 9:], [1] * 7, mask[:, 9:])
    assert addresses(cache) == [x.data_ptr() for x in held]
    assert_close(steps, layer(x, mask)[:, 9:], EXACT)


@pytest.mark.parametrize("before", [True, False], ids=["before reserve", "after reserve"])
@pytest.mark.parametrize("holder", ["copy", "deepcopy", "detach", "fork", "state"])
@torch.no_grad()
def test_what_others_hold_is_never_overwritten(holder, before):
    layer, x = make_layer(**CONVOLUTION), make_input(2, 7)
    cache, other = layer.new_cache(), layer.new_cache()
    layer(x[:, :4], cache=cache)
    cache.reserve(0 if before else 3)
    if holder == "state":
        other.state = cache.state
    else:
        makers = {"copy": copy, "deepcopy": deepcopy, "detach": type(cache).detach, "fork": lambda c: c.fork([0, 1])}
        other = makers[holder](cache)
    for continued in (cache, other):
        continued.reserve(3)
        assert_close(feed(layer, continued, x[:, 4:], [1] * 3), layer(x)[:, 4:], EXACT)


def test_gradients_flow_through_a_reserved_cache_that_steps_later():
    layer, x = make_layer(**CONVOLUTION), make_input(2, 7)
    cache = layer.new_cache()
    first = layer(x[:, :4], cache=cache)
    with torch.no_grad():
        cache.reserve(8)
    output = torch.cat([first, feed(layer, cache, x[:, 4:], [1] * 3)], 1)
    with torch.no_grad():
        feed(layer, cache, x[:, :3], [1] * 3)
    assert_matches_oracle(layer, x, output, CONVOLUTION, EXACT)


@torch.no_grad()
def test_other_calls_and_modes_may_come_between_steps():
    layer, x = make_layer(**CONVOLUTION), make_input(2, 12)
    cache = layer.new_cache()
    cache.reserve(12)
    with torch.inference_mode():
        first = feed(layer, cache, x[:, :6], [1, 1, 2, 1, 1])
    assert_close(torch.cat([first, feed(layer, cache, x[:, 6:], [1, 1, 2, 1, 1])], 1), layer(x), EXACT)


@torch.no_grad()
def test_rollback_that_begins_after_reserve():
    layer, x = make_layer(**CONVOLUTION), make_input(2, 7)
    cache = reserved(layer, x[:, :4])
    cache.rollback = 2
    feed(layer, cache, make_input(2, 2), [1, 1])
    cache.drop(2)
    assert_close(feed(layer, cache, x[:, 4:], [1] * 3), layer(x)[:, 4:], EXACT)


@torch.no_grad()
def test_compiled_steps():
    torch.compiler.reset()
    layer, x = make_layer(torch.float32), make_input(2, 7, torch.float32)
    cache = reserved(layer, x[:, :4])
    held, compiled = cache._state, torch.compile(layer, fullgraph=True, backend="aot_eager")
    compiled(make_input(3, 2, torch.float32))  # the next batch size is then symbolic, unlike the cache's
    assert_close(feed(compiled, cache, x[:, 4:], [1] * 3), layer(x)[:, 4:], TOLERANCE[torch.float32])
    assert addresses(cache) == [x.data_ptr() for x in held]


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("name", ["convolution", *STEPPED])
@torch.no_grad()
def test_only_a_reserved_cache_can_be_captured(name):
    layer, x = LAYERS[name](torch.float32), make_input(2, 9, torch.float32)
    cache, token, graph = reserved(layer, x[:, :4]), x[:, 4:5].clone(), torch.cuda.CUDAGraph()
    layer(token, cache=cache)
    with torch.cuda.graph(graph):
        output = layer(token, cache=cache)
    for place in range(5, 9):
        token.copy_(x[:, place : place + 1])
        graph.replay()
        assert_close(output[:, 0], layer(x)[:, place], TOLERANCE[torch.float32])
    unreserved = cache.detach()
    with pytest.raises(ValueError, match="cannot be captured"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        layer(token, cache=unreserved)


class Repeating(ShortConvolution):
    def forward(self, *args, **kwargs):
        super().forward(*args, **kwargs)
        return super().forward(*args, **kwargs)


@pytest.mark.parametrize("how", ["hook", "subclass"])
@torch.no_grad()
def test_a_convolution_that_runs_twice_finds_the_same_history(how):
    layer, x = make_layer(**CONVOLUTION).float(), make_input(1, 4).float()
    expected, cache = layer(x)[:, 2:], reserved(layer, x[:, :2])
    if how == "hook":
        layer.k_conv1d.register_forward_hook(
            lambda conv, args, named, _: conv.forward(*args, **named), with_kwargs=True
        )
    else:
        layer.k_conv1d.__class__ = Repeating
    layer.backend = "triton"
    assert_close(feed(layer, cache, x[:, 2:], [1, 1]), expected, TOLERANCE[torch.float32])
