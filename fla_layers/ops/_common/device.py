"""Makes a tensor's GPU the one that Triton launches on."""

import threading

import torch
from torch import Tensor


class _Thread(threading.local):
    def __init__(self) -> None:
        self.bound = {-1}  # the indices of devices; -1 is the CPU's


_thread = _Thread()


def on_device_of(x: Tensor) -> torch.cuda.device:
    """`torch.cuda.device_of(x)`, with a CUDA context bound to this thread."""
    guard = torch.cuda.device_of(x)
    if guard.idx not in _thread.bound:
        # A new thread is on device 0 without a context, and a guard that has nothing to switch binds none. Triton
        # needs one for its TMA descriptors. `set_device` always calls cudaSetDevice, which is legal in a capture.
        with guard:
            torch.cuda.set_device(guard.idx)
        _thread.bound.add(guard.idx)
    return guard
