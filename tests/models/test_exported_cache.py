"""An exported graph takes `cache.for_export()`, and continues the text as the eager model does."""

import io
from copy import deepcopy

import pytest
import torch
from torch.export import Dim, export
from torch.utils._pytree import tree_leaves, tree_map

from fla_layers.layers import LevelCache
from fla_layers.layers.caches.static import StaticKeys
from fla_layers.models.compat import CACHE_NAME
from tests.helpers import DEVICE, TOLERANCE, assert_close
from tests.models.support import EXACT, HYBRID, SOFTMAX, STEPPED_MIXERS, make_model, make_tokens

CLOSE = TOLERANCE[torch.float32]
MIXERS = {"recurrent": ["gla", *STEPPED_MIXERS], "hybrid": ["gla", *SOFTMAX]}


def model_of(name, dtype=torch.float32):
    return make_model(dtype, mixers=MIXERS[name], num_hidden_layers=len(MIXERS[name]))


def padded_text(length=14):
    tokens = make_tokens(3, length)
    mask = torch.ones_like(tokens, dtype=torch.bool)
    mask[0, :3] = mask[1, 8] = mask[2, :7] = False
    return tokens, mask


@torch.no_grad()
def exact_logits(model, tokens, mask):
    return deepcopy(model).double()(tokens, mask, use_cache=False).logits[mask]


def continued(call, cache, tokens, mask, sizes):
    """The logits of the real tokens, fed so many at a time."""
    logits = []
    for ids, real in zip(tokens.split(sizes, 1), mask.split(sizes, 1), strict=True):
        output = call(ids, real, cache=cache)
        cache = output[CACHE_NAME]
        logits.append(output.logits)
    return torch.cat(logits, 1)[mask]


@pytest.mark.slow_if(lambda name, strict: strict or name == "hybrid")
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", MIXERS)
def test_a_saved_step_continues_any_prompt(name, strict, monkeypatch):
    model, (tokens, mask) = model_of(name), padded_text()
    caches = {n: model(tokens[:, :n], mask[:, :n])[CACHE_NAME].for_export(14) for n in (2, 6)}
    program = export(model, (tokens[:, :1].clone(), mask[:, :1].clone()), {"cache": caches[6]}, strict=strict)
    torch.export.save(program, file := io.BytesIO())
    monkeypatch.setattr(torch, "load", lambda *x, load=torch.load, **kw: load(*x, **kw | {"weights_only": True}))
    step = torch.export.load(io.BytesIO(file.getvalue())).module()
    later = torch.arange(14, device=DEVICE).expand(3, -1)[mask]
    for n in (6, 2, 6):  # neither exporting nor a call changes the cache that it was given
        actual = continued(step, caches[n], tokens[:, n:], mask[:, n:], 1)
        assert_close(actual, exact_logits(model, tokens, mask)[later >= n], CLOSE)


@pytest.mark.parametrize("mixers", [["gla"], pytest.param(MIXERS["recurrent"], marks=pytest.mark.slow)], ids=len)
def test_a_recurrent_prefill_of_any_length_returns_its_cache(mixers):
    model, tokens = make_model(torch.float32, mixers=mixers, num_hidden_layers=len(mixers)), make_tokens(2, 71)
    prefill = export(model, (tokens,), dynamic_shapes=({1: Dim("time")},)).module()
    for n in (1, 2, 70):
        cache = prefill(tokens[:, :n])[CACHE_NAME]
        assert_close(model(tokens[:, n:], cache=cache).logits, model(tokens).logits[:, n:], CLOSE)


@pytest.mark.slow
@pytest.mark.parametrize("name", MIXERS)
def test_one_graph_serves_prompts_and_steps_from_a_cache_of_zeros(name):
    model, (tokens, mask) = model_of(name), padded_text(80)
    cache = model(tokens[:2, :1])[CACHE_NAME].for_export(80)
    rows = {0: Dim("batch")}
    text = rows | {1: Dim("time")}
    shapes = {"input_ids": text, "attention_mask": text, "cache": [rows] * len(tree_leaves(cache))}
    graph = export(model, (tokens[:2], mask[:2]), {"cache": cache}, dynamic_shapes=shapes).module()
    empty = tree_map(lambda x: x.new_zeros(3, *x.shape[1:]), cache)
    assert_close(continued(graph, empty, tokens, mask, [70, 1, 1, 8]), exact_logits(model, tokens, mask), CLOSE)


@pytest.mark.parametrize("window", [None, 1, 4, 100])
@pytest.mark.parametrize("options", [{}, {"scale": 0.7, "softcap": 1.5, "sink": [-1.0, 0.0, 2.0, -torch.inf]}], ids=len)
@torch.no_grad()
def test_static_keys_attend_as_the_levels_that_they_came_from(window, options):
    def call(time):
        q, k, v = (torch.randn(3, time, heads, 8, dtype=torch.float64, device=DEVICE) for heads in (4, 2, 2))
        mask = torch.rand(3, time, device=DEVICE) < 0.7
        return *(x.masked_fill(~mask[..., None, None], torch.nan) for x in (q, k, v)), mask

    options = options | {"window": window}
    if "sink" in options:
        options["sink"] = torch.tensor(options["sink"], dtype=torch.float64, device=DEVICE)
    levels = LevelCache()
    levels.attend(*call(130), **options)
    levels = levels.fork([2, 0, 0])
    levels.attend(*call(1), **options)
    static = StaticKeys.of(levels, 160)
    for tokens in map(call, [1, 9, 1, 1, 17]):
        assert_close(static.attend(*tokens, **options), levels.attend(*tokens, **options), EXACT)
    assert torch.equal(static.lengths, levels.lengths)


def test_a_full_cache_is_an_error():
    model, tokens = make_model(mixers=["cascade"], num_hidden_layers=1).cpu(), make_tokens(2, 4).cpu()
    cache, token = model(tokens)[CACHE_NAME].for_export(5), tokens[:, :1].clone()
    step = export(model, (token,), {"cache": cache}).module()
    cache = step(token, cache=cache)[CACHE_NAME]
    with pytest.raises(RuntimeError, match="the cache is full"):
        step(token, cache=cache)
    with pytest.raises(ValueError, match="the cache is full"):
        model(token, cache=cache)
    with pytest.raises(ValueError, match="a call failed"):
        step(token, cache=cache)


@pytest.mark.parametrize(
    ("mixers", "rollback", "max_length", "message"),
    [
        (HYBRID, 0, None, "max_length is None"),
        (HYBRID, 0, 4, "max_length is 4, expected at least the 5 tokens"),
        (["gla"], 2, None, "rollback=2"),
        (["gla", "neighborhood"], 0, 9, "block 1 has a"),
    ],
)
def test_caches_that_no_graph_can_take_are_refused_by_name(mixers, rollback, max_length, message):
    model = make_model(mixers=mixers)
    model(make_tokens(2, 5), cache=(cache := model.new_cache(rollback)))
    with pytest.raises(ValueError, match=message):
        cache.for_export(max_length)


class HoldsItsCache(torch.nn.Module):
    def __init__(self, model, cache):
        super().__init__()
        self.step = lambda tokens: model(tokens, cache=cache).logits

    def forward(self, tokens):
        return self.step(tokens)


def test_a_cache_that_would_become_a_constant_is_refused_and_unchanged():
    model, tokens = make_model(mixers=HYBRID), make_tokens(2, 5)
    cache = model(tokens[:, :4])[CACHE_NAME]
    with pytest.raises(TypeError, match=r"expected cache.for_export\(\)"):
        export(model, (tokens,), {"cache": cache})
    with pytest.raises(ValueError, match="cache is not an input"):
        export(HoldsItsCache(model, cache.for_export(20)), (tokens,))
    with pytest.raises(ValueError, match="block 1 has softmax attention and an empty cache"):
        export(model, (tokens,), {"use_cache": True})
    assert_close(model(tokens[:, 4:], cache=cache).logits, model(tokens).logits[:, 4:], EXACT)


def test_an_exportable_cache_serves_only_forward_passes():
    model, tokens = make_model(), make_tokens(2, 5)
    cache = model(tokens[:, :4])[CACHE_NAME].for_export()
    for use in (lambda: model.generate(tokens, cache=cache, max_new_tokens=1), cache.get_seq_length, cache.reset):
        with pytest.raises(TypeError, match="came from for_export"):
            use()


def test_the_usual_cache_passes_through_a_pytree_as_itself():
    """As through the hooks of FSDP2 and DDP. A copy would advance in its place."""
    output = make_model()(make_tokens(2, 5))
    assert tree_map(torch.clone, output)[CACHE_NAME] is output[CACHE_NAME]
