"""Stands in for transformers' attention masks, with the rule that a mask would spell out."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from fla_layers.models.shared_prefix.refusals import CannotSharePrefixes

_COMPUTES = "cannot share prefixes in a model that computes with its attention mask"


class _NotATensor(CannotSharePrefixes, AttributeError):
    """Also an AttributeError, so that `hasattr` still answers."""


@dataclass(frozen=True)
class MaskRule:
    """Models hand this to their attention layers in place of a mask. Some name a layer's window nowhere else."""

    sees: Callable[..., Tensor]  # (row, head, query, key) -> bool
    window: int | None
    has_overlay: bool

    def is_causal(self, length: int, device: torch.device) -> bool:
        """Whether a query sees just itself and the keys before it, within the window. Tried on a few queries."""
        if self.has_overlay:
            return False
        keys = torch.arange(length, device=device)
        queries = keys[[0, length // 2, max(length - 2, 0), length - 1], None]
        expected = (keys <= queries) & (keys > queries - (self.window or length))
        first = keys.new_zeros(1, 1)
        return bool((self.sees(first, first, queries, keys[None]) == expected).all())

    def __getitem__(self, index: Any) -> "MaskRule":
        """Gemma 4 slices its masks to the tokens that get logits, which may be all."""
        parts = index if isinstance(index, tuple) else (index,)
        if all(isinstance(part, slice) and part in (slice(None), slice(0, None)) for part in parts):
            return self
        raise CannotSharePrefixes(f"{_COMPUTES} (it takes a part of it)")

    def __getattr__(self, name: str) -> NoReturn:
        raise _NotATensor(f"{_COMPUTES} (it reads .{name})")

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], *_: Any, **__: Any) -> NoReturn:
        raise CannotSharePrefixes(f"{_COMPUTES} (it calls {function.__name__})")


def make_mask_rule(
    mask_function: Callable[..., Tensor], local_size: int | None = None, use_vmap: bool = False, **_: Any
) -> MaskRule:
    return MaskRule(mask_function, local_size, use_vmap)
