"""cascade_attention against attention over the concatenated keys in float64."""

import random

import pytest
import torch

from fla_layers.ops import KVLevel, attention, cascade_attention
from fla_layers.ops.attention.tables import Slots
from tests.helpers import assert_close
from tests.ops.attention.harness import assert_matches, assert_same_bits, differentiate, draw, table
from tests.ops.cascade.harness import Cascade, Layout, random_layouts


@pytest.mark.parametrize("levels", [1, 2, 3, 4])
def test_random_cascades_in_float64(levels):
    generator = random.Random(levels)
    for _ in range(40):
        window = generator.choice([None, None, 2, 30, 100])
        options = {"value_size": 10, "sink": True, "softcap": 1.5}
        options = {name: x for name, x in options.items() if generator.random() < 0.4}
        Cascade(random_layouts(generator, levels), dtype=torch.float64, window=window, **options).check("torch")


@pytest.mark.parametrize(("levels", "window"), [(1, None), (1, 6), (2, None), (2, 50), (3, 6), (4, None), (4, 50)])
def test_random_cascades_on_the_kernels(levels, window):
    generator = random.Random(f"{levels} {window}")
    Cascade(random_layouts(generator, levels), 2, 1, window=window).check("triton")


@pytest.mark.parametrize("size", [32, 72, 96, 136])
def test_groups_with_no_prefix_or_no_suffix_and_one_kv_head(backend, size):
    layouts = [Layout([2, 3], [70, 0]), Layout([1, 1, 2, 1], [0, 5, 9, 0], causal=True)]
    Cascade(layouts, heads=4, kv_heads=1, size=size, dtype=torch.float16).check(backend)


@pytest.mark.parametrize("page_size", [1, 16, 24, 256])
def test_decoding_from_pages_with_the_prefix_split(backend, page_size):
    layouts = [Layout([3], [600], page_size=page_size), Layout([1, 1, 1], [1, 17, 64], page_size=page_size)]
    cascade = Cascade(layouts, 2, 1)
    results = cascade.solve(backend=backend)
    assert_matches(results, cascade.truth(), torch.float32)
    assert_same_bits(results, cascade.solve(backend=backend))


@pytest.mark.parametrize(("window", "softcap"), [(None, None), (20, 1.5)])
def test_a_sink_counts_once_over_levels_and_splits(backend, window, softcap):
    layouts = [Layout([2, 1], [520, 0]), Layout([1, 1, 1], [3, 17, 0], causal=True, page_size=16)]
    Cascade(layouts, 2, 1, window=window, value_size=10, sink=True, softcap=softcap).check(backend)


def test_gradients_add_up_where_groups_share_a_page(backend):
    tensors = {"q": draw(2, 2, 24), "k": draw(3, 8, 1, 24), "v": draw(3, 8, 1, 24)}
    pages = table([[2, 0], [2, 1]])

    def paged(q, k, v):
        return cascade_attention(
            q, [KVLevel(k, v, table([0, 1, 2]), table([0, 16, 32]), False, pages)], backend=backend
        )

    def copied(q, k, v):
        return [x[:, 0] for x in attention(q[:, None], k[pages].flatten(1, 2), v[pages].flatten(1, 2))]

    assert_matches(differentiate(paged, tensors), differentiate(copied, tensors, wide=True), torch.float32)


def test_keys_and_values_in_one_pool(backend):
    q, pool = draw(2, 4, 24), draw(5, 2, 16, 2, 24)
    tables = table([0, 2]), table([0, 40]), False, table([[4, 0, 2]])
    output, _ = cascade_attention(q, [KVLevel(pool[:, 0], pool[:, 1], *tables)], backend=backend)
    k, v = pool[[4, 0, 2]].double().transpose(0, 1).flatten(1, 2)[:, None, :40]
    assert_close(output, attention(q[None].double(), k, v)[0][0], 1e-4)


def test_levels_may_differ_in_kv_heads(backend):
    q, k, v = draw(3, 4, 24), draw(30, 1, 24), draw(30, 1, 24)
    own = KVLevel(k[20:].expand(-1, 2, -1), v[20:].expand(-1, 2, -1), table([0, 3]), table([0, 10]))
    output, _ = cascade_attention(q, [KVLevel(k[:20], v[:20], table([0, 3]), table([0, 20])), own], backend=backend)
    assert_close(output, attention(*(x[None].double() for x in (q, k, v)))[0][0], 1e-4)


@pytest.mark.parametrize("page_size", [None, 4])
@pytest.mark.parametrize("queries", [0, 3])
def test_no_keys_at_all(backend, page_size, queries):
    results = Cascade([Layout([queries], [0], page_size=page_size)] * 2).solve(backend=backend)
    assert results["output"].shape == (queries, 4, 24)
    assert (results.pop("lse") == -torch.inf).all()
    assert not any(x.any() for x in results.values())


@pytest.mark.parametrize("page_size", [None, 4])
def test_keys_that_have_left_the_window_are_not_read(backend, page_size):
    layouts = [Layout([2], [30], page_size=page_size), Layout([1, 1], [20, 50], True, page_size)]
    cascade = Cascade(layouts, window=4)
    expected = cascade.truth()
    for name in "kv":
        cascade.tensors[f"{name}0"].fill_(torch.nan)
        cascade.tensors[f"{name}1"].flatten(0, -3)[layouts[1].slots[[*range(16), *range(20, 66)]]] = torch.nan
    assert_matches(cascade.solve(backend=backend), expected, torch.float32)


def test_the_backward_pass_copies_only_the_keys_that_host_boundaries_name(monkeypatch, backend):
    cascade, copied, gather = Cascade([Layout([1, 1], [20, 5], page_size=4)]), [], Slots.gather
    level = cascade.layouts[0].tables
    level |= {"cu_seqlens_k": level["cu_seqlens_k"].cpu(), "page_table": level["page_table"].repeat(1, 50)}
    monkeypatch.setattr(Slots, "gather", lambda slots, level: copied.append(len(slots.page)) or gather(slots, level))
    cascade.check(backend)
    assert copied == [25]
