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
