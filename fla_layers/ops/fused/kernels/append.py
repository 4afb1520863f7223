"""One token's keys and values into a cache, in one launch where PyTorch takes three."""

from collections.abc import Callable

import triton
import triton.language as tl

from fla_layers.ops.fused.records import Append
from fla_layers.runtime.launch import Launch

_BLOCK = tl.constexpr(1024)


def bind_append(inputs: Append) -> Callable[[Append], None]:
    rows, widths = len(inputs.k), {"K": inputs.k.shape[1:].numel(), "V": inputs.v.shape[1:].numel()}
    launch = Launch(append_kernel, rows, inputs.k.device, capacity=len(inputs.keys) // rows, **widths)
    return lambda inputs: launch(*inputs[:6])


@triton.jit(do_not_specialize=["capacity"], debug=True)  # which keeps the assertion
def append_kernel(
    keys: tl.tensor, values: tl.tensor, used: tl.tensor, k: tl.tensor, v: tl.tensor, mask: tl.tensor,
    capacity: tl.tensor, K: tl.constexpr, V: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(used + row)
    tl.device_assert(slot < capacity, "a CUDA graph was replayed more often than its cache had reserved tokens")
    for first in range(0, max(K, V), _BLOCK):
        channel, target = first + tl.arange(0, _BLOCK), row * capacity + slot
        in_key, in_value = channel < tl.where(slot < capacity, K, 0), channel < tl.where(slot < capacity, V, 0)
        key, value = tl.load(k + row * K + channel, in_key), tl.load(v + row * V + channel, in_value)
        tl.store(keys + target * K + channel, key, in_key)
        tl.store(values + target * V + channel, value, in_value)
    tl.debug_barrier()  # every warp reads the count that one of them writes
    tl.store(used + row, slot + (1 if mask is None else tl.load(mask + row).to(tl.int64)))
