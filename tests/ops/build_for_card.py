"""Compiles kernels for a card that need not be there, and prints what they use as JSON lines.

Usage: python -m tests.ops.build_for_card sm_86 gla:bfloat16:128:256 ...   (family:dtype:sizes)
A case such as gla:bfloat16:128:256/sweep_kernel/2 builds only the second launch of that kernel.
It runs in its own process because Triton cannot both interpret and compile in one.
"""

import argparse
import json
import os
from collections import Counter
from functools import partial
from types import SimpleNamespace
from unittest import mock

os.environ.pop("TRITON_INTERPRET", None)

import torch
import triton
from triton._C.libtriton import llvm, nvidia
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend

from fla_layers import ops
from fla_layers.ops.attention import kernels as attention_kernels
from fla_layers.ops.attention import records
from fla_layers.ops.cumsum.kernels import bind_scan
from fla_layers.ops.cumsum.records import Task
from fla_layers.ops.merge.plan import merge_backward
from fla_layers.ops.merge.records import Backward as MergeBackward
from fla_layers.ops.recurrence import tiles as recurrence_tiles
from fla_layers.ops.sparse import kernels as sparse_kernels
from fla_layers.ops.sparse.pattern import Band, Part, SparsePattern
from fla_layers.ops.sparse.records import (
    Pooling,
    PoolingBackward,
    QueryGradients,
    RingPooling,
    Rotating,
    Rows,
    Scoring,
    Writing,
)
from fla_layers.runtime import backend, gpu
from fla_layers.runtime.op import forget_plans
from fla_layers.runtime.sequences import Sequences
from tests.ops.barriers import refuse_overlaid_barriers
from tests.ops.cumsum.tilings import every_tiling
from tests.ops.fused.launches import launch_fused
from tests.ops.shared_memory import LIMITS

CARDS = {
    "sm_80": (GPUTarget("cuda", 80, 32), gpu.GpuInfo(108, LIMITS["sm_80"])),
    "sm_86": (GPUTarget("cuda", 86, 32), gpu.GpuInfo(84, LIMITS["sm_86"])),
    "sm_90": (GPUTarget("cuda", 90, 32), gpu.H100),
    "sm_100": (GPUTarget("cuda", 100, 32), gpu.GpuInfo(148, LIMITS["sm_100"], tensor_memory=True)),
    "gfx942": (GPUTarget("hip", "gfx942", 64), gpu.GpuInfo(304, LIMITS["gfx942"], nvidia=False)),
}


def launch_gla(dtype, key_size, value_size):
    """Packed, split into segments and with both states: the form of each kernel that does the most."""
    q, v = (torch.empty(1, 4096, 2, size, dtype=dtype) for size in (key_size, value_size))
    state = torch.empty(2, 2, key_size, value_size)
    arguments, options = (q.requires_grad_(), q, v, q, 1.0, state, True), {"cu_seqlens": torch.tensor([0, 7, 4096])}
    torch.autograd.grad(ops.chunk_gla(*arguments, **options, backend="triton"), q, [v, state])
    ops.fused_recurrent_gla(*arguments, **options, backend="triton")
    many = torch.empty(128, 64, 2, key_size, dtype=dtype)
    if key_size == value_size == 64:
        ops.chunk_gla(many, many, many, many, output_final_state=True, backend="triton")


def launch_delta(op, dtype, key_size, value_size):
    """As for GLA, with grouped heads."""
    q, v = torch.empty(1, 4096, 1, key_size, dtype=dtype), torch.empty(1, 4096, 2, value_size, dtype=dtype)
    g, state = torch.empty(1, 4096, 2, *[key_size] * (op is ops.chunk_kda)), torch.empty(2, 2, key_size, value_size)
    options = {"initial_state": state, "output_final_state": True, "cu_seqlens": torch.tensor([0, 7, 4096])}
    if op is not ops.chunk_gla:
        options |= {"beta": v[..., 0], "use_qk_l2norm_in_kernel": True}
    torch.autograd.grad(op(q.requires_grad_(), q, v, g, **options, backend="triton"), q, [v, state])


def launch_plain(launch, *arguments):
    """As on a release of Triton whose Gluon is unknown."""
    with mock.patch.object(recurrence_tiles, "has_known_gluon", lambda: False):
        launch(*arguments)


def launch_attention(dtype, key_size, value_size, softcap=None):
    """Each tile of the forward pass with and without pages, and the backward pass."""
    q, k, v = (torch.empty(1, 256, 2, size, dtype=dtype) for size in (key_size, key_size, value_size))
    levels = []
    for groups in (1, 8, 256):
        boundaries = torch.arange(groups + 1)
        level = records.AttentionLevel(k, v, boundaries, boundaries, True, None, boundaries, boundaries)
        levels += [level, level._replace(k=k[:, :16], v=v[:, :16], page_table=torch.zeros(groups, 4).int())]
    inputs = records.Inputs(q, levels, torch.empty(2), 100, 1.0, "triton", softcap=softcap)
    output, lse = attention_kernels.bind_forward(inputs)(inputs)
    results = records.Results(output, lse, output, lse)
    attention_kernels.bind_backward(inputs, levels[0], torch.float32)(inputs, levels[0], results)


def launch_merges(dtype):
    """At each width: two states, more of them in few rows and in many, and the kernels that take one state or two."""
    for size in (2**power for power in range(4, 14)):
        for rows, states in [(1, 2), (1, 3), (2**22 // size, 3)][: 3 if size <= 512 else 1]:
            v, s = torch.empty(rows, states, 2, size, dtype=dtype), torch.empty(rows, states, 2)
            ops.merge_states(v, s, backend="triton")
        ops.merge_state_in_place(v[0], s[0], v[0], s[0], s[0, :, 0].bool(), backend="triton")
        merge_backward(MergeBackward(v[0], s[0], v[0, 0], "triton"))


def launch_scan(task):
    bind_scan(task, task.x.device)(task.x, torch.empty_like(task.x), task.sequences.boundaries, None)


def launch_scans(dtype, inner):
    """A tile for short chunks, for long ones and for the look-back; then the two that norm."""
    one_tile = 4096 // triton.next_power_of_2(inner) // max(dtype.itemsize // 4, 1)
    forms = [(2**16, {"chunk_size": size}) for size in (64, 2048, None)]
    for length, options in [*forms, (one_tile, {"normed": True}), (2**16, {"normed": True})]:
        x = torch.empty(1, length, inner, dtype=dtype)
        launch_scan(Task(x, dtype, Sequences(1, length), **options))


def launch_every_scan(dtype):
    for example in every_tiling(["nvidia" if gpu.gpu_info(torch.device("cpu")).nvidia else "other"]).values():
        if example.dtype == dtype:
            launch_scan(example.task("cpu"))


def launch_sparse(dtype, size):
    """Over a band, and over lists of keys and of blocks for many heads and few. Past 256, keys are their own values."""
    k = torch.empty(1, 16, 1, size, dtype=dtype)
    blocks = torch.zeros(1, 16, 1, 16, dtype=torch.int32)
    forms = [
        (64, SparsePattern(Band(rate=4))),
        *((h, SparsePattern(blocks=blocks, block_size=b)) for h in (64, 16) for b in (1, 128)),
    ]
    for heads, pattern in forms:
        q, lse = torch.empty(1, 16, heads, size, dtype=dtype), torch.empty(1, 16, heads)
        parts = [Part(k, None, pattern)] * (pattern.block_size == 1) + [Part(k, k, pattern)] * (size <= 256)
        for part in parts:
            sparse_kernels.bind_attend(q, part, 1.0)(q, part, lse[0, 0], 1.0)
            backward = sparse_kernels.bind_attend_backward(q, part, True)
            backward(q, part, records.Results(q, lse, q, lse), 1.0, QueryGradients(q, lse), True)
        sums = sparse_kernels.head_sums(Scoring("softmax", q, lse, Part(k, None, pattern), 1.0), 0.0)
        if size <= 256:
            scoring = Scoring("relu", q, lse, Part(k, None, pattern), 1.0)
            sparse_kernels.head_sums_backward(scoring, sums, QueryGradients(q, lse), k.float())
    if size <= 256:
        sparse_kernels.block_peaks(q, Part(k, None, SparsePattern()), 8)


def launch_sparse_stages(dtype):
    """The kernels without matrix products, each with its small tile and its large one."""
    counts = torch.zeros(16, dtype=torch.int64)
    for width, size in ((64, 4), (4096, 128)):
        scores, bias = torch.zeros(16, width, dtype=dtype), torch.empty(size, width)
        sparse_kernels.top_k(scores, counts, 16)
        sparse_kernels.divergence(*[scores.float()[None, :, None]] * 2, None)
        rows, lists = (
            Rows(scores, counts, size, "triton", width // size),
            Rows(scores.int(), counts, size, "triton", 16),
        )
        sparse_kernels.bind_block_argmax(rows)(rows)
        sparse_kernels.bind_block_positions(lists)(lists)
        tokens = torch.zeros(1, 16 * size, width, dtype=dtype)
        pooling = Pooling(tokens, tokens, bias, None, 16, 2, "triton")
        pooled, lse = sparse_kernels.bind_compress(pooling)(pooling)
        task = PoolingBackward(pooling, pooled, pooled, lse)
        sparse_kernels.bind_compress_backward(task)(task)
        sparse_kernels.step_lists(scores.float()[:, None, None], counts, 16, size, size > 4)
        ring = RingPooling(tokens, tokens, bias, counts, counts, 2, "triton")
        sparse_kernels.bind_pool_ring(ring)(ring)
        writing = Writing([tokens] * 2, [scores[:, None]] * 2, counts, counts, 2 * size, 1, "triton")
        sparse_kernels.bind_write_items(writing)(writing)
        heads, rates = torch.zeros(16, 1, 2, 512, dtype=dtype), torch.zeros(32, dtype=torch.float64)
        rotating = Rotating(heads, counts, rates, heads[0, 0, 0], 1e-6, True, size > 4, 1.0, 0, False)
        sparse_kernels.bind_rotate_heads(rotating)(rotating)


LAUNCHES = {
    "gla": launch_gla,
    "gated-delta": partial(launch_delta, ops.chunk_gated_delta_rule),
    "kda": partial(launch_delta, ops.chunk_kda),
    "mamba2": partial(launch_delta, ops.chunk_gla),
    "attention": launch_attention,
    "merges": launch_merges,
    "scans": launch_scans,
    "every-scan": launch_every_scan,
    "sparse": launch_sparse,
    "sparse-stages": launch_sparse_stages,
    "fused": launch_fused,
}
LAUNCHES |= {f"plain-{family}": partial(launch_plain, LAUNCHES[family]) for family in ("gla", "gated-delta", "kda")}


class Lowered(Exception):
    """Carries a kernel out of the compiler after Triton's own passes, which settle its memory."""


def _stop_before_llvm(module, _context):
    raise Lowered(module.get_int_attr("ttg.shared"), module.get_int_attr("ttg.tensor_memory_size"))


def _stop_after_conversion():
    """The passes that follow the conversion to LLVM's dialect only tidy its output, which is very long."""
    make_llir, convert = CUDABackend.make_llir, nvidia.passes.ttgpuir.add_to_llvmir

    def shortened(compiler, module, *args):
        def convert_and_stop(passes, *options):
            convert(passes, *options)
            passes.run(module, "make_llir")
            _stop_before_llvm(module, None)

        with mock.patch.object(nvidia.passes.ttgpuir, "add_to_llvmir", convert_and_stop):
            return make_llir(compiler, module, *args)

    CUDABackend.make_llir = shortened


def build(card_name, launch, only, report):
    """Compiles what `launch()` would have run, by names such as "sweep_kernel/2" for that kernel's second launch."""
    target, facts = CARDS[card_name]
    launches, run = Counter(), triton.JITFunction.run
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0)
    )

    def compile_only(kernel, /, *args, warmup, **kwargs):
        launches[kernel.__name__] += 1
        name = f"{kernel.__name__}/{launches[kernel.__name__]}"
        if only in (None, name):
            try:
                metadata = run(kernel, *args, warmup=True, **kwargs).metadata
                report(name, metadata.shared, getattr(metadata, "tmem_size", None))
            except Lowered as lowered:
                report(name, *lowered.args)

    forget_plans()
    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(gpu, "_query", lambda _: facts),
        mock.patch.object(backend, "obstacle_to_kernels", lambda _: None),
    ):
        launch()


def _print_use(case, name, shared_memory, tensor_memory):
    use = {"shared_memory": shared_memory, "tensor_memory": tensor_memory or 0}
    print(json.dumps({"build": f"{case}/{name}", **use}), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("card", choices=CARDS)
    parser.add_argument("requests", nargs="+")
    parser.add_argument("--no-binary", action="store_true", help="stop before LLVM and ptxas, which take most time")
    options = parser.parse_args()
    refuse_overlaid_barriers()
    if options.no_binary:
        llvm.to_module = _stop_before_llvm
        if options.card == "sm_86":  # later cards have passes of their own after it
            _stop_after_conversion()
    # Nothing here reads line numbers or the stages on the way to the binary, and both take time.
    triton.knobs.compilation.disable_line_info = triton.knobs.compilation.store_binary_only = True
    for request in options.requests:
        case, _, only = request.partition("/")
        family, dtype, *sizes = case.split(":")
        launch = partial(LAUNCHES[family], getattr(torch, dtype), *map(int, sizes))
        build(options.card, launch, only or None, partial(_print_use, case))


if __name__ == "__main__":
    main()
