"""What `--precision` and `--backend` mean on this machine."""

from typing import Any

import torch

from fla_layers.cli.console import CommandError
from fla_layers.models import FLAForCausalLM
from fla_layers.runtime.backend import Backend, uses_triton


def best_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def resolve_precision(precision: str, device: torch.device) -> str:
    gpu_has_bfloat16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    if precision == "auto":
        return "bfloat16" if gpu_has_bfloat16 else "float32"
    if precision == "bfloat16" and device.type == "cuda" and not gpu_has_bfloat16:
        raise CommandError("this GPU has no bfloat16; pass --precision float32")
    return precision


def resolve_backend(backend: Backend, device: torch.device) -> str:
    try:
        return "triton" if uses_triton(backend, torch.empty(0, device=device)) else "torch"
    except ValueError as error:
        raise CommandError(str(error)) from None


def set_backend(model: Any, backend: Backend) -> None:
    if isinstance(model, FLAForCausalLM):
        resolve_backend(backend, model.device)
        model.set_backend(backend)
    elif backend != "auto":
        raise CommandError(f"--backend applies to this package's models, and --model holds a {type(model).__name__}")
