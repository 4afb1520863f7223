"""The cache of softmax attention in an exported graph: tensors of fixed shape, and no table on the host."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from fla_layers.layers.caches.base import storage_bytes
from fla_layers.layers.caches.levels import LevelCache
from fla_layers.layers.checks import boolean_mask, check_none
from fla_layers.layers.parts.positions import token_positions
from fla_layers.runtime.backend import accumulator_dtype, follow_autocast
from fla_layers.runtime.checks import checked_scale


def refuse_other_use(*args: Any, **kwargs: Any) -> NoReturn:
    raise TypeError("cache came from for_export, and serves only forward passes; expected one from new_cache()")


class StaticKeys(LevelCache):
    """Stands in for a `LevelCache` in `positions_of` and `attend`. Each call replaces all of its `state`.

    Attributes:
        state: Keys and values [B, slots, Hkv, K or V], and each row's number of real tokens so far. A row's keys lie
            in order from its first slot. With a window they are the latest ones, and the slots never run out.
    """

    def __init__(self, state: tuple[Tensor, ...], window: int | None) -> None:
        super().__init__()
        self.state, self.window = state, window

    @classmethod
    def of(cls, cache: LevelCache, max_length: int | None) -> "StaticKeys":
        """With copies of the keys of `cache`, which has had a call."""
        cache.check_whole()
        like: Any = cache._like
        lengths: Any = cache.lengths
        if cache.window is None and (max_length is None or max_length < int(lengths.max())):
            raise ValueError(
                f"max_length is {max_length}, expected at least the {int(lengths.max())} tokens in the cache: softmax "
                "attention without a window needs a slot for each token that a row will ever have"
            )
        slots: Any = cache.window or max_length
        stored = [x.new_zeros(len(lengths), slots, *x.shape[1:]) for x in like]
        for row, length in enumerate(lengths.tolist()):
            # A window's oldest key may be gone already, since no later token sees it.
            if not length or cache.window == 1:
                continue
            end = min(length, slots)
            for whole, part in zip(stored, cache.read(row, 0, length), strict=True):
                whole[row, max(end - len(part), 0) : end] = part.detach()[-end:]
        return cls((*stored, lengths.clone()), cache.window)

    @property
    def batch_size(self) -> int:
        return self.state[2].shape[0]

    @property
    def lengths(self) -> Tensor:
        return self.state[2]

    @property
    def nbytes(self) -> int:
        return storage_bytes(self.state[:2])

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, cu_seqlens: Tensor | None = None, *,
        scale: float | None = None, window: int | None = None, sink: Tensor | None = None,
        softcap: float | None = None, backend: str = "auto",
    ) -> Tensor:  # fmt: skip
        """In ops that every runtime has, whatever the `backend`. It holds all [T, slots + T] scores."""
        if window != self.window:
            raise ValueError(f"window is {window}, expected {self.window} as in the cache's earlier calls")
        q, (keys, values, past) = follow_autocast(q), self.state
        real = q.new_ones(q.shape[:2], dtype=torch.bool) if mask is None else boolean_mask(mask, q)
        slots, lengths = keys.shape[1], past + real.sum(1)
        if window is None:
            check_none(lengths > slots, "the cache is full, expected a larger max_length in cache.for_export")

        held = self._first_position(past) + torch.arange(slots, device=q.device)
        new = token_positions(q, real, None, past)
        positions, exists = torch.cat([held, new], 1), torch.cat([held < past[:, None], real], 1)
        keys, values = (
            torch.cat([old, torch.where(real[..., None, None], x, 0).to(old.dtype)], 1)
            for old, x in ((keys, k), (values, v))
        )
        distances = new[:, :, None] - positions[:, None]
        visible = exists[:, None] & (distances >= 0)
        output = _attend(
            q, keys, values, visible if window is None else visible & (distances < window), scale, sink, softcap
        )

        # What is not kept goes to a spare first slot. ONNX drops assertions, but fails on an index past the last one.
        targets = torch.where(exists, positions - self._first_position(lengths) + 1, 0).clamp_min(0)[..., None, None]
        kept = (
            x.new_zeros(x.shape[0], slots + 1, *x.shape[2:]).scatter(1, targets.expand_as(x), x)[:, 1:].contiguous()
            for x in (keys, values)
        )
        self.state = *kept, lengths
        return torch.where(real[..., None, None], output, 0)

    fork = read = drop = detach = reserve = refuse_other_use

    def _first_position(self, lengths: Tensor) -> Tensor:
        """[B, 1]: that of the key in each row's first slot."""
        return (torch.zeros_like(lengths) if self.window is None else (lengths - self.window).clamp_min(0))[:, None]


def _attend(
    q: Tensor, k: Tensor, v: Tensor, visible: Tensor, scale: float | None, sink: Tensor | None, softcap: float | None
) -> Tensor:
    """`visible` is [B, T, keys]."""
    dtype, groups = accumulator_dtype(q.dtype), (k.shape[2], q.shape[2] // k.shape[2])
    queries = q.to(dtype).unflatten(2, groups).permute(0, 2, 3, 1, 4) * checked_scale(scale, q.shape[3])
    scores = queries @ k.to(dtype).permute(0, 2, 3, 1)[:, :, None]  # [B, Hkv, H / Hkv, T, keys]
    scores = scores if softcap is None else softcap * (scores / softcap).tanh()
    # Not -inf: a masked token may see no key at all.
    scores = torch.where(visible[:, None, None], scores, torch.finfo(dtype).min)
    weights = scores.softmax(4)
    if sink is not None:
        weights = weights * (scores.logsumexp(4, keepdim=True) - sink.to(dtype).view(*groups, 1, 1)).sigmoid()
    heads = (weights @ v.to(dtype).transpose(1, 2)[:, :, None]).permute(0, 3, 1, 2, 4)
    return heads.contiguous().flatten(2, 3).to(q.dtype)  # as a view, torch 2.11 would refuse a dynamic length
