"""What ops have to tell `torch.compile` and `torch.export`."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F

_Function = TypeVar("_Function", bound=Callable[..., Any])


def never_compiled_alone(function: _Function) -> _Function:
    """Dynamo may trace it as part of its caller. Otherwise it runs eagerly, with all that it calls.

    After a graph break or an error, Dynamo would compile each function below by itself, down to Triton's launcher.
    Unlike `torch.compiler.disable`, this breaks no graph and costs a call nothing.
    """
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def is_exporting() -> bool:
    """In torch 2.11, `torch.compiler.is_exporting()` is also true under `torch.compile`."""
    return torch.compiler._is_exporting_flag


def is_exporting_to_onnx() -> bool:
    """Within `torch.onnx.export` of a module."""
    return is_exporting() and torch.onnx.is_in_onnx_export()


# `assume_constant_result`, without importing Dynamo. Traced, torch's function would say False in a strict export.
is_exporting_to_onnx._dynamo_marked_constant = True  # type: ignore[attr-defined]


def log_sigmoid(x: Tensor) -> Tensor:
    """ONNX would get `log(sigmoid(x))`, whose sigmoid has lost its digits by -10, and is 0 soon after."""
    return -F.softplus(-x, threshold=40) if is_exporting() else F.logsigmoid(x)


def unguarded(size: int) -> int:
    """For a size such as `length // 64`, before a tensor gets it.

    Export assumes of a length that 0 and 1 behave like the rest, but guards against both in a size that is derived
    from one. It has no such guards for a size that it cannot see through.
    """
    if not is_exporting():
        return size
    from torch.fx.experimental.symbolic_shapes import has_static_value  # which is slow to import

    if has_static_value(size):
        return size
    opaque: Any = torch.zeros((), dtype=torch.int64, device="cpu").add(size).item()
    torch._check(opaque >= 0)
    return opaque
