"""One token's keys and values into a cache, in one launch where PyTorch takes three."""

from collections.abc import Callable

import triton
import triton.language as tl

from fla_layers.ops.fused.records import Append
from fla_layers.runtime.launch import Launch

_BLOCK = tl.constexpr(1024)


def bind_append(inputs: Append) -> Callable[[Append], None]:
    rows, width = len(inputs.k), inputs.k.shape[1:].numel()
    launch = Launch(append_kernel, rows, inputs.k.device, capacity=len(inputs.keys) // rows, WIDTH=width)
    return lambda inputs: launch(*inputs[:6])


@triton.jit(do_not_specialize=["capacity"], debug=True)  # which keeps the assertion
def append_kernel(
    keys: tl.tensor, values: tl.tensor, used: tl.tensor, k: tl.tensor, v: tl.tensor, mask: tl.tensor,
    capacity: tl.tensor, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(used + row)
    tl.device_assert(slot < capacity, "a CUDA graph was replayed more often than its cache had reserved tokens")
    for first in range(0, WIDTH, _BLOCK):
        channel = first + tl.arange(0, _BLOCK)
        source, target = row * WIDTH + channel, (row * capacity + slot) * WIDTH + channel
        inside = channel < tl.where(slot < capacity, WIDTH, 0)
        key, value = tl.load(k + source, inside), tl.load(v + source, inside)
        tl.store(keys + target, key, inside)
        tl.store(values + target, value, inside)
    tl.debug_barrier()  # every warp reads the count that one of them writes
    tl.store(used + row, slot + (1 if mask is None else tl.load(mask + row).to(tl.int64)))
