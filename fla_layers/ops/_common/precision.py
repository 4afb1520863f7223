"""The precision that the ops compute in."""

import torch
from torch import Tensor

from fla_layers.ops._common.card import card_of


def follow_autocast(x: Tensor) -> Tensor:
    device = x.device.type
    if device != "meta" and x.dtype != torch.float64 and torch.is_autocast_enabled(device):
        return x.to(torch.get_autocast_dtype(device))
    return x


def matmul_precision(x: Tensor) -> str:
    """How a kernel multiplies float32 tiles that come from inputs like `x`."""
    if not card_of(x.device).nvidia:
        return "ieee"
    if x.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32":
        return "tf32x3"  # three TF32 products make up float32's accuracy, on the tensor cores
    return "tf32"
