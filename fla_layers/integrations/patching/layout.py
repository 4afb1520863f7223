"""Which tokens of a call are real, and where its documents begin: found once, for all layers."""

from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from fla_layers.layers.checks import check_none, is_readable
from fla_layers.layers.parts.positions import has_gaps
from fla_layers.models.inputs import find_boundaries, later_starts, mask_of_new_tokens
from fla_layers.runtime.checks import INDEX_DTYPES, check_dtype, check_shape
from fla_layers.runtime.sequences import check_boundary_values, to_device

LAYOUT = "fla_layers_layout"  # the keyword under which it travels through transformers' layers
CACHE_NAMES = ("cache", "past_key_values", "cache_params")
MARKS = ("position_ids", "seq_idx", "cu_seq_lens_q", "cu_seqlens")
is_in_decoder = ContextVar("is_in_decoder", default=False)

_PACKED_WITH_CACHE = (
    "a row holds several documents, expected one in each row of a call with a cache. For packed documents, pass "
    "use_cache=False and no cache"
)
_UNEVEN = (
    "position_ids step back to several values, expected all packed documents to start at the same one. Mark the "
    "documents with seq_idx, or give it all zeros for one document"
)
_JUMP = (
    "position_ids jump forward, expected them to count up by one or start again: transformers may take a jump for a "
    "new document. Pass an attention_mask to keep the context, or mark the documents with seq_idx"
)


class TokenLayout:
    """No tuple or dataclass, which FSDP would take apart and rebuild for each layer.

    Attributes:
        mask: [B, T] booleans, or None where all tokens are real.
        has_gaps: Whether a masked token may lie between real ones.
        cu_seqlens: The boundaries of the documents in the rows laid end to end, or None for one in each row.
        replaces_attention: Whether the attention layers get no mask that they could use.
        step_cache: The cache of a step that `generate` replays.
    """

    def __init__(
        self, mask: Tensor | None = None, has_gaps: bool = False, cu_seqlens: Tensor | None = None,
        replaces_attention: bool = False, step_cache: Any = None,
    ) -> None:  # fmt: skip
        self.mask, self.has_gaps, self.cu_seqlens = mask, has_gaps, cu_seqlens
        self.replaces_attention, self.step_cache = replaces_attention, step_cache

    def of(self, x: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """The mask and the boundaries on the device of `x`. With boundaries, the mask is one row."""
        mask = None if self.mask is None else self.mask.to(x.device)
        if self.cu_seqlens is None:
            return mask, None
        return None if mask is None else mask.reshape(1, -1), to_device(self.cu_seqlens, x.device)


def cache_among(inputs: dict[str, Any]) -> Any:
    for name in CACHE_NAMES:
        if inputs.get(name) is not None:
            return inputs[name]
    return None


def tokens_among(inputs: dict[str, Any]) -> Tensor | None:
    """None unless they make sense, so that transformers gives its own error."""
    tokens = inputs.get("inputs_embeds") if inputs.get("input_ids") is None else inputs["input_ids"]
    return tokens if isinstance(tokens, Tensor) and tokens.ndim > 1 else None


def find_layout(x: Tensor, inputs: dict[str, Any], keeps_cache: bool) -> TokenLayout:
    """From the arguments of a model or a mixer. It waits for the device, as transformers' masks do."""
    mask = _padding_mask(x, inputs.get("attention_mask"))
    cu_seqlens, position_ids, seq_idx = _marks(x, mask, inputs)
    if keeps_cache:
        if x.shape[1] > 1 and (starts := later_starts(x, mask, cu_seqlens, position_ids, seq_idx)) is not None:
            check_none(starts[:, 1:], _PACKED_WITH_CACHE)
        cu_seqlens = None
    elif cu_seqlens is None:
        cu_seqlens = find_boundaries(x, mask, position_ids, seq_idx, _JUMP if mask is None else None)
        if cu_seqlens is not None and seq_idx is None:
            _check_starts_agree(x, position_ids, cu_seqlens)  # type: ignore[arg-type]
        if cu_seqlens is None and seq_idx is not None:  # or transformers would go by the positions
            cu_seqlens = torch.arange(x.shape[0] + 1, device=x.device) * x.shape[1]

    may_have_gaps = mask is not None
    if mask is not None and mask.numel() and is_readable(mask):
        is_full, may_have_gaps = torch.stack([mask.all(), has_gaps(mask)]).tolist()
        mask = None if is_full else mask
    replaces_attention = cu_seqlens is not None and not is_attention_matrix(inputs.get("attention_mask"))
    return TokenLayout(mask, may_have_gaps, cu_seqlens, replaces_attention)


def _check_starts_agree(x: Tensor, position_ids: Tensor, cu_seqlens: Tensor) -> None:
    """Positions also step back in a tree, or repeat where they are interpolated. A row may begin anywhere."""
    firsts = position_ids.to(x.device).expand(x.shape[:2]).flatten()[cu_seqlens[:-1]]
    is_later = cu_seqlens[:-1] % x.shape[1] != 0
    check_none(is_later & (firsts != torch.where(is_later, firsts, 0).sum() // is_later.sum().clamp_min(1)), _UNEVEN)


def document_starts(x: Tensor, inputs: dict[str, Any]) -> Tensor | None:
    """[B, T]: true where a document begins after another in its row. None without marks."""
    if all(inputs.get(name) is None for name in MARKS):
        return None
    mask = _padding_mask(x, inputs.get("attention_mask"))
    return later_starts(x, mask, *_marks(x, mask, inputs))


def is_attention_matrix(mask: Any) -> bool:
    """Whether the caller says for each query which keys it sees."""
    if isinstance(mask, dict):
        return any(is_attention_matrix(part) for part in mask.values())
    return mask is not None and len(mask.shape) == 4


def _padding_mask(x: Tensor, mask: Any) -> Tensor | None:
    if isinstance(mask, dict):  # by type of layer, as `generate` makes them for a static cache
        mask = mask.get("linear_attention")
    if mask is None or is_attention_matrix(mask):
        return None
    return mask_of_new_tokens(mask, x, max(mask.shape[-1] - x.shape[1], 0))


def _marks(
    x: Tensor, mask: Tensor | None, inputs: dict[str, Any]
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """`cu_seqlens`, `position_ids` and `seq_idx`."""
    name = "cu_seq_lens_q" if inputs.get("cu_seqlens") is None else "cu_seqlens"
    if (cu_seqlens := inputs.get(name)) is not None:
        check_dtype(name, cu_seqlens, INDEX_DTYPES)
        check_shape(name, cu_seqlens, boundaries=None)
        if is_readable(cu_seqlens):
            check_boundary_values(name, cu_seqlens.tolist(), x.shape[0] * x.shape[1])
    positions = inputs.get("position_ids")
    if positions is not None and positions.ndim == 3:
        positions = positions[0] if positions.shape[0] == 4 else _counted_from_zeros(positions, mask)
    return cu_seqlens, positions, inputs.get("seq_idx")


def _counted_from_zeros(positions: Tensor, mask: Tensor | None) -> Tensor:
    """Without a fourth row that counts the text, positions step back within an image, but all are 0 only at a start."""
    index, is_first = torch.arange(positions.shape[2], device=positions.device), (positions == 0).all(0)
    return index - torch.where(is_first if mask is None else is_first & mask, index, 0).cummax(1).values


def layout_for(module: Any, inputs: dict[str, Any]) -> TokenLayout | None:
    """Takes it out of a layer's arguments. None for a layer that is called by itself."""
    layout = inputs.pop(LAYOUT, None)
    if layout is None and not torch.compiler.is_compiling() and is_in_decoder.get():
        raise RuntimeError(
            f"{type(module).__name__} did not get the keyword arguments of its model, expected all of them: they mark "
            "padding and packed documents. Call fla_layers.unpatch(model)"
        )
    return layout
