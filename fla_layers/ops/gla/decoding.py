"""The recurrent form on a state that it overwrites. Its time on the host counts as much as its kernel's."""

from typing import Any

import torch
from torch import Tensor

from fla_layers.ops.gla import autograd
from fla_layers.runtime.derivatives import register_op
from fla_layers.runtime.dispatch import needs_dispatcher


def recur_in_place(arguments: tuple[Any, ...]) -> Tensor:
    """`arguments` are those of `autograd.running`."""
    if needs_dispatcher(arguments):
        return registered_in_place(*arguments)
    # Kernels write behind autograd's back, which must still notice if it had saved this state.
    torch.autograd.graph.increment_version(arguments[4])
    return _in_place(*arguments)


def _in_place(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, state: Tensor, cu_seqlens: Tensor | None, scale: float, backend: str
) -> Tensor:
    with autograd.running(q, k, v, g, state, cu_seqlens, scale, backend) as (path, inputs):
        output, final_state = path.recurrent(inputs, keep_state=True, in_place=True)
    if final_state is not state:
        state.copy_(final_state)
    return output.detach()


registered_in_place = register_op("recurrent_gla_in_place", mutates_args=("state",))(_in_place)


@registered_in_place.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tensor:
    return v.new_empty(v.shape)
