"""Errors, torch.compile and the registered op."""

import pytest
import torch

from fla_layers.ops import KVLevel, cascade_attention
from fla_layers.ops.attention import AttentionLevel, Inputs
from fla_layers.runtime.records import to_arguments
from tests.ops.attention.harness import assert_same_bits, draw, table
from tests.ops.cascade.harness import Cascade, Layout

Q, KEYS, PAGES = torch.zeros(4, 2, 8), torch.zeros(10, 1, 8), torch.zeros(3, 4, 1, 8)
LEVEL = KVLevel(KEYS, KEYS, torch.tensor([0, 1, 4]), torch.tensor([0, 3, 10]))
PAGED = {"k": PAGES, "v": PAGES, "page_table": torch.tensor([[0, -1], [1, 2]])}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"k": KEYS[None]}, ValueError, r"k has shape .* expected \[keys, kv_heads, key_size=8\]"),
        ({"v": KEYS[:9]}, ValueError, "v has shape .* expected that of k"),
        ({"v": KEYS[..., :4]}, ValueError, "v has head size 4, expected 8"),
        ({"k": KEYS.half()}, TypeError, "k and .* have dtypes"),
        ({"causal": 1}, TypeError, "causal is 1, expected True or False"),
        ({"cu_seqlens_q": [0, 1, 4]}, TypeError, "cu_seqlens_q must be a tensor"),
        ({"cu_seqlens_q": torch.tensor([0, 1, 3])}, ValueError, "cu_seqlens_q runs from 0 to 3"),
        ({"cu_seqlens_k": torch.tensor([0, 10])}, ValueError, "cu_seqlens_k has shape .*boundaries=3"),
        ({"cu_seqlens_k": torch.tensor([0, 11, 10])}, ValueError, "cu_seqlens_k falls from 11 to 10"),
        ({"used_keys": torch.tensor([4, 4])}, ValueError, "used_keys is 4 for group 0, expected from 0 to its 3"),
        ({"used_keys": torch.tensor([1])}, ValueError, "used_keys has shape .*groups=2"),
        ({"page_table": PAGED["page_table"]}, ValueError, r"k has shape .* expected \[pages, page_size"),
        (PAGED | {"page_table": torch.tensor([[0, 1]])}, ValueError, "page_table has shape .*groups=2"),
        (PAGED | {"page_table": torch.tensor([[0], [1]])}, ValueError, "cu_seqlens_k gives a group 7 keys"),
        (PAGED | {"page_table": torch.tensor([[0, 0], [1, 3]])}, ValueError, "page_table names page 3"),
    ],
)
def test_a_bad_level_is_named(change, error, message):
    with pytest.raises(error, match=r"levels\[1\]\." + message):
        cascade_attention(Q, [LEVEL._replace(**PAGED), LEVEL._replace(**change)])


@pytest.mark.parametrize(
    ("q", "levels", "error", "message"),
    [
        (Q[None], [LEVEL], ValueError, r"q has shape .* expected \[tokens, heads"),
        (Q, LEVEL, TypeError, "levels must be a list of KVLevel"),
        (Q, [], ValueError, "levels is empty"),
        (Q, [tuple(LEVEL)], TypeError, r"levels\[0\] must be a KVLevel"),
    ],
)
def test_bad_arguments_are_named(q, levels, error, message):
    with pytest.raises(error, match=message):
        cascade_attention(q, levels)


def test_compiled_equals_eager_at_changing_lengths(backend):
    torch.compiler.reset()
    compiled = torch.compile(cascade_attention, fullgraph=True)
    for index, (rows, prefix) in enumerate([(3, 100), (5, 150), (6, 200)]):
        layouts = [Layout([rows], [prefix], page_size=16), Layout([1] * rows, [9] * rows, True, spare=2)]
        cascade = Cascade(layouts, 2, 1, window=50)
        with torch.compiler.set_stance("fail_on_recompile" if index == 2 else "default"):
            assert_same_bits(cascade.solve(compiled, backend), cascade.solve(backend=backend))


def test_registration(backend):
    q, *keys = (draw(*shape, 2, 24).requires_grad_() for shape in [(3,), (4, 8), (4, 8), (9,), (9,)])
    levels = [
        AttentionLevel(*keys[:2], table([0, 3]), table([0, 12]), page_table=table([[3, 1]])),
        AttentionLevel(*keys[2:], table([0, 1, 3]), table([0, 4, 9]), causal=True),
    ]
    arguments = to_arguments(Inputs(q, levels, None, 8, 0.5, backend))
    torch.library.opcheck(torch.ops.fla_layers.cascade_attention, tuple(arguments))


def test_exports_with_any_length():
    class Shared(torch.nn.Module):
        def forward(self, q, k, boundaries_q, boundaries_k):
            level = KVLevel(k, k, boundaries_q, boundaries_k)
            return cascade_attention(q, (level, level._replace(causal=True)))[0]

    short, long = ((draw(n, 2, 8), draw(n + 2, 1, 8), table([0, n]), table([0, n + 2])) for n in (5, 9))
    lengths = [{0: torch.export.Dim("queries")}, {0: torch.export.Dim("keys")}, None, None]
    assert torch.equal(torch.export.export(Shared(), short, dynamic_shapes=lengths).module()(*long), Shared()(*long))
