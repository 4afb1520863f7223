"""fla's ops for the delta rules and for Mamba-2's gates. Their positional arguments differ from ours."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from torch import Tensor

Op = Callable[..., tuple[Tensor, Any]]

GATE_BOUND = -5.0
SAFE_GATE = {"safe_gate": True, "lower_bound": GATE_BOUND}
_NAMES = {"gated_delta": "gated_delta_rule", "kda": "kda", "mamba2": "simple_gla"}


def fla_op(kind: str, form: str = "chunk") -> Op:
    """`form` is "chunk" or "fused_recurrent". Call the op by keyword."""
    return getattr(import_module(f"fla.ops.{_NAMES[kind]}"), f"{form}_{_NAMES[kind]}")


def with_any_triton(call: Callable[[], Any]) -> Any:
    """For timing only: on Hopper, fla refuses `chunk_simple_gla`'s gradients, which Triton below 3.7.1 gets wrong."""
    module: Any = import_module("fla.ops.common.chunk_o")
    before, module.TRITON_ABOVE_3_7_1 = module.TRITON_ABOVE_3_7_1, True
    try:
        return call()
    finally:
        module.TRITON_ABOVE_3_7_1 = before
