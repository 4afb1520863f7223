"""Hands tensors to a kernel as Gluon's descriptors."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from fla_layers.ops.recurrence.access import descriptor_fields, with_descriptors


def with_tiles(launch: Callable[..., None], tiles: Mapping[int, tuple[int, ...]]) -> Callable[..., None]:
    """As `with_tma`, for tensors of which `suits_gluon` holds. An input at an odd address is copied."""

    def fields_of(x: torch.Tensor, *tile: int) -> dict[str, Any]:
        fields: Any = descriptor_fields(x, *tile)
        layout = gl.NVMMASharedLayout.get_default_for(
            fields["block_shape"], gl.float32 if x.itemsize == 4 else gl.bfloat16
        )
        described = TensorDescriptor(x, fields["shape"], fields["strides"], fields["block_shape"], layout)
        return vars(described) | {"base": None}

    described, unaligned = with_descriptors(launch, tiles, TensorDescriptor, fields_of), None

    def call(*arguments: Any) -> None:
        nonlocal unaligned
        if unaligned is None:
            unaligned = [i for i in tiles if arguments[i] is not None and arguments[i].data_ptr() % 16]
        described(*([x.clone() if i in unaligned else x for i, x in enumerate(arguments)] if unaligned else arguments))

    return call
