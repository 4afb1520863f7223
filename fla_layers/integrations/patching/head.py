"""The forward of a language model, and its loss. The model's own code still runs, and adds its other losses."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.modules import module as all_modules
from transformers.loss.loss_utils import ForCausalLMLoss

from fla_layers.integrations.patching.decoder import LAST_HIDDEN, Keywords, LastHidden
from fla_layers.integrations.patching.families import Family
from fla_layers.integrations.patching.generation import current_decoding
from fla_layers.integrations.patching.layout import MARKS, document_starts, is_attention_matrix, tokens_among
from fla_layers.integrations.patching.swaps import Swap, foreign_method, is_patched
from fla_layers.models.loss import averaged, shifted, summed_loss, summed_loss_in_chunks, within_documents
from fla_layers.ops.fused import IGNORED
from fla_layers.runtime.checks import check_flags, check_shape

KEYWORDS = (*MARKS, "return_logits")  # Trainer drops the data columns that a signature lacks


class HeadSettings(NamedTuple):
    family: Family
    return_logits: bool
    obstacle_to_chunks: str | None


def forward(swap: Swap, /, *args: Any, **kwargs: Any) -> Any:
    inputs, model, settings = swap.by_name(args, kwargs), swap.module, swap.settings
    if (decoding := current_decoding(model)) is not None and decoding.claim(inputs):
        return decoding.step(swap.original, inputs)
    return_logits, tokens = inputs.pop("return_logits", None), tokens_among(inputs)
    if return_logits is not None:
        check_flags(return_logits=return_logits)
    is_scored = inputs.get("labels") is not None and tokens is not None
    if return_logits is False and not is_scored:
        raise ValueError("return_logits is False, expected labels with it: there would be nothing to return")

    in_chunks = is_scored and not (settings.return_logits if return_logits is None else return_logits)
    kept = inputs.get("logits_to_keep")
    kept = kept if isinstance(kept, Tensor) else slice(-(kept or 0), None)
    keeps_columns = isinstance(kept, slice) or kept.ndim == 1
    follows_marks = settings.family.recurrence is not None or not is_attention_matrix(inputs.get("attention_mask"))
    if inputs.get("cu_seqlens") is not None:  # a vision tower would take it for its own
        inputs["cu_seq_lens_q"] = inputs.pop("cu_seqlens")
    if is_scored and inputs.get("shift_labels") is None and keeps_columns and follows_marks:
        _leave_out_first_tokens(inputs, tokens, kept)  # type: ignore[arg-type]
    if in_chunks:
        if obstacle := settings.obstacle_to_chunks or obstacle_in_loss(model, inputs):
            raise ValueError(f"return_logits is False, but {obstacle}")
        if keeps_columns and not _may_change_hidden_states(model):
            inputs[LAST_HIDDEN] = LastHidden(kept, model.lm_head, settings.family.logits_scale(model))
            inputs["logits_to_keep"] = 1
        return_dict, inputs["return_dict"] = inputs.get("return_dict"), True
    if settings.family.drops_keywords and is_patched(model.base_model):
        inputs["attention_mask"] = Keywords({x: inputs.get(x) for x in ("attention_mask", LAST_HIDDEN, *MARKS)})
    output = swap.original(**inputs)
    if not in_chunks:
        return output
    output = type(output)(**{name: value for name, value in output.items() if name != "logits"})
    return output if (model.config.return_dict if return_dict is None else return_dict) else output.to_tuple()


def _may_change_hidden_states(model: Any) -> bool:
    """On their way from the decoder to the head. The loss in chunks would miss that, so it takes all logits then."""
    for module in (model.base_model, model.get_decoder()):
        from_fsdp = 1 if hasattr(module, "unshard") else 0
        if len(module._forward_hooks) > from_fsdp or foreign_method(module) is not None:
            return True
    return bool(all_modules._global_forward_hooks) or not is_patched(model.get_decoder())


def _leave_out_first_tokens(inputs: dict[str, Any], tokens: Tensor, kept: slice | Tensor) -> None:
    """Of packed documents, on which the document before would be scored."""
    if (starts := document_starts(tokens, inputs)) is not None:
        starts = starts[:, kept]
        check_shape("labels", inputs["labels"], batch=starts.shape[0], time=starts.shape[1])
        inputs["labels"], count = within_documents(inputs["labels"], starts, inputs.get("num_items_in_batch"))
        if count is not None:
            inputs["num_items_in_batch"] = count


def obstacle_in_loss(model: Any, inputs: dict[str, Any]) -> str | None:
    if vars(model).get("_loss_function", causal_lm_loss) not in (causal_lm_loss, ForCausalLMLoss):
        return "the model has a loss_function of its own, which needs all logits"
    if getattr(model, "z_loss_coefficient", 0) or getattr(model.config, "final_logit_softcapping", None):
        return "z_loss_coefficient or final_logit_softcapping is set, which needs all logits"
    if inputs.get("ignore_index", IGNORED) != IGNORED:
        return f"ignore_index is not {IGNORED}"
    return None


def causal_lm_loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = IGNORED,
    shift_labels: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    """transformers' `ForCausalLMLoss` without a float32 copy of the logits, or from the hidden states in chunks."""
    if ignore_index != IGNORED:
        count: Any = num_items_in_batch
        return ForCausalLMLoss(logits, labels, vocab_size, count, ignore_index, shift_labels)
    targets, last = shifted(labels) if shift_labels is None else shift_labels, kwargs.get(LAST_HIDDEN)
    if last is None:
        return averaged(summed_loss(logits, targets.reshape(logits.shape[:-1]), "auto"), targets, num_items_in_batch)
    hidden, dtype = last.value[:, last.kept], getattr(getattr(last.head, "weight", None), "dtype", None)
    if hidden.dtype == torch.float32 and dtype in (torch.float16, torch.bfloat16):  # a float32 residual stream
        hidden = hidden.to(dtype)
    targets = targets.reshape(hidden.shape[:2])
    total = summed_loss_in_chunks(last.head, hidden, targets, vocab_size, "auto", last.scale)
    return averaged(total, targets, num_items_in_batch)
