"""Chooses between the Triton kernels and the PyTorch path, and the precision that they compute in."""

import warnings
from functools import cache
from importlib import import_module
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from fla_layers.runtime.gpu import gpu_info
from fla_layers.runtime.toolchain import is_interpreting, obstacle_to_kernels

Backend = Literal["auto", "triton", "torch"]


def check_backend(backend: str) -> None:
    if backend not in get_args(Backend):
        raise ValueError(f"backend is {backend!r}, expected 'auto', 'triton' or 'torch'")


def uses_triton(backend: str, x: Tensor, takes_float64: bool = False) -> bool:
    """Raises where `backend` is "triton" and the kernels cannot take `x`."""
    too_precise = x.dtype == torch.float64 and not takes_float64
    if backend == "torch":
        return False
    if backend == "auto":
        if not x.is_cuda or too_precise:
            return False
        obstacle = obstacle_to_kernels(x.device)
        if obstacle:
            _warn_once(obstacle)
        return not obstacle

    if obstacle := obstacle_to_kernels(x.device):
        raise ValueError(f"backend='triton' cannot run: {obstacle}")
    if too_precise:
        raise TypeError("backend='triton' takes float16, bfloat16 or float32, got torch.float64")
    return True


@cache  # Python forgets what it has shown whenever anyone changes the warning filters
def _warn_once(obstacle: str) -> None:
    warnings.warn(f"Using the slower PyTorch path: {obstacle}. backend='torch' silences this.", stacklevel=1)


def backend_module(package: str, backend: str, *tensors: Tensor) -> Any:
    """`package.kernels` or `package.pytorch`. Only the first loads Triton."""
    return import_module(f"{package}.{'kernels' if runs_kernels(backend, *tensors) else 'pytorch'}")


def runs_kernels(backend: str, *tensors: Tensor) -> bool:
    """Empty input leaves a kernel nothing to compute."""
    return uses_triton(backend, tensors[0]) and all(x.numel() for x in tensors)


def check_interpretable(*tensors: Tensor | None) -> None:
    """For the launchers: the interpreter gives wrong bfloat16 results without an error."""
    if is_interpreting() and any(x is not None and x.dtype == torch.bfloat16 for x in tensors):
        raise TypeError("Triton's interpreter (TRITON_INTERPRET=1) takes float16 or float32, got torch.bfloat16")


def accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def autocast_is_on(x: Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)


def autocast_dtype(x: Tensor) -> torch.dtype:
    """The dtype that autocast would give `x` for a matrix product."""
    return torch.get_autocast_dtype(x.device.type) if x.dtype != torch.float64 and autocast_is_on(x) else x.dtype


def follow_autocast(x: Tensor) -> Tensor:
    """Autocast's cast. Done before several projections, it spares each making and saving a copy of its own."""
    dtype = autocast_dtype(x)
    return x if dtype == x.dtype else x.to(dtype)


def needs_gradient(*tensors: object) -> bool:
    """Takes unchecked arguments too."""
    return torch.is_grad_enabled() and True in [getattr(x, "requires_grad", False) for x in tensors]


def matmul_precision(x: Tensor) -> str:
    """How a kernel multiplies float32 tiles that come from inputs like `x`."""
    if not gpu_info(x.device).nvidia:
        return "ieee"
    if x.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32":
        return "tf32x3"  # three TF32 products make up float32's accuracy, on the tensor cores
    return "tf32"
