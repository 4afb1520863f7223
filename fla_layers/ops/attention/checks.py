"""The checks that all softmax ops make of their arguments."""

from torch import Tensor

from fla_layers.ops.attention.records import AttentionLevel
from fla_layers.runtime.backend import follow_autocast
from fla_layers.runtime.checks import check_device, check_dtype, check_shape

MAX_HEAD_SIZE = 256
MAX_HEADS = 4096  # keeps the offsets within one tile in 32 bits
MAX_LENGTH = 2**29  # keeps the positions within one sequence in 32 bits


def checked_queries(q: Tensor, **leading: None) -> Tensor:
    """Returns q [*leading, heads, dim] in the dtype to compute in."""
    check_dtype("q", q)
    check_shape("q", q, **leading, heads=None, key_size=None)
    _check_head_size("q", q)
    if q.shape[-2] > MAX_HEADS:
        raise ValueError(f"q has {q.shape[-2]} heads, expected at most {MAX_HEADS} in the layout [..., heads, dim]")
    return follow_autocast(q)


def checked_keys(prefix: str, k: Tensor, v: Tensor, q: Tensor, **leading: int | None) -> tuple[Tensor, Tensor]:
    """Returns k and v, both [*leading, kv_heads, dim], in the dtype of q. `prefix` comes before their names."""
    for name, x in ((prefix + "k", k), (prefix + "v", v)):
        check_dtype(name, x)
        check_device(name, x, q.device)
    if not q.dtype == k.dtype == v.dtype:
        k, v = follow_autocast(k), follow_autocast(v)
    if not q.dtype == k.dtype == v.dtype:
        raise TypeError(
            f"q, {prefix}k and {prefix}v have dtypes {q.dtype}, {k.dtype} and {v.dtype}, expected one dtype"
        )
    check_shape(prefix + "k", k, **leading, kv_heads=None, key_size=q.shape[-1])
    if v.shape[:-1] != k.shape[:-1]:
        raise ValueError(
            f"{prefix}v has shape {list(v.shape)}, expected that of k, {list(k.shape)}, up to the last axis"
        )
    _check_head_size(prefix + "v", v)

    heads, kv_heads = q.shape[-2], k.shape[-2]
    if heads != kv_heads and (kv_heads == 0 or heads % kv_heads):
        raise ValueError(f"{prefix}k has {kv_heads} heads, expected a divisor of the {heads} heads of q")
    return k, v


def check_lengths(q: Tensor, level: AttentionLevel) -> None:
    """For use inside the op: while tracing, a limit on a length would become a constraint on dynamic shapes."""
    if level.max_keys > MAX_LENGTH:
        raise ValueError(f"k has room for {level.max_keys} keys in a sequence, expected at most {MAX_LENGTH}")
    if q.shape[1] * q.shape[2] > MAX_LENGTH * level.k.shape[2]:
        raise ValueError(f"q has shape {list(q.shape)}, expected at most {MAX_LENGTH} queries for each head of k")


def checked_window(window: int | None) -> int | None:
    if window is None:
        return None
    if isinstance(window, bool) or not isinstance(window, int):
        raise TypeError(f"window must be an integer or None, got {type(window).__name__}")
    if window < 1:
        raise ValueError(f"window is {window}, expected at least 1, the current token, or None for no limit")
    return min(window, 2 * MAX_LENGTH)


def check_causal(name: str, causal: bool) -> None:
    if not isinstance(causal, bool):
        raise TypeError(f"{name} must be True or False, got {type(causal).__name__}")


def _check_head_size(name: str, x: Tensor) -> None:
    if x.shape[-1] > MAX_HEAD_SIZE:
        raise ValueError(f"{name} has head size {x.shape[-1]}, expected at most {MAX_HEAD_SIZE}")
