"""The checks that all softmax ops make of their arguments."""

from torch import Tensor

from fla_layers.ops.attention.records import AttentionLevel, Inputs
from fla_layers.runtime.backend import accumulator_dtype, autocast_dtype, follow_autocast
from fla_layers.runtime.checks import (
    check_boundaries_layout,
    check_device,
    check_dtype,
    check_flags,
    check_shape,
    checked_scale,
)

MAX_HEAD_SIZE = 512
MAX_HEADS = 4096  # keeps the offsets within one tile in 32 bits
MAX_LENGTH = 2**29  # keeps the positions within one sequence in 32 bits
_MAX_SOFTCAP = 1e6  # keeps a score divided by its cap well within float32


def check_inputs(inputs: Inputs) -> None:
    """Those of `attention`."""
    q, (level,), _, window = inputs[:4]
    check_flags(causal=level.causal)
    checked_window(window)
    if window is not None and not level.causal:
        raise ValueError(f"window is {window} and causal is False, expected causal=True: a window looks back")
    check_queries(q, batch=None, time=None)
    check_keys("", level.k, level.v, q, batch=q.shape[0], keys=None)
    check_score_options(inputs)
    if level.cu_seqlens_q is not None and level.cu_seqlens_k is not None:
        check_boundaries_layout("cu_seqlens_q", level.cu_seqlens_q, q)
        check_boundaries_layout("cu_seqlens_k", level.cu_seqlens_k, level.k)
        check_shape("cu_seqlens_k", level.cu_seqlens_k, boundaries=level.groups + 1)
    elif level.cu_seqlens_q is not None or level.cu_seqlens_k is not None:
        raise ValueError("got one of cu_seqlens_q and cu_seqlens_k, expected both or neither; they may be one tensor")


def check_score_options(inputs: Inputs) -> None:
    q, softcap = inputs.q, inputs.softcap
    checked_scale(inputs.scale, q.shape[-1])
    if inputs.sink is not None:
        check_beside("sink", inputs.sink, q, heads=q.shape[-2])
    if softcap is None:
        return
    if isinstance(softcap, bool) or not isinstance(softcap, int | float):
        raise TypeError(f"softcap must be a number or None, got {type(softcap).__name__}")
    if not 1 / _MAX_SOFTCAP <= softcap <= _MAX_SOFTCAP:
        raise ValueError(f"softcap is {softcap}, expected from {1 / _MAX_SOFTCAP} to {_MAX_SOFTCAP:g}, or None")


def cast_inputs(inputs: Inputs) -> Inputs:
    q, levels, sink, window = inputs[:4]
    if any(autocast_dtype(x) != x.dtype for level in levels for x in level[:2]):
        levels = [level._replace(k=follow_autocast(level.k), v=follow_autocast(level.v)) for level in levels]
    if any(_lacks_pages(level) for level in levels):
        levels = [_without_keys(level) if _lacks_pages(level) else level for level in levels]
    sink = None if sink is None else sink.to(accumulator_dtype(q.dtype))
    return Inputs(follow_autocast(q), levels, sink, checked_window(window), *inputs[4:])


def _lacks_pages(level: AttentionLevel) -> bool:
    return level.page_table is not None and 0 in (*level.k.shape[:2], level.page_table.shape[1])


def _without_keys(level: AttentionLevel) -> AttentionLevel:
    return level._replace(k=level.k.flatten(0, 1)[:0], v=level.v.flatten(0, 1)[:0], page_table=None)


def check_queries(q: Tensor, most: int = MAX_HEAD_SIZE, /, **leading: None) -> None:
    """For q [*leading, heads, dim], with dim up to `most`."""
    check_dtype("q", q)
    check_shape("q", q, **leading, heads=None, key_size=None)
    _check_head_size("q", q, most)
    if q.shape[-2] > MAX_HEADS:
        raise ValueError(f"q has {q.shape[-2]} heads, expected at most {MAX_HEADS} in the layout [..., heads, dim]")


def check_keys(
    prefix: str, k: Tensor, v: Tensor, q: Tensor, most: int = MAX_HEAD_SIZE, /, **leading: int | None
) -> None:
    """For k and v [*leading, kv_heads, dim], before autocast's cast. `prefix` comes before their names."""
    for name, x in ((prefix + "k", k), (prefix + "v", v)):
        check_dtype(name, x)
        check_device(name, x, q.device)
    of_q, of_k, of_v = autocast_dtype(q), autocast_dtype(k), autocast_dtype(v)
    if not of_q == of_k == of_v:
        raise TypeError(f"q, {prefix}k and {prefix}v have dtypes {of_q}, {of_k} and {of_v}, expected one dtype")
    check_shape(prefix + "k", k, **leading, kv_heads=None, key_size=q.shape[-1])
    if v.shape[:-1] != k.shape[:-1]:
        raise ValueError(
            f"{prefix}v has shape {list(v.shape)}, expected that of k, {list(k.shape)}, up to the last axis"
        )
    _check_head_size(prefix + "v", v, most)

    heads, kv_heads = q.shape[-2], k.shape[-2]
    if heads != kv_heads and (kv_heads == 0 or heads % kv_heads):
        raise ValueError(f"{prefix}k has {kv_heads} heads, expected a divisor of the {heads} heads of q")


def checked_qkv(
    q: Tensor, k: Tensor, v: Tensor, same_length: bool, most: int = MAX_HEAD_SIZE
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns them after autocast. All are [batch, time, heads, dim]."""
    check_queries(q, most, batch=None, time=None)
    check_keys("", k, v, q, most, batch=q.shape[0], time=q.shape[1] if same_length else None)
    return follow_autocast(q), follow_autocast(k), follow_autocast(v)


def check_beside(name: str, x: Tensor, q: Tensor, **axes: int | None) -> None:
    """For a floating tensor that need not have the dtype of `q`."""
    check_dtype(name, x)
    check_device(name, x, q.device)
    check_shape(name, x, **axes)


def check_lengths(inputs: Inputs) -> None:
    """For the plan: while tracing, a limit on a length would become a constraint on dynamic shapes."""
    q = inputs.q
    for level in inputs.levels:
        if level.max_keys > MAX_LENGTH:
            raise ValueError(f"k has room for {level.max_keys} keys in a sequence, expected at most {MAX_LENGTH}")
        if q.shape[-3] * q.shape[-2] > MAX_LENGTH * level.k.shape[-2]:
            raise ValueError(f"q has shape {list(q.shape)}, expected at most {MAX_LENGTH} queries for each head of k")


def checked_window(window: int | None) -> int | None:
    if window is None:
        return None
    if isinstance(window, bool) or not isinstance(window, int):
        raise TypeError(f"window must be an integer or None, got {type(window).__name__}")
    if window < 1:
        raise ValueError(f"window is {window}, expected at least 1, the current token, or None for no limit")
    return min(window, 2 * MAX_LENGTH)


def _check_head_size(name: str, x: Tensor, most: int) -> None:
    if x.shape[-1] > most:
        raise ValueError(f"{name} has head size {x.shape[-1]}, expected at most {most}")
