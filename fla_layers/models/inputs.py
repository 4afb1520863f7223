"""Checks and normalises the arguments of a model's forward pass, among them the marks of packed documents."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers.utils import TransformersKwargs

from fla_layers.layers.checks import MASK_DTYPES, boolean_mask, check_none
from fla_layers.runtime.checks import INDEX_DTYPES, check_dtype, check_shape
from fla_layers.runtime.sequences import to_device

# Other models' training loops and tokenizers send these. They can be checked, but change nothing.
IGNORED_ARGUMENTS = ("cache_position", "token_type_ids")


def mask_of_new_tokens(attention_mask: Tensor | None, x: Tensor, past_tokens: int) -> Tensor | None:
    """The mask may cover the cached tokens too, but only the columns of `x` matter."""
    if attention_mask is None:
        return None
    batch, time = x.shape[:2]
    check_dtype("attention_mask", attention_mask, MASK_DTYPES)
    if attention_mask.shape != (batch, time):
        check_shape("attention_mask", attention_mask, batch=batch, time=past_tokens + time)
        attention_mask = attention_mask[:, past_tokens:]
    return boolean_mask(attention_mask.to(x.device), x, may_wait=True)


def loss_mask(indexer_loss_mask: Tensor, x: Tensor) -> Tensor:
    check_dtype("indexer_loss_mask", indexer_loss_mask, MASK_DTYPES)
    return boolean_mask(indexer_loss_mask.to(x.device), x, "indexer_loss_mask", may_wait=True)


def check_other_arguments(kwargs: dict[str, Any]) -> None:
    """Lets through what transformers hands to every model, unless it asks for something this one cannot do."""
    for name, value in kwargs.items():
        if value is not None and name not in TransformersKwargs.__optional_keys__ and name not in IGNORED_ARGUMENTS:
            raise TypeError(f"forward got the unknown argument {name!r}")
    if (types := kwargs.get("token_type_ids")) is not None:
        check_dtype("token_type_ids", types, MASK_DTYPES)
        check_none(types != 0, "token_type_ids is not all zeros, expected zeros or None: the model has no token types")
    if kwargs.get("output_attentions"):
        raise ValueError("output_attentions is True, expected False: the mixers never form an attention matrix")
    if kwargs.get("is_causal") is False:
        raise ValueError("is_causal is False, expected True: the mixers only look back")


_JUMP = (
    "position_ids jump forward, expected them to count up by one or start again: the mixers count positions "
    "themselves. Leave them out to keep the context, or mark a new document with seq_idx or cu_seqlens"
)


def find_boundaries(
    x: Tensor, mask: Tensor | None, position_ids: Tensor | None, seq_idx: Tensor | None, on_jump: str | None = _JUMP
) -> Tensor | None:
    """`cu_seqlens` for the rows of `x` laid end to end, or None if no row holds more than one document.

    The number of documents sets a shape, so this waits for the device. `on_jump` is the error for positions that jump
    forward, or None to allow them.
    """
    marked = _marked_starts(x, mask, position_ids, seq_idx)
    if marked is None:
        return None
    starts, jumps = marked
    if jumps is not None and on_jump is not None:
        check_none(jumps, on_jump)
    starts = F.pad(starts, (1, 0), value=True)
    boundaries = F.pad(starts.flatten(), (0, 1), value=True).nonzero().flatten()
    if torch.compiler.is_compiling():
        # A graph cannot branch on the count, and one document in each row is valid packing too.
        torch._check(boundaries.shape[0] >= 2)
        return boundaries
    return boundaries if boundaries.shape[0] > x.shape[0] + 1 else None


def later_starts(
    x: Tensor,
    attention_mask: Tensor | None,
    cu_seqlens: Tensor | None,
    position_ids: Tensor | None,
    seq_idx: Tensor | None,
) -> Tensor | None:
    """[B, T]: true where a document begins after another in its row, or None without marks."""
    batch, time = x.shape[:2]
    if cu_seqlens is not None:
        check_dtype("cu_seqlens", cu_seqlens, INDEX_DTYPES)
        starts = x.new_zeros(batch * time + 1, dtype=torch.bool)
        starts = starts.index_fill(0, to_device(cu_seqlens, x.device).flatten().long().clamp(0, batch * time), True)
        return starts[:-1].view(batch, time)
    if position_ids is None and seq_idx is None:
        return None
    past = max(attention_mask.shape[-1] - time, 0) if isinstance(attention_mask, Tensor) else 0
    marked = _marked_starts(x, mask_of_new_tokens(attention_mask, x, past), position_ids, seq_idx)
    return None if marked is None else F.pad(marked[0], (1, 0))


def _marked_starts(
    x: Tensor, mask: Tensor | None, position_ids: Tensor | None, seq_idx: Tensor | None
) -> tuple[Tensor, Tensor | None] | None:
    """[B, T - 1], for all but a row's first token: whether it starts a document, and whether its position jumps."""
    name, marks = ("position_ids", position_ids) if seq_idx is None else ("seq_idx", seq_idx)
    if marks is None:
        return None
    batch, time = x.shape[:2]
    check_dtype(name, marks, INDEX_DTYPES)
    check_shape(name, marks, batch=1 if marks.shape[:1] == (1,) else batch, time=time)
    if batch == 0 or time < 2:
        return None

    # Padding carries arbitrary marks, so each real token is compared with the real token before it.
    marks = marks.to(x.device).expand(batch, time)
    real = torch.ones_like(marks, dtype=torch.bool) if mask is None else mask
    index = torch.arange(time, device=x.device)
    previous = torch.where(real, index, -1).cummax(1).values[:, :-1]
    step, follows = marks[:, 1:] - marks.gather(1, previous.clamp_min(0)), real[:, 1:] & (previous >= 0)
    if seq_idx is not None:
        return follows & (step != 0), None
    # Positions may or may not count the masked tokens in between.
    return follows & (step < 1), follows & (step > index[1:] - previous)


def boundaries_across_ranks(
    cu_seqlens: Tensor | None, position_ids: Tensor | None, seq_idx: Tensor | None
) -> Tensor | None:
    """`cu_seqlens` on the CPU, where every layer reads it. A slice of the other marks says too little."""
    if cu_seqlens is not None:
        check_dtype("cu_seqlens", cu_seqlens, INDEX_DTYPES)
        return cu_seqlens.cpu()
    if position_ids is not None or seq_idx is not None:
        name = "position_ids" if seq_idx is None else "seq_idx"
        raise ValueError(f"{name} came with process_group, expected cu_seqlens for packed documents, or nothing")
    return None
