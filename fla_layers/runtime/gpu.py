"""The facts about a GPU that tile sizes depend on."""

from functools import cache
from typing import Any, NamedTuple

import torch


class GpuInfo(NamedTuple):
    multiprocessors: int
    shared_memory: int  # bytes that one program may use
    nvidia: bool = True
    tensor_memory: bool = False  # as on a B200, whose matrix products also keep more in shared memory

    @property
    def hopper_or_later(self) -> bool:
        """One of NVIDIA's data-centre cards. Shared memory alone does not tell: AMD's gfx1250 has more."""
        return self.nvidia and self.shared_memory >= H100.shared_memory


H100 = GpuInfo(multiprocessors=132, shared_memory=227 * 1024)


def gpu_info(device: torch.device) -> GpuInfo:
    """The interpreter, which runs on the CPU, takes an H100's tiles."""
    return _query(device)


@cache
def _query(device: torch.device) -> GpuInfo:
    if device.type == "cpu":
        return H100
    properties: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return GpuInfo(properties.multi_processor_count, properties.shared_memory_per_block, nvidia=False)
    shared_memory = properties.shared_memory_per_block_optin
    return GpuInfo(properties.multi_processor_count, shared_memory, tensor_memory=properties.major in (10, 11))


def next_power_of_2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
