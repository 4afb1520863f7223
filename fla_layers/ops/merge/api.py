"""Joins softmax attention over separate keys into attention over all of them.

A state is a pair: the output v, and the log-sum-exp s of the scores behind it. The empty state is (0, -inf).
"""

import math

from torch import Tensor

from fla_layers.ops.merge import plan
from fla_layers.ops.merge.records import InPlace, Pair, Stack
from fla_layers.runtime.backend import Backend


def merge_state(
    v_a: Tensor, s_a: Tensor, v_b: Tensor, s_b: Tensor, *, base: float = math.e, backend: Backend = "auto"
) -> tuple[Tensor, Tensor]:
    """Merges two states.

    Args:
        v_a, v_b: [..., heads, D], of one dtype, with D up to 8192. Where s is -inf they are ignored, NaN or not.
        s_a, s_b: [..., heads].
        base: of the logarithms, taken and returned. FlashInfer's is 2.
        backend: "auto" takes Triton on a GPU and PyTorch elsewhere.

    Returns:
        v in the dtype of v_a, and s in float32 (float64 if v is).
    """
    return plan.merge_pair(Pair(v_a, s_a, v_b, s_b, base, backend))


def merge_state_in_place(
    v: Tensor,
    s: Tensor,
    v_other: Tensor,
    s_other: Tensor,
    mask: Tensor | None = None,
    *,
    base: float = math.e,
    backend: Backend = "auto",
) -> None:
    """Like `merge_state`, but overwrites v and s, and has no gradient.

    `mask` is a bool tensor over the axes before the heads. False leaves a row as it is.
    """
    plan.merge_in_place(InPlace(v, s, v_other, s_other, mask, base, backend))


def merge_states(v: Tensor, s: Tensor, *, base: float = math.e, backend: Backend = "auto") -> tuple[Tensor, Tensor]:
    """Merges any number of states: v is [..., states, heads, D] and s is [..., states, heads].

    The rest is as in `merge_state`. Merging no states gives the empty one.
    """
    return plan.merge_stack(Stack(v, s, base, backend))
