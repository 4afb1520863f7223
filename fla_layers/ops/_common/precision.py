"""The precision that the ops compute in."""

import torch
from torch import Tensor

from fla_layers.ops._common.card import card_of


def autocast_is_on(x: Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)


def follow_autocast(x: Tensor) -> Tensor:
    """Autocast's cast. Done before several projections, it spares each making and saving a copy of its own."""
    if x.dtype != torch.float64 and autocast_is_on(x):
        return x.to(torch.get_autocast_dtype(x.device.type))
    return x


def matmul_precision(x: Tensor) -> str:
    """How a kernel multiplies float32 tiles that come from inputs like `x`."""
    if not card_of(x.device).nvidia:
        return "ieee"
    if x.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32":
        return "tf32x3"  # three TF32 products make up float32's accuracy, on the tensor cores
    return "tf32"
