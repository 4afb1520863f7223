"""Functions that a linear attention layer can apply to its queries and keys."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F


def squared_relu(x: Tensor) -> Tensor:
    return F.relu(x).square()


def tanh_gelu(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


FEATURE_MAPS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": tanh_gelu,
    "logsigmoid": F.logsigmoid,
    "relu": F.relu,
    "sigmoid": torch.sigmoid,
    "silu": F.silu,
    "sqrelu": squared_relu,
    "swish": F.silu,
}
