"""What each card allows, and the build of each kernel that comes closest to it."""

import json
import re
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
LIMITS = {"sm_80": 163 * 1024, "sm_86": 99 * 1024, "sm_90": 227 * 1024, "sm_100": 227 * 1024, "gfx942": 64 * 1024}
TENSOR_MEMORY_COLUMNS = 512  # only sm_100 has any

# For the cards that `make test` builds for, named as build_for_card names them. `make compile-all` fails, and says what
# to put here, when another is larger.
_ON_BOTH = [
    "gla:bfloat16:512:512/recurrent_kernel/1",
    "gated-delta:float32:128:64/head_prepare_kernel/1",
    "kda:float32:128:64/channel_prepare_kernel/1",
    "kda:float32:128:64/channel_states_kernel/1",
    "kda:float32:128:64/channel_levels_kernel/1",
    "kda:bfloat16:100:72/key_heads_kernel/1",
    "attention:bfloat16:256:256/key_gradients_kernel/1",
    "merges:float32/merge_stack_kernel/1",
    "merges:float32/merge_pair_kernel/1",
    "merges:float32/merge_gradients_kernel/1",
    "scans:float64:64/walk_kernel/2",
    "scans:float64:1/lookback_kernel/1",
    "sparse-stages:float32/block_argmax_kernel/1",
    "sparse-stages:float32/block_positions_kernel/1",
    "sparse-stages:float32/compress_gradients_kernel/1",
    "sparse-stages:float32/compress_kernel/1",
    "sparse-stages:float32/divergence_kernel/1",
    "sparse:bfloat16:512/scatter_kernel/1",
    "sparse-stages:float32/top_k_kernel/2",
    "sparse-stages:float32/step_lists_kernel/2",
    "sparse-stages:float32/pool_ring_kernel/1",
    "sparse-stages:float32/rotate_heads_kernel/1",
    "sparse-stages:float32/write_items_kernel/1",
    "fused:bfloat16/append_kernel/1",
    "fused:bfloat16/checksum_kernel/1",
    "fused:bfloat16/convolution_kernel/1",
    "fused:float32/convolution_backward_kernel/1",
    "fused:bfloat16/cross_entropy_kernel/1",
    "fused:bfloat16/cross_entropy_backward_kernel/1",
    "fused:bfloat16/log_decay_kernel/1",
    "fused:bfloat16/log_decay_backward_kernel/1",
    "fused:bfloat16/low_rank_decay_kernel/1",
    "fused:bfloat16/low_rank_decay_backward_kernel/1",
    "fused:float32/normed_rotary_kernel/1",
    "fused:bfloat16/normed_rotary_backward_kernel/1",
    "fused:bfloat16/projections_kernel/2",
    "fused:float32/rms_norm_kernel/2",
    "fused:bfloat16/rms_norm_backward_kernel/1",
    "fused:bfloat16/step_gates_kernel/1",
    "fused:float32/step_gates_backward_kernel/1",
    "fused:bfloat16/sum_shares_kernel/1",
    "fused:bfloat16/swiglu_kernel/1",
    "fused:bfloat16/swiglu_backward_kernel/1",
]
LARGEST = {
    "sm_86": [
        "gla:float32:128:128/prepare_kernel/1",
        "gla:bfloat16:512:512/sweep_kernel/3",
        "gla:float32:128:128/gradients_kernel/2",
        "gated-delta:bfloat16:64:64/fold_kernel/1",
        "gated-delta:bfloat16:256:512/delta_sweep_kernel/5",
        "gated-delta:bfloat16:256:512/head_gradients_kernel/1",
        "attention:bfloat16:512:512/attention_kernel/5",
        "attention:float32:256:256/query_gradients_kernel/1",
        "sparse:float32:256/block_peaks_kernel/1",
        "sparse:float32:256/head_sums_kernel/1",
        "sparse:bfloat16:64/index_key_gradients_kernel/1",
        "sparse:bfloat16:64/index_query_gradients_kernel/1",
        "sparse:float32:256/sparse_key_gradients_kernel/2",
        "sparse:bfloat16:512/sparse_outputs_kernel/1",
        "sparse:float32:256/sparse_query_gradients_kernel/1",
        *_ON_BOTH,
    ],
    "sm_90": [
        "gla:float32:128:128/prepare_kernel/2",
        "gla:bfloat16:250:100/sweep_kernel/2",
        "gla:bfloat16:250:100/gradients_kernel/1",
        "gla:bfloat16:64:64/hopper_gla_prepare_kernel/1",
        "gla:bfloat16:192:96/hopper_gla_sweep_kernel/6",
        "gla:bfloat16:64:64/hopper_gla_gradients_kernel/1",
        "gla:bfloat16:64:64/hopper_gla_single_pass_kernel/1",
        "gated-delta:bfloat16:128:128/hopper_prepare_kernel/1",
        "gated-delta:bfloat16:128:128/hopper_sweep_kernel/6",
        "gated-delta:bfloat16:128:128/hopper_gradients_kernel/1",
        "kda:bfloat16:128:128/hopper_channel_gradients_kernel/1",
        "gated-delta:bfloat16:128:128/fold_kernel/1",
        "plain-kda:bfloat16:128:128/delta_sweep_kernel/2",
        "gated-delta:float32:64:128/head_gradients_kernel/1",
        "attention:bfloat16:128:128/attention_kernel/2",
        "attention:bfloat16:256:256/query_gradients_kernel/1",
        "sparse:bfloat16:128/block_peaks_kernel/1",
        "sparse:bfloat16:512/head_sums_kernel/2",
        "sparse:bfloat16:128/index_key_gradients_kernel/3",
        "sparse:bfloat16:128/index_query_gradients_kernel/1",
        "sparse:bfloat16:512/sparse_key_gradients_kernel/1",
        "sparse:bfloat16:512/sparse_outputs_kernel/2",
        "sparse:bfloat16:512/sparse_query_gradients_kernel/2",
        *_ON_BOTH,
    ],
}


def kernel_of(build):
    return build.split("/")[1]


def all_kernels(card_name):
    source = "\n".join(file.read_text(encoding="utf-8") for file in (CHECKOUT / "fla_layers" / "ops").rglob("*.py"))
    kernels = re.findall(r"^def ([a-z]\w*_kernel)\(", source, re.MULTILINE)
    return sorted(name for name in kernels if card_name == "sm_90" or not name.startswith("hopper_"))


def memory_use(card_name, *requests):
    """For each build, its bytes of "shared_memory" and its columns of "tensor_memory"."""
    command = [sys.executable, "-m", "tests.ops.build_for_card", card_name, *requests]
    done = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{' '.join(command)} ended with status {done.returncode}:\n{done.stdout}{done.stderr}")
    return {line.pop("build"): line for line in map(json.loads, done.stdout.splitlines())}


def too_large(card_name, built):
    return {
        build: use
        for build, use in built.items()
        if use["shared_memory"] > LIMITS[card_name] or use["tensor_memory"] > TENSOR_MEMORY_COLUMNS
    }
