"""Tables on a GPU are checked there by the rules that hold on the CPU."""

import random
import subprocess
import sys
from itertools import pairwise

import pytest
import torch

from fla_layers.ops import KVLevel, cascade_attention, chunk_local_cumsum
from fla_layers.ops.attention import AttentionLevel
from fla_layers.ops.attention.tables import are_valid
from fla_layers.ops.cumsum.checks import assert_indices
from fla_layers.runtime.checks import assert_on_device
from tests.helpers import DEVICE


def is_accepted(call, error):
    try:
        call()
    except error:
        return False
    return True


def with_a_change(draw, tables):
    tables = [torch.tensor(table) for table in tables]
    changed = draw.choice(tables).view(-1)
    changed[draw.randrange(len(changed))] += draw.choice([-4, -1, 0, 1, 4])
    return tables


def is_a_level(k, _, of_q, of_k, causal, pages, used):
    """The rules in plain Python, for 5 queries and rows of two pages."""
    of_q, of_k, used = of_q.tolist(), of_k.tolist(), used.tolist()
    rooms = [end - start for start, end in pairwise(of_k)]
    if of_q != sorted(of_q) or (of_q[0], of_q[-1], of_k[0]) != (0, 5, 0):
        return False
    if not all(0 <= count <= room for count, room in zip(used, rooms, strict=True)):
        return False
    if pages is None:
        return of_k[-1] == len(k)
    size, rows = k.shape[1], zip(pages.tolist(), used, strict=True)
    return max(rooms) <= 2 * size and all(0 <= row[key // size] < len(k) for row, count in rows for key in range(count))


@pytest.mark.parametrize("paged", [False, True])
def test_the_device_and_the_host_agree_on_a_level(paged):
    draw, verdicts = random.Random(0), set()
    q, k = torch.randn(5, 1, 4), torch.randn(*((4, 3) if paged else (9,)), 1, 4)
    for _ in range(100):
        of_q, of_k, used, pages = with_a_change(
            draw, [[0, 2, 2, 5], [0, 5, 6, 9], [4, 0, 3], [[3, 1], [-1, 9], [0, 7]]]
        )
        level = KVLevel(k, k, of_q, of_k, page_table=pages if paged else None, used_keys=used)
        verdicts.add(verdict := is_accepted(lambda level=level: cascade_attention(q, [level]), ValueError))
        assert are_valid(AttentionLevel(*level), 5) == verdict == is_a_level(*level), level[2:]
    assert verdicts == {False, True}


def test_the_device_and_the_host_agree_on_a_table_of_chunks():
    draw, verdicts, g, offsets = random.Random(0), set(), torch.randn(1, 40, 1), torch.tensor([0, 17, 17, 40])
    for _ in range(60):
        (indices,) = with_a_change(draw, [draw.sample([[0, 0], [0, 1], [2, 0], [2, 1]], draw.choice([3, 4, 4]))])
        verdict = is_accepted(lambda x=indices: chunk_local_cumsum(g, 16, False, offsets, x, False), ValueError)
        assert is_accepted(lambda x=indices: assert_indices(x, offsets, 16, g.device), RuntimeError) == verdict
        verdicts.add(verdict)
    assert verdicts == {False, True}


@pytest.mark.parametrize("chunk_size", [2**31 - 1, 2**40])
def test_a_chunk_size_may_exceed_what_the_tables_hold(chunk_size):
    offsets, indices = torch.tensor([0, 2, 5], device=DEVICE).int(), torch.tensor([[0, 0], [1, 0]], device=DEVICE).int()
    assert_indices(indices, offsets, chunk_size, offsets.device)
    sums = chunk_local_cumsum(torch.ones(1, 5, 1, device=DEVICE), chunk_size, False, offsets, indices, False)
    assert sums.flatten().tolist() == [1, 2, 1, 2, 3]


def test_a_table_is_checked_again_only_if_it_or_a_size_has_changed():
    checks = []

    def check(table, size):
        assert_on_device(lambda: checks.append(size) or torch.tensor(True), "wrong", [table], size)

    table = torch.zeros(3)
    for size in (1, 1, 2, 1):
        check(table, size)
    check(table.add_(1), 1)
    assert checks == [1, 2, 1]
    for _ in range(20):  # the same id comes again and again
        check(torch.zeros(3), 3)
    assert checks.count(3) == 20


BAD_CALL = """
import torch
from fla_layers import GatedLinearAttention
from fla_layers.ops import *
torch.set_default_device("cuda")
x, good, bad = torch.zeros(1, 4, 1, 16), torch.tensor([0, 4]), torch.tensor([1, 3])
layer = GatedLinearAttention(16, num_heads=1, backend="torch")
{}
torch.cuda.synchronize()
"""


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("layer(x[:, :, 0], torch.tensor([[1, 1, 2, 2]]))", "attention_mask holds other values"),
        ("chunk_gla(x, x, x, x, cu_seqlens=bad)", "cu_seqlens must rise from 0"),
        ("torch.compile(layer, backend='aot_eager')(x[:, :, 0], None, bad)", "cu_seqlens must rise from 0"),
        ("for t in good, bad: cascade_attention(x[0], [KVLevel(x[0], x[0], good, t)])", "KVLevel's boundaries must"),
    ],
)
def test_the_gpu_names_what_is_wrong(call, message):
    result = subprocess.run([sys.executable, "-c", BAD_CALL.format(call)], capture_output=True, text=True)
    assert result.returncode and "Assertion" in result.stderr and message in result.stderr, result.stderr
