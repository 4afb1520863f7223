"""The decoder: embeddings, blocks and a final norm."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from transformers.utils import can_return_tuple

from fla_layers.layers.caches.base import LayerCache, call_repeatably
from fla_layers.layers.caches.recurrent import RecurrentCache
from fla_layers.layers.checks import check_none, is_readable
from fla_layers.layers.context_group import ContextGroup, check_slice_call, with_lengths
from fla_layers.layers.parts.auxiliary_loss import attach_loss
from fla_layers.layers.parts.norms import RMSNorm
from fla_layers.models.base import FLAModelOutput, FLAPreTrainedModel
from fla_layers.models.block import WRAPPED, FLABlock
from fla_layers.models.cache import FLACache
from fla_layers.models.compat import CACHE_NAME, either_cache
from fla_layers.models.config import FLAConfig
from fla_layers.models.inputs import (
    boundaries_across_ranks,
    check_other_arguments,
    find_boundaries,
    loss_mask,
    mask_of_new_tokens,
)
from fla_layers.models.transcript import OTHER_MASK
from fla_layers.runtime.checks import INDEX_DTYPES, check_dtype, check_shape
from fla_layers.runtime.export import is_exporting

if TYPE_CHECKING:
    from fla_layers.models.shared_prefix.walk import TreeWalk

# The compiler leaves a checkpoint that changes a cache to eager mode in any case.
_call_eagerly = torch.compiler.disable(call_repeatably)


class FLAModel(FLAPreTrainedModel):
    """The decoder without a head: embeddings, a block for each of `config.layer_mixers`, and a final RMS norm.

    It maps tokens to [B, T, hidden_size] states. It has no table of positions, and so no limit on length.
    `AutoModel` opens it.
    """

    def __init__(self, config: FLAConfig) -> None:
        super().__init__(config)
        self.embeddings = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(FLABlock(config, mixer) for mixer in config.layer_mixers)
        self.norm = RMSNorm(config.hidden_size, config.norm_eps)
        self.gradient_checkpointing = False
        self.looks_ahead = any(mixer.looks_ahead for mixer in self._mixers())
        self.post_init()

    def _mixers(self) -> list[Any]:
        return [block.mixer for block in self.layers]  # each step asks, so without a search

    def adds_indexer_loss(self, caller_takes_it: bool) -> bool:
        """Whether a head's loss has the indexers' in it: whole in training mode, and otherwise only its gradient."""
        if not self.training and (caller_takes_it or not torch.is_grad_enabled()):
            return False
        mixers = [mixer for mixer in self._mixers() if getattr(mixer, "has_auxiliary_loss", False)]
        # If a loss cannot be asked for, all must reach their weights through their layers' outputs, as indexers' do.
        all_attach = all(hasattr(type(mixer), "indexer_loss_weight") for mixer in mixers)
        is_asked = not all_attach or all(mixer.takes_loss_options for mixer in mixers)
        return is_asked and any(mixer.indexer_learns for mixer in mixers)

    def weighted_indexer_loss(self, output: Any) -> Tensor:
        """The term that a model adds to its loss. In evaluation its value is zero, and only its gradient is left."""
        loss = self.config.indexer_loss_weight * output.indexer_loss
        return loss if self.training else loss - loss.detach()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: FLACache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        *,
        cu_seqlens: Tensor | None = None,
        cu_seq_lens_q: Tensor | None = None,
        seq_idx: Tensor | None = None,
        past_key_values: FLACache | None = None,
        output_hidden_states: bool | None = None,
        process_group: ProcessGroup | ContextGroup | None = None,
        return_indexer_loss: bool = False,
        indexer_loss_mask: Tensor | None = None,
        head_takes_indexer_loss: bool = False,
        tree_walk: "TreeWalk | None" = None,
        **kwargs: Any,
    ) -> FLAModelOutput:
        """Takes `input_ids` [B, T] or `inputs_embeds` [B, T, D].

        Args:
            attention_mask: Zero at tokens to skip. It covers this call's tokens, or the cached ones as well.
            cache, past_key_values: Two names for a cache from `new_cache`, which the call advances.
            use_cache: Starts a cache if none came. None means `config.use_cache`, except for training or packing.
            cu_seqlens, cu_seq_lens_q, seq_idx, position_ids: Marks of packed documents; the first one given counts.
                Boundaries count the tokens of all rows, laid end to end.
            process_group: Its ranks hold consecutive slices of the input and the mask. Packed input has one row, and
                `cu_seqlens` for all slices together.
            return_indexer_loss: Sets the output's `indexer_loss` to the sum of the mixers', if any has an indexer.
            indexer_loss_mask: [B, T], zero at tokens to leave out of those losses.
            head_takes_indexer_loss: Set by a head, whose caller may still prefer a loss that leaves theirs out.
            tree_walk: Set by the shared-prefix functions, whose one row holds a tree's tokens. It keeps the caches.
        """
        check_other_arguments(kwargs)
        cache = either_cache(cache, past_key_values)
        if cache is not None and not (isinstance(cache, FLACache) and len(cache) == len(self.layers)):
            raise TypeError(f"cache is a {type(cache).__name__} that does not fit, expected this model's new_cache()")
        hidden = self._embed(input_ids, inputs_embeds)
        shape = hidden.shape
        mask = mask_of_new_tokens(attention_mask, hidden, 0 if cache is None else cache.seen_tokens)
        if cache is not None:
            cache.check_may_advance(hidden)
            _check_past(attention_mask, kwargs.get("cache_position"), shape[1], cache)
            # `generate` may send a mask of ones in each step. Checking its values has waited for the device already.
            is_checked = attention_mask is not None and attention_mask.dtype != torch.bool and is_readable(hidden)
            if mask is not None and is_checked and mask.all():
                mask = None
        if mask is not None and inputs_embeds is not None:
            # The mixers skip NaN in the padding, but the other weights would get it in their gradients.
            hidden = torch.where(mask[..., None] | hidden.isfinite(), hidden, 0)

        scored = None if indexer_loss_mask is None else loss_mask(indexer_loss_mask, hidden)

        cu_seqlens = cu_seq_lens_q if cu_seqlens is None else cu_seqlens
        context = None
        if process_group is not None:
            self.check_context_parallel()
            check_slice_call(process_group, hidden, with_cache=cache is not None or bool(use_cache))
            context, use_cache = with_lengths(process_group, hidden), False
            cu_seqlens = boundaries_across_ranks(cu_seqlens, position_ids, seq_idx)
        elif cu_seqlens is None:
            cu_seqlens = find_boundaries(hidden, mask, position_ids, seq_idx)
        if cu_seqlens is not None and context is None:
            hidden = hidden.flatten(0, 1)[None]
            mask, scored = (None if x is None else x.flatten()[None] for x in (mask, scored))
        is_carried = cache is not None
        cache = self._cache_to_advance(cache, use_cache, packed=cu_seqlens is not None)

        if output_hidden_states is None:
            output_hidden_states = self.config.output_hidden_states
        block_inputs, losses, weight = [], [], self.config.indexer_loss_weight
        options = self._mixer_options(context, return_indexer_loss or head_takes_indexer_loss, scored)
        caches: list[Any] = [None] * len(options) if cache is None else cache.layers
        if cache is not None:
            cache.is_midway = True
        for index, block in enumerate(self.layers):
            if output_hidden_states:
                block_inputs.append(hidden if hidden.shape == shape else hidden.reshape(shape))
                hidden = block_inputs[-1].reshape(hidden.shape)  # so that the gradient passes through what is returned
            if cache is None or not torch.is_grad_enabled():
                hidden = block(hidden, mask, cu_seqlens, caches[index], tree_walk, options[index])
            else:
                hidden = _run_block(block, (hidden, mask, cu_seqlens), caches[index], options[index], is_carried)
            if options[index].get("return_indexer_loss"):
                hidden, loss = hidden if return_indexer_loss else attach_loss(hidden[0], hidden[1], weight)
                losses.append(loss)

        hidden = self.norm(hidden).reshape(shape)
        outputs: dict[str, Any] = {"last_hidden_state": hidden, CACHE_NAME: cache}
        if output_hidden_states:
            outputs["hidden_states"] = (*block_inputs, hidden)
        if losses:
            outputs["indexer_loss"] = torch.stack([loss.to(hidden.device) for loss in losses]).sum()
        if cache is not None:
            cache.record(inputs_embeds if input_ids is None else input_ids, mask)  # type: ignore[arg-type]
        return FLAModelOutput(**outputs)

    def _mixer_options(
        self, context: ContextGroup | None, return_loss: bool, scored: Tensor | None
    ) -> list[dict[str, Any]]:
        """The keywords for each mixer. Those not in use are left out, for a `forward` that lacks them."""
        common = {} if context is None else {"process_group": context}
        options: list[dict[str, Any]] = []
        for mixer in self._mixers():
            options.append(common)
            if not getattr(mixer, "has_auxiliary_loss", False):
                continue
            if getattr(mixer, "indexer_loss_weight", None) != self.config.indexer_loss_weight:
                mixer.indexer_loss_weight = self.config.indexer_loss_weight
            if return_loss or scored is not None:
                if not mixer.takes_loss_options:
                    raise TypeError(
                        f"{type(mixer).__name__}.forward lacks return_indexer_loss or indexer_loss_mask, expected both"
                    )
                options[-1] = {**common, "return_indexer_loss": return_loss, "indexer_loss_mask": scored}
        return options

    def _embed(self, input_ids: Tensor | None, inputs_embeds: Tensor | None) -> Tensor:
        if input_ids is not None and inputs_embeds is None:
            check_dtype("input_ids", input_ids, INDEX_DTYPES)
            check_shape("input_ids", input_ids, batch=None, time=None)
            return self.embeddings(input_ids)
        if inputs_embeds is not None and input_ids is None:
            check_dtype("inputs_embeds", inputs_embeds)
            check_shape("inputs_embeds", inputs_embeds, batch=None, time=None, hidden_size=self.config.hidden_size)
            return inputs_embeds
        raise ValueError(
            f"got {'neither' if input_ids is None else 'both'} of input_ids and inputs_embeds, expected one"
        )

    def _cache_to_advance(self, cache: FLACache | None, use_cache: bool | None, packed: bool) -> FLACache | None:
        if use_cache is None:
            use_cache = self.config.use_cache and not (self.training or packed or self.looks_ahead)
            if is_exporting():  # other caches would need a length
                use_cache = use_cache and all(mixer.cache_type is RecurrentCache for mixer in self._mixers())
        if cache is None and not use_cache:
            return None
        if packed:
            raise ValueError("packed documents came with a cache or use_cache=True, expected one or the other")
        # The second run of each block would advance the cache again.
        if self.gradient_checkpointing and self.training and torch.is_grad_enabled():
            raise ValueError("gradient checkpointing came with a cache or use_cache=True, expected one or the other")
        if cache is None:
            return self.new_cache().for_export() if is_exporting() else self.new_cache()
        return cache


def _run_block(block: Any, inputs: tuple, cache: LayerCache, options: dict[str, Any], is_carried: bool) -> Any:
    """With a cache and gradients."""

    def run(cache: LayerCache | None) -> Any:
        return block(*inputs, cache, None, options)  # reentrant checkpointing takes no keywords

    if not (inputs[0].requires_grad or any(weight.requires_grad for weight in block.parameters())):
        return run(cache)
    is_wrapped = block.mixer is not block.attn or WRAPPED in block._modules
    return (_call_eagerly if is_wrapped else call_repeatably)(run, cache, is_carried)


def _check_past(attention_mask: Tensor | None, cache_position: Tensor | None, new_tokens: int, cache: FLACache) -> None:
    """Other models would obey arguments that differ from what the cache has read, and a state cannot."""
    if cache.was_captured:
        return
    if cache_position is not None:
        check_dtype("cache_position", cache_position, INDEX_DTYPES)
        message = "cache_position does not start at the end of the cache, expected it to; see cache.drop(n)"
        check_none(cache_position.flatten()[:1] != cache.seen_tokens, message)
    if attention_mask is None or attention_mask.shape[1] == new_tokens or cache.transcript is None:
        return
    if is_readable(attention_mask) and not cache.transcript.has_mask(attention_mask):
        raise ValueError(f"cache cannot be continued: {OTHER_MASK}")
