"""The smallest kernel, to try Triton's whole toolchain on."""

import torch
import triton
import triton.language as tl


@triton.jit
def _store_one(target: tl.tensor) -> None:
    tl.store(target, 1.0)


def build_and_load() -> None:
    """For the current device. The kernel does not run."""
    built = _store_one.warmup(torch.float32, grid=(1,), enable_fp_fusion=True)
    built[1, 1, 1]  # builds the launcher, and loads the binary
