"""What heavily compressed and compressed sparse attention share: entries that are both keys and values."""

from torch import Tensor

from fla_layers.ops.attention.checks import checked_window
from fla_layers.ops.sparse.checks import MAX_BLOCK_SIZE, check_beside, check_packing, checked_like
from fla_layers.ops.sparse.pattern import Band, Part, SparsePattern
from fla_layers.ops.sparse.registered import attend, compress
from fla_layers.runtime.backend import check_backend, follow_autocast
from fla_layers.runtime.checks import (
    check_boundaries,
    check_dtype,
    check_flags,
    check_shape,
    check_sizes,
    checked_scale,
)


def checked_compress(
    values: Tensor, logits: Tensor, bias: Tensor, cu_seqlens: Tensor | None, streams: int, backend: str
) -> Tensor:
    check_backend(backend)
    check_dtype("values", values)
    check_shape("values", values, batch=None, time=None, channels=None)
    values, (batch, time, channels) = follow_autocast(values), values.shape
    if channels % streams:
        raise ValueError(f"values has {channels} channels, expected {streams} streams of one size")
    logits = checked_like("logits", logits, values, batch=batch, time=time, channels=channels)
    check_beside("bias", bias, values, block_size=None, channels=channels)
    if not 1 <= bias.shape[0] <= MAX_BLOCK_SIZE:
        raise ValueError(f"bias has shape {list(bias.shape)}, expected a block size from 1 to {MAX_BLOCK_SIZE}")
    if cu_seqlens is not None:
        check_boundaries("cu_seqlens", cu_seqlens, values)
    return compress(values, logits, bias, cu_seqlens, streams, backend)


def entry_band(block_size: int, see_own_block: bool = True) -> Band:
    check_sizes(MAX_BLOCK_SIZE, block_size=block_size)
    check_flags(see_own_block=see_own_block)
    return Band(ahead=int(see_own_block), rate=block_size)


def checked_entries(name: str, entries: Tensor, q: Tensor, band: Band, cu_seqlens: Tensor | None) -> Part:
    """From [B, N, D], as a compressor returns them."""
    entries = checked_like(name, entries, q, batch=q.shape[0], entries=None, dim=q.shape[3])
    check_packing(cu_seqlens, q, name, entries, band.rate)
    boundaries = None if cu_seqlens is None else cu_seqlens // band.rate
    return Part(entries[:, :, None], None, SparsePattern(band, cu_seqlens, boundaries))


def attend_with_window(
    q: Tensor, entries: Part, tokens: Tensor | None, window: int | None, sink: Tensor | None, scale: float | None,
    backend: str,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    parts, window, cu_seqlens = [entries], checked_window(window), entries.pattern.query_boundaries
    if tokens is not None and window is not None:
        tokens = checked_like("tokens", tokens, q, batch=q.shape[0], time=q.shape[1], dim=q.shape[3])
        parts.insert(
            0, Part(tokens[:, :, None], None, SparsePattern(Band.neighborhood(window), cu_seqlens, cu_seqlens))
        )
    elif tokens is not None or window is not None:
        raise ValueError("got one of tokens and window, expected both or neither")
    if sink is not None:
        check_beside("sink", sink, q, heads=q.shape[2])
    return attend(q, parts, sink, checked_scale(scale, q.shape[3]), backend)
