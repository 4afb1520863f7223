"""The two compressors, heavily compressed attention and the grouped projection."""

import pytest
import torch

from fla_layers.ops import (
    compressed_sparse_attention_compress,
    grouped_output_projection,
    heavily_compressed_attention,
    heavily_compressed_attention_compress,
)
from tests.helpers import TOLERANCE, assert_close
from tests.ops.covering import covering
from tests.ops.sparse import oracle
from tests.ops.sparse.harness import check, draw, solve, table

COMPRESSORS = {
    1: (heavily_compressed_attention_compress, oracle.hca_compress),
    2: (compressed_sparse_attention_compress, oracle.csa_compress),
}
each_compressor = pytest.mark.parametrize("streams", COMPRESSORS, ids=["hca", "csa"])


def pooling_inputs(batch, time, block, channels):
    return {"values": draw(batch, time, channels), "logits": draw(batch, time, channels), "bias": draw(block, channels)}


def attention_inputs(batch, time, heads, size, block, window=None, sink=False):
    inputs = {"q": draw(batch, time, heads, size), "entries": draw(batch, time // block, size)}
    inputs |= {"tokens": draw(batch, time, size)} if window else {}
    return inputs | ({"sink": 1 + draw(heads)} if sink else {})


@covering(6, sizes=[(11, 3, 260), (4, 1, 5), (12, 4, 1), (95, 40, 70), (2, 3, 5)], streams=list(COMPRESSORS))
def test_compressors(backend, streams, sizes):
    time, block, size = sizes
    check(*COMPRESSORS[streams], pooling_inputs(2, time, block, streams * size), backend=backend)


@each_compressor
@pytest.mark.parametrize(("block", "boundaries"), [(3, [0, 0, 7, 7, 8, 14, 16, 25, 25]), (40, [0, 39, 125, 170])])
def test_compressors_restart_in_each_sequence(backend, streams, block, boundaries):
    inputs = pooling_inputs(1, boundaries[-1], block, streams * 6) | {"cu_seqlens": table(boundaries)}
    check(*COMPRESSORS[streams], inputs, backend=backend)


@each_compressor
def test_compressors_take_logits_far_from_zero(backend, streams):
    inputs = pooling_inputs(1, 80, 40, streams * 6)
    inputs["logits"] += 200 * draw(streams * 6).sign()
    inputs["logits"][:, 1:35] = -torch.inf
    check(*COMPRESSORS[streams], inputs, backend=backend)


@each_compressor
def test_a_ragged_tail_is_never_read(backend, streams):
    inputs = pooling_inputs(2, 8, 3, streams * 6)
    inputs["values"][:, 6:] = inputs["logits"][:, 6:] = torch.nan
    check(*COMPRESSORS[streams], inputs, backend=backend)


def test_the_first_stream_goes_to_the_next_entry(backend):
    values = table([[[10, 1], [20, 3], [30, 5], [40, 7]]], torch.float32)
    entries = compressed_sparse_attention_compress(values, 0 * values, 0 * values[0, :2], backend=backend)
    assert entries.flatten().tolist() == pytest.approx([(1 + 3) / 2, (10 + 20 + 5 + 7) / 4])


@covering(4, window=[None, 5], sink=[False, True], see_own_block=[False, True])
def test_attention(backend, window, sink, see_own_block):
    options = {"block_size": 3, "window": window, "see_own_block": see_own_block}
    check(
        heavily_compressed_attention,
        oracle.hca,
        attention_inputs(2, 13, 3, 24, 3, window, sink),
        backend=backend,
        **options,
    )


@pytest.mark.parametrize(
    ("time", "heads", "size", "block", "window"),
    [(70, 1, 8, 1, 40), (135, 1, 24, 2, 1), (5, 40, 8, 2, 10**12), (9, 2, 512, 2, 3), (9, 2, 300, 4, 3)],
)
def test_attention_across_tiles(backend, time, heads, size, block, window):
    inputs = attention_inputs(1, time, heads, size, block, window, sink=True)
    check(heavily_compressed_attention, oracle.hca, inputs, backend=backend, block_size=block, window=window, scale=0.1)


@pytest.mark.parametrize(("window", "sink"), [(None, False), (None, True), (3, True)])
def test_attention_before_the_first_entry(backend, window, sink):
    inputs = attention_inputs(2, 5, 2, 8, 40, window, sink)
    check(heavily_compressed_attention, oracle.hca, inputs, backend=backend, block_size=40, window=window)


@pytest.mark.parametrize("count", [2, 9])
def test_attention_to_fewer_or_more_entries_than_blocks(backend, count):
    inputs = attention_inputs(2, 13, 2, 8, 3) | {"entries": draw(2, count, 8)}
    check(heavily_compressed_attention, oracle.hca, inputs, backend=backend, block_size=3)


@pytest.mark.parametrize("see_own_block", [False, True])
def test_packed_attention(backend, see_own_block):
    inputs = attention_inputs(1, 50, 2, 8, 3, 4, sink=True) | {"cu_seqlens": table([0, 0, 7, 7, 8, 44, 50, 50])}
    options = {"block_size": 3, "window": 4, "see_own_block": see_own_block}
    check(heavily_compressed_attention, oracle.hca, inputs, backend=backend, **options)


def test_packed_stages_equal_separate_runs(backend):
    def stages(q, values, logits, bias, **options):
        entries = heavily_compressed_attention_compress(values, logits, bias, backend=backend, **options)
        return heavily_compressed_attention(q, entries, 3, backend=backend, **options)[0]

    def separately(q, values, logits, bias):
        parts = zip(*(x.split([8, 2, 7], 1) for x in (q, values, logits)), strict=True)
        return torch.cat([stages(*part, bias) for part in parts], 1)

    inputs = pooling_inputs(1, 17, 3, 8) | {"q": draw(1, 17, 2, 8)}
    expected = solve(separately, inputs)
    for name, x in solve(stages, inputs, cu_seqlens=table([0, 8, 10, 17])).items():
        assert_close(x, expected[name], TOLERANCE[torch.float32], name)


@pytest.mark.parametrize("kept", [0, 1], ids=["output", "lse"])
def test_a_loss_on_one_result_alone(backend, kept):
    def only(function):
        return lambda **arguments: function(**arguments)[kept]

    inputs = attention_inputs(1, 9, 2, 8, 2, 3, sink=True)
    check(only(heavily_compressed_attention), only(oracle.hca), inputs, backend=backend, block_size=2, window=3)


@covering(6, dtype=[torch.float16, torch.float32, torch.float64], groups=[1, 3, 6], final=[False, True])
def test_grouped_projection(dtype, groups, final):
    inputs = {"heads": draw(2, 5, 6, 8), "weight_group": draw(groups, 48 // groups, 7)}
    inputs |= {"weight_final": draw(groups * 7, 11)} if final else {}
    check(grouped_output_projection, oracle.grouped_projection, inputs, dtype)


@pytest.mark.parametrize("rows", [(0, 5), (2, 0)])
def test_grouped_projection_of_nothing(rows):
    assert grouped_output_projection(draw(*rows, 6, 8), draw(3, 16, 7), draw(21, 11)).shape == (*rows, 11)
