"""Sends a call that is like an earlier one straight to its kernels: a decoding step is bound by the host.

The key holds all that the checks and the plan read, so what passed them once would pass again.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from fla_layers.ops.attention import pytorch, tables
from fla_layers.ops.attention.autograd import running
from fla_layers.ops.attention.records import AttentionLevel
from fla_layers.runtime.backend import matmul_precision
from fla_layers.runtime.dispatch import layout_of, needs_dispatcher, on_device_of, remember
from fla_layers.runtime.gpu import gpu_info

_launchers: dict[Hashable, Callable[..., tuple[Tensor, Tensor]]] = {}
_PLAIN = frozenset([type(None), bool, int, float, str])


def key_of(q: Any, levels: Any, *options: Any) -> Hashable | None:
    """Takes unchecked arguments. None where the call has to go the long way."""
    if torch.compiler.is_compiling() or not isinstance(q, Tensor) or not isinstance(levels, list | tuple):
        return None
    arguments = q, *options
    for level in levels:
        if not isinstance(level, tuple):
            return None
        arguments += level
    if needs_dispatcher(arguments):
        return None

    kind = "cuda" if q.is_cuda else "cpu"
    autocast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
    key: list[Hashable] = [autocast, matmul_precision(q), gpu_info(q.device), *map(type, levels)]
    key += map(type, arguments)  # since True == 1, and a check may take only one of them
    for x in arguments:
        if type(x) in _PLAIN:
            key.append(x)
        elif isinstance(x, Tensor):
            key.append(layout_of(x))
        else:
            return None
    return tuple(key)


def run(key: Hashable, q: Tensor, levels: Sequence[Any]) -> tuple[Tensor, Tensor] | None:
    launch = _launchers.get(key)
    if launch is None:
        return None
    with on_device_of(q):
        return launch(q.contiguous(), levels)


def run_first(
    key: Hashable,
    given: Sequence[Any],
    q: Tensor,
    levels: list[AttentionLevel],
    window: int | None,
    scale: float,
    backend: str,
) -> tuple[Tensor, Tensor]:
    """Runs checked arguments. Remembers how if the `given` levels needed no move, cast, copy or table of a window."""
    with running(q, levels, None, window, scale, backend) as (path, inputs):
        if path is not pytorch and all(
            tables.is_ready(level, q.device)
            and placed.later_keys is None
            and original.page_table is level.page_table
            and original.k.dtype == original.v.dtype == q.dtype
            and path.is_readable(level.k)
            and path.is_readable(level.v)
            for original, level, placed in zip(given, levels, inputs.levels, strict=True)
        ):
            return remember(_launchers, key, path.launcher_for(inputs))(inputs.q, levels)
        return path.forward(inputs)
