"""Compiles kernels for a card that need not be there, and prints what they use as JSON lines.

Usage: python -m tests.ops.build_for_card sm_86 bfloat16:128:256 ...   (dtype:K:V)
It runs in its own process because Triton cannot both interpret and compile in one.
"""

import json
import os
import sys
from types import SimpleNamespace
from unittest import mock

os.environ.pop("TRITON_INTERPRET", None)

import torch
import triton
from triton.backends.compiler import GPUTarget

from fla_layers.ops._common import card
from fla_layers.ops._common.sequences import Sequences
from fla_layers.ops.cumsum import kernel as cumsum_kernel
from fla_layers.ops.gla import kernels
from fla_layers.ops.gla.records import Inputs

CARDS = {
    "sm_86": (GPUTarget("cuda", 86, 32), card.Card(multiprocessors=84, shared_memory=99 * 1024)),
    "sm_90": (GPUTarget("cuda", 90, 32), card.H100),
}


def launch_everything(dtype, key_size, value_size):
    """Packed, split into segments and with both states: the form of each kernel that does the most."""
    q, v = (torch.empty(1, 4096, 2, size, dtype=dtype) for size in (key_size, value_size))
    state = torch.empty(2, 2, key_size, value_size)
    inputs = Inputs(q, q, v, q, state, Sequences(1, 4096, torch.tensor([0, 7, 4096])), 1.0)
    prepared = kernels.prepare(inputs)
    kernels.forward(inputs, prepared, keep_state=True)
    kernels.backward(inputs, prepared, v, state)
    kernels.recurrent(inputs, keep_state=True)
    cumsum_kernel.scan(q.flatten(2), inputs.sequences, None, True, torch.float32, None)


def build(card_name, launch):
    """Returns the compiled form of every kernel that `launch()` would have run."""
    target, facts = CARDS[card_name]
    built, run = [], triton.JITFunction.run
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0)
    )

    def compile_only(kernel, *args, warmup, **kwargs):
        built.append(run(kernel, *args, warmup=True, **kwargs))

    with mock.patch.object(triton.JITFunction, "run", compile_only), mock.patch.object(card, "_query", lambda _: facts):
        launch()
    return built


def main(card_name, *cases):
    for case in cases:
        dtype, key_size, value_size = case.split(":")
        shape = (getattr(torch, dtype), int(key_size), int(value_size))
        for kernel in build(card_name, lambda shape=shape: launch_everything(*shape)):
            print(json.dumps({"case": case, "kernel": kernel.name, "shared_memory": kernel.metadata.shared}))


if __name__ == "__main__":
    main(*sys.argv[1:])
